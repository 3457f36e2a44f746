// The frame: the sessions, the tabs, and the modules that fill them.

import { api, base, coalesced } from "./api.js";
import { diff, fill, guard, h, picture, toasts } from "./dom.js";
import { markdown } from "./markdown.js";
import { Session } from "./session.js";
import { refreshList, search, select, sidebar } from "./sidebar.js";

/** @typedef {{ panels: Panel[], renderers: Parameters<Ui["renderer"]>[] }} Filled */
/** @type {Map<string, Filled>} */
const modules = new Map();
/** @type {Session | undefined} */
let session;
/** @type {{ panel?: Panel, leave?: void | (() => void) }} */
let shown = {};
/** @type {Json} */
let info;

const [heading, tabs, actions] = [h("div", { class: "heading" }), h("nav", { class: "tabs", "aria-label": "Panels" }), h("div", { class: "actions" })];
const [stage, offline] = [h("main"), h("p", { class: "offline", role: "status", hidden: true }, "Reconnecting…")];
/** @type {(open: boolean) => void} */
const showMenu = (open) => menu.setAttribute("aria-expanded", String(document.body.classList.toggle("menu", open)));
const menu = h("button", { class: "quiet menu", "aria-label": "Sessions", "aria-controls": "sidebar", onclick: () => showMenu(true) }, "☰");

/** @type {(filled: Filled) => Ui} */
const uiFor = (filled) => ({
  h, fill, diff, picture, markdown, api, guard,
  panel: (panel) => void filled.panels.push(panel),
  renderer: (tool, render) => void filled.renderers.push([tool, render]),
  render(call) {
    // Those for one tool come first.
    const all = [...modules.values()].flatMap((it) => it.renderers).toReversed();
    for (const [tool, render] of all.sort(([a], [b]) => Number(typeof b == "string") - Number(typeof a == "string"))) {
      try {
        if (typeof tool == "string" ? tool == call.name : tool(call)) return render(call);
      } catch (error) {
        reportError(error);
      }
    }
    return h("pre", { tabindex: 0 }, call.text);
  },
  open: (id) => void (location.hash = `#/${id}`),
  get info() {
    return info;
  },
});

function showHeader() {
  const it = session?.summary;
  document.title = it?.title ? `${it.title} · dsh` : "dsh";
  offline.hidden = session?.isOnline ?? true;
  const facts = it && [it.planMode && "Plan mode", it.preset, it.model, it.usage.cost !== undefined && `$${it.usage.cost.toFixed(4)}`].filter(Boolean).join(" · ");
  fill(heading, h("h1", {}, it?.title ?? "New session"), it && h("p", {}, it.parent && h("a", { href: `#/${it.parent}` }, "Back to its parent"), it.parent && " · ", facts));
}

function showActions() {
  const own = session;
  if (!own || own.summary.parent) return fill(actions);
  const remove = async () => {
    if (!confirm("Delete this session for good?")) return;
    await api(own.path, undefined, {}, "DELETE");
    location.hash = "#/";
  };
  const fork = async () => (location.hash = `#/${(await api(`${own.path}/fork`, {})).id}`);
  fill(
    actions,
    h("button", { class: "quiet", onclick: guard(fork) }, "Fork"),
    h("a", { class: "button quiet", href: new URL(`api${own.path}/export`, base), download: true }, "Export"),
    h("button", { class: "quiet", onclick: guard(remove) }, "Delete"),
  );
}

let isStale = true;

const route = coalesced(guard(async () => {
  const [, id = "", wanted] = location.hash.split("/");
  if (id != (session?.summary.id ?? "")) {
    const opened = id ? await Session.open(id).catch((error) => ((location.hash = "#/"), Promise.reject(error))) : undefined;
    session?.close();
    [session, isStale] = [opened, true];
    opened?.on("change", () => (opened.isGone ? (location.hash = "#/") : showHeader()));
  }
  const panels = [...modules.values()].flatMap((it) => it.panels).filter((it) => session || !it.needsSession);
  panels.sort((a, b) => (a.order ?? 50) - (b.order ?? 50));
  const panel = panels.find((it) => it.id == wanted) ?? panels[0];
  const hadFocus = tabs.contains(document.activeElement);
  fill(tabs, panels.map((it) => h("a", { href: `#/${id}/${it.id}`, "aria-current": it == panel && "page" }, it.title)));
  if (hadFocus) /** @type {HTMLElement | null} */ (tabs.querySelector("[aria-current]"))?.focus();
  showHeader();
  showMenu(false);
  select(id);
  if (!isStale && panel == shown.panel) return;
  showActions();
  shown.leave?.();
  const root = h("section", { class: "panel", "aria-label": panel?.title });
  fill(stage, root);
  [shown, isStale] = [{ panel }, false];
  shown.leave = panel?.render(root, session);
}));

async function syncModules() {
  info = await api("/info");
  const gone = [...modules.keys()].filter((it) => !info.modules.includes(it));
  const added = /** @type {string[]} */ (info.modules).filter((it) => !modules.has(it));
  for (const address of gone) modules.delete(address);
  const load = async (/** @type {string} */ address) => {
    const filled = { panels: [], renderers: [] };
    modules.set(address, filled);
    (await import(new URL(address, base).href)).default(uiFor(filled));
  };
  await Promise.all(added.map(guard(load)));
  isStale ||= gone.length + added.length > 0;
  if (isStale) await route();
}

fill(
  document.body,
  h("button", { class: "skip", onclick: () => stage.querySelector("textarea")?.focus() }, "Skip to the prompt"),
  sidebar,
  h("div", { class: "shade", onclick: () => showMenu(false) }),
  h("div", { class: "page" }, h("header", {}, menu, heading, tabs, actions), offline, stage),
  toasts,
);
addEventListener("hashchange", route);
addEventListener("keydown", (event) => {
  if (event.key == "Escape") showMenu(false);
  if (event.key != "k" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  showMenu(true);
  search.focus();
});
await guard(syncModules)();

const poll = coalesced(async () => {
  // A search reads whole logs.
  if (!document.hidden) await Promise.allSettled([syncModules(), search.value || refreshList(), session?.refresh()]);
});
setInterval(poll, 2000);
