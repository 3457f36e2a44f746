// A session's records as a conversation.

import { modelPicker } from "./composer.js";

const TELLING = ["command", "file_path", "path", "pattern", "url", "query", "description", "name", "prompt", "pluginId"];
const SHOWN_INNER_CALLS = 50;

/** @type {(json: string) => Json} */
export function argumentsOf(json) {
  try {
    return Object(JSON.parse(json));
  } catch {
    return json.trim() ? { arguments: json } : {};
  }
}

/** @type {(blocks: Json[], type?: string) => string} */
const textOf = (blocks, type = "text") => blocks.filter((it) => it.type == type).map((it) => it.text).join("");

/** @type {(ui: Ui, session: SessionView) => HTMLElement} */
function otherModel(ui, session) {
  const { h, api, guard, info } = ui;
  const [model, choices] = modelPicker(ui);
  const fork = guard(async () => ui.open((await api(`${session.path}/fork`, { model: model.value.trim() || undefined })).id));
  const onsubmit = (/** @type {Event} */ event) => (event.preventDefault(), fork());
  return h("form", { class: "row other", hidden: !info.anyModel && !info.models.length, onsubmit }, model, choices, h("button", {}, "Fork with this model"));
}

/** @type {(ui: Ui, session: SessionView, list: HTMLElement, queue: HTMLElement, live: HTMLElement) => (record: LogRecord) => void} */
export function transcript(ui, session, list, queue, live) {
  const { h, fill } = ui;
  /** @type {Map<string, { call: Json, card: HTMLDetailsElement, body: HTMLElement, inner: HTMLElement, note: HTMLElement }>} */
  const cards = new Map();
  /** @type {Map<string, HTMLElement>} */
  const queued = new Map();
  /** @type {(blocks: Json[]) => Child} */
  const pictures = (blocks) => blocks.filter((it) => it.type == "image").map(ui.picture);
  /** @type {(message: Json) => HTMLElement} */
  const bubble = ({ content }) => h("article", { class: "user", "aria-label": "You" }, pictures(content), h("p", {}, textOf(content)));
  /** @type {(title: string, text: string) => HTMLElement} */
  const folded = (title, text) => h("details", { class: "aside" }, h("summary", {}, title), h("p", {}, text));
  /** @type {(text: string, kind?: string) => void} */
  const notice = (text, kind = "") => list.append(h("p", { class: `notice ${kind}` }, text));

  /** @type {(call: Json, parent: HTMLElement) => void} */
  function begin(call, parent) {
    const given = argumentsOf(call.arguments);
    const about = TELLING.map((it) => given[it]).find((it) => typeof it == "string") ?? given.meta?.name ?? "";
    const [body, inner, note] = [h("div", {}, h("pre", {}, JSON.stringify(given, null, 2))), h("div", { class: "inner" }), h("span", { class: "note" })];
    const card = h("details", { class: "card running" }, h("summary", {}, h("b", {}, call.name), h("code", {}, String(about).slice(0, 300)), note), inner, body);
    cards.set(call.id, { call: { name: call.name, arguments: given }, card, body, inner, note });
    parent.append(card);
  }

  /** @type {(id: string, content: Json[], result: Json) => void} */
  function end(id, content, { error, meta }) {
    const own = cards.get(id);
    if (!own) return;
    const show = () => fill(own.body, ui.render({ ...own.call, text: textOf(content), meta, failed: Boolean(error), session }), pictures(content));
    const failed = error || meta?.exitCode;
    own.card.className = `card ${failed ? "failed" : "done"}`;
    fill(own.note, error ? String(error).toLowerCase().replaceAll("_", " ") : meta?.exitCode ? `exit ${meta.exitCode}` : "");
    own.card.open ||= Boolean(meta?.diff || (error && own.card.parentNode == list));
    if (own.card.open) show();
    else own.card.addEventListener("toggle", show, { once: true });
    cards.delete(id);
    for (const inner of cards.keys()) if (inner.startsWith(`${id}.`)) end(inner, [], { error: "not finished" });
  }

  const compacting = h("p", { class: "notice" }, "Compacting…");

  return ({ type, data }) => {
    if (type == "compaction/start") list.append(compacting);
    else if (["compaction/end", "turn/start", "turn/end", "request/error"].includes(type)) compacting.remove();
    if (type == "user/message") queued.get(data.id)?.remove();
    if (type == "inbox/added" && data.message.source.kind == "user") {
      queued.set(data.message.id, queue.appendChild(bubble(data.message)));
    } else if (type == "inbox/removed") {
      for (const own of data.ids.flatMap((/** @type {string} */ id) => queued.get(id) ?? [])) {
        list.append(own);
        if (data.why != "handled") own.append(h("small", { class: "muted" }, "Not sent"));
      }
    } else if (type == "user/message") {
      list.append(data.source.kind == "plugin" ? folded(`Context: ${data.source.plugin}`, textOf(data.content)) : bubble(data));
    } else if (type == "assistant/message") {
      const { content } = data.message;
      if (textOf(content, "reasoning")) list.append(folded("Reasoning", textOf(content, "reasoning")));
      // The same element keeps a reader's place.
      const reply = /** @type {HTMLElement | null} */ (live.querySelector(".reply")) ?? h("article", { class: "reply" });
      if (textOf(content)) list.append(ui.markdown(reply, textOf(content)));
      for (const block of content) if (block.type == "tool-call") begin(block, list);
    } else if (type == "tool/inner-call") {
      const parent = cards.get(data.parent);
      if (parent && parent.inner.childElementCount < SHOWN_INNER_CALLS) begin(data, parent.inner);
      else if (parent?.inner.childElementCount == SHOWN_INNER_CALLS) parent.inner.append(h("p", { class: "muted" }, "… and more"));
    } else if (type == "tool/inner-result") {
      end(data.outcome.call, data.outcome.content, data.outcome);
    } else if (type == "tool/result") {
      const [{ toolCallId, content }] = data.message.content;
      if (!cards.has(toolCallId)) begin({ id: toolCallId, name: "An earlier call", arguments: "" }, list);
      end(toolCallId, content, data);
    } else if (type == "tool/progress") {
      cards.get(data.call)?.note.replaceChildren(data.text.slice(0, 200));
    } else if (type == "request/error" && data.failure.code != "CANCELLED") {
      notice(`A request failed: ${data.failure.message}`);
    } else if (type == "history/replace") {
      notice("Earlier messages were compacted.");
    } else if (type == "turn/end" && data.reason.kind != "completed") {
      const { kind, failure, reason, limit } = data.reason;
      const said = /** @type {Record<string, string>} */ ({ cancelled: "Stopped.", interrupted: "Interrupted.", "max-tokens": "The reply was cut off.", limit: `The turn reached its limit of ${limit}.` });
      if (failure && list.lastElementChild?.textContent == `A request failed: ${failure.message}`) list.lastElementChild.remove();
      notice(said[kind] ?? failure?.message ?? `Refused: ${reason}`, kind in said ? "" : "bad");
      if (failure && !session.summary.parent) list.append(otherModel(ui, session));
    }
  };
}
