// The live plugin tree.

/** @type {(ui: Ui, root: HTMLElement) => () => void} */
function render({ h, fill, api, guard }, root) {
  const [list, counts] = [h("div", { class: "fibers" }), h("p", { class: "muted" })];
  /** @type {Set<number>} */
  const opened = new Set();
  /** @type {Json} */
  let tree = { fibers: [], services: [] };
  /** @type {(id: number | null) => string} */
  const nameOf = (id) => tree.fibers.find((/** @type {Json} */ it) => it.id == id)?.plugin ?? "no one";
  /** @type {(effect: Json) => Child} */
  const effect = ({ kind, label, location, adopted = [] }) =>
    kind != "plugin" && [h("dt", {}, kind), h("dd", {}, label, h("span", { class: "muted" }, ` ${location}`)), adopted.map(effect)];

  /** @type {(fiber: Json) => Child} */
  function about({ id, effects, location }) {
    const services = /** @type {Json[]} */ (tree.services);
    return h("dl", {},
      h("dt", {}, "mounted at"), h("dd", { class: "muted" }, location),
      services.filter((it) => it.dependents.includes(id)).map((it) => [h("dt", {}, "needs"), h("dd", {}, it.name, h("span", { class: "muted" }, ` from ${nameOf(it.provider)}`))]),
      effects.map(effect));
  }

  /** @type {(fiber: Json) => Child} */
  function row(fiber) {
    const { id, plugin, state, depth, why } = fiber;
    const gist = /** @type {Json[]} */ (fiber.effects).filter((it) => it.kind != "plugin").map((it) => it.label).slice(0, 12).join(" · ");
    const body = h("div", {}, opened.has(id) && about(fiber));
    const ontoggle = () => (item.open ? (opened.add(id), fill(body, about(fiber))) : opened.delete(id));
    const summary = h("summary", { "data-id": id }, h("span", { class: `dot ${state}`, role: "img", "aria-label": state }), h("b", {}, plugin), h("span", { class: "muted name" }, state == "active" ? gist : state), why.map((/** @type {string} */ it) => h("p", {}, it)));
    const item = h("details", { open: opened.has(id), ontoggle }, summary, body);
    item.style.marginLeft = `${Math.min(depth, 10) * 1.1}rem`;
    return item;
  }

  function draw() {
    const [all, wanted] = [/** @type {Json[]} */ (tree.fibers), filter.value.trim().toLowerCase()];
    const focused = list.querySelector(":focus")?.getAttribute("data-id");
    fill(counts, Object.entries(Object.groupBy(all, (it) => it.state)).map(([state, own]) => `${own?.length} ${state}`).join(" · "));
    fill(list, all.filter((it) => `${it.plugin} ${it.state} ${it.effects.map((/** @type {Json} */ own) => own.label)}`.toLowerCase().includes(wanted)).map(row));
    /** @type {HTMLElement | null} */ (list.querySelector(`[data-id="${Number(focused)}"]`))?.focus();
  }

  async function refresh() {
    const now = await api("/runtime");
    if (JSON.stringify(now) == JSON.stringify(tree)) return;
    tree = now;
    draw();
  }

  const filter = h("input", { type: "search", placeholder: "Filter by name, state or effect", "aria-label": "Filter plugins", oninput: draw });
  root.classList.add("runtime");
  fill(root, h("div", { class: "column" }, h("div", { class: "row" }, filter, counts), list));
  void guard(refresh)();
  const timer = setInterval(() => refresh().catch(() => {}), 1000);
  return () => clearInterval(timer);
}

/** @param {Ui} ui */
export default (ui) => ui.info.operator && ui.panel({ id: "runtime", title: "Runtime", order: 20, render: (root) => render(ui, root) });
