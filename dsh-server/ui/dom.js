// Building the page. Nothing here parses HTML.

/** @type {(children: Child[]) => (Node | string)[]} */
const nodes = (children) =>
  children.flatMap((child) => {
    if (Array.isArray(child)) return nodes(child);
    if (child === false || child === null || child === undefined) return [];
    return [child instanceof Node ? child : String(child)];
  });

/** @type {Ui["fill"]} */
export function fill(parent, ...children) {
  const all = document.createDocumentFragment();
  for (const node of nodes(children)) all.append(node);
  parent.replaceChildren(all);
}

/** @type {Ui["h"]} */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value == "function") element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    else if (value !== false && value !== undefined && value !== null) element.setAttribute(name, value === true ? "" : String(value));
  }
  fill(element, children);
  return element;
}

/** @type {Ui["diff"]} */
export function diff(text) {
  const kinds = /** @type {Record<string, string>} */ ({ "+": "added", "-": "removed", "@": "hunk" });
  const lines = text.replace(/^--- .*\n\+\+\+ .*\n/, "").trimEnd().split("\n");
  return h("pre", { class: "diff", tabindex: 0 }, lines.map((line) => h("span", { class: kinds[line[0] ?? ""] }, line, "\n")));
}

/** @type {Ui["picture"]} */
export function picture(block) {
  const isHere = /^image\/(png|jpeg|gif|webp)$/.test(block.mediaType);
  return isHere ? h("img", { src: `data:${block.mediaType};base64,${block.data}`, alt: "An image" }) : h("span", { class: "muted" }, "[an image]");
}

export const toasts = h("div", { class: "toasts", role: "alert" });

/** @type {Ui["guard"]} */
export const guard = (work) => async (...args) => {
  try {
    await work(...args);
  } catch (error) {
    const toast = toasts.appendChild(h("p", {}, error instanceof Error ? error.message : String(error)));
    setTimeout(() => toast.remove(), 8000);
  }
};
