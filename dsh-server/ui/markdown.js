// Markdown, which the server parses, and code.

import { api, coalesced } from "./api.js";
import { fill, guard, h } from "./dom.js";

const MAX_BATCH = 400_000;
const WORDS = `as async await break case catch class const continue def default else elif enum export false False fn for from func function if impl
  import in interface let match mod mut new nil None null pub return self static struct this throw trait true True try type use var while with yield`;
const TOKEN = new RegExp(
  String.raw`(?<comment>(?<![\w:/])\/\/.*|(?<!\S)# .*)|(?<string>"(?:[^"\\\n]|\\.){0,500}"|(?<![\w&<])'(?:[^'\\\n]|\\.){0,500}')|(?<number>\b\d[\w.]*)|(?<word>\b(?:${WORDS.trim().split(/\s+/).join("|")})\b)`,
  "g",
);

/** One pattern serves most languages well enough. @type {(code: string) => Child[]} */
function coloured(code) {
  const parts = [];
  let done = 0;
  for (const found of code.matchAll(TOKEN)) {
    parts.push(code.slice(done, found.index), h("span", { class: Object.entries(found.groups ?? {}).find(([, it]) => it)?.[0] }, found[0]));
    done = found.index + found[0].length;
  }
  return [parts, code.slice(done)];
}

/** @type {(node: Json) => Child} */
function build(node) {
  if (typeof node == "string") return node;
  if (node.tag == "pre") {
    const code = (node.children ?? []).join("");
    const copy = h("button", { class: "quiet", onclick: guard(() => navigator.clipboard.writeText(code)) }, "Copy");
    const isPlain = !node.language || ["text", "txt", "markdown", "md"].includes(node.language);
    return h("figure", { class: "code" }, h("figcaption", {}, h("span", {}, node.language), copy), h("pre", { tabindex: 0 }, isPlain ? code : coloured(code)));
  }
  const link = node.href ? { href: node.href, title: node.href, target: "_blank", rel: "noopener noreferrer" } : {};
  return h(node.tag, { start: node.start, ...link }, (node.children ?? []).map(build));
}

/** @type {Map<HTMLElement, string>} */
const waiting = new Map();

const flush = coalesced(async () => {
  while (waiting.size) {
    let size = 0;
    const batch = [...waiting].filter(([, text], at) => (size += text.length) < MAX_BATCH || at == 0);
    for (const [target] of batch) waiting.delete(target);
    const trees = await api("/markdown", { texts: batch.map(([, text]) => text) }).catch(() => []);
    batch.forEach(([target, text], at) => {
      target.classList.toggle("plain", !trees[at]);
      fill(target, trees[at]?.map(build) ?? text);
    });
    await new Promise((done) => setTimeout(done, 40));
  }
});

/** @type {Ui["markdown"]} */
export function markdown(target, text) {
  if (!target.hasChildNodes()) {
    target.classList.add("markdown", "plain");
    target.append(text);
  }
  waiting.set(target, text);
  void flush();
  return target;
}
