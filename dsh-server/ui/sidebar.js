// The list of sessions.

import { api, coalesced } from "./api.js";
import { fill, guard, h } from "./dom.js";

/** @type {(time: number) => string} */
function age(time) {
  const minutes = Math.floor((Date.now() - time) / 60_000);
  if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : new Date(time).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

const list = h("ul", { class: "sessions" });
let [pages, shown, current] = [1, "", ""];

/** @type {(session: Json) => Child} */
function row({ id, title, state, running, updatedAt, forkedFrom }) {
  const status = running ? "working" : state == "waiting" ? "waiting" : undefined;
  const mark = status ? h("span", { class: `dot ${status}`, role: "img", "aria-label": status }) : h("time", {}, age(updatedAt));
  const name = h("span", { class: "name" }, forkedFrom ? h("span", { class: "tag" }, "fork") : null, title ?? "New session");
  return h("li", {}, h("a", { href: `#/${id}`, "aria-current": id == current && "page" }, name, mark));
}

export const refreshList = coalesced(async () => {
  const all = [];
  let next = "";
  for (let page = 0; page < pages && (page == 0 || next); page++) {
    const found = await api(`/sessions?${new URLSearchParams({ q: search.value, ...(next ? { after: next } : {}) })}`);
    all.push(...found.sessions);
    next = found.next;
  }
  const state = JSON.stringify([all.map((it) => [it.id, it.title, it.state, it.running, age(it.updatedAt)]), next, current]);
  if (state == shown) return;
  shown = state;
  const focused = list.querySelector("a:focus")?.getAttribute("href");
  const more = h("button", { class: "quiet", onclick: guard(() => (pages++, refreshList())) }, "Show more");
  fill(list, all.map(row), next ? h("li", {}, more) : all.length == 0 && h("li", { class: "muted" }, search.value ? "Nothing was found." : "No sessions yet."));
  [...list.querySelectorAll("a")].find((it) => it.getAttribute("href") == focused)?.focus();
});

export const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search sessions", oninput: guard(() => ((pages = 1), refreshList())) });

/** @param {string} id */
export function select(id) {
  current = id;
  refreshList().catch(() => {});
}

export const sidebar = h(
  "nav",
  { id: "sidebar", "aria-label": "Sessions" },
  h("div", { class: "brand" }, h("strong", {}, "dsh"), h("a", { class: "button", href: "#/" }, "New session")),
  search,
  list,
);
