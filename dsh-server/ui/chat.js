// The chat panel.

import { askCard } from "../ui/asks.js";
import { composer, focusPrompt } from "../ui/composer.js";
import { transcript } from "../ui/transcript.js";

/** @type {(ui: Ui, root: HTMLElement, session: SessionView | undefined) => () => void} */
function render(ui, root, session) {
  const { h, fill } = ui;
  const [list, queue, live] = [h("div", { role: "log" }), h("div", { class: "queue" }), h("div", { class: "live" })];
  const [asks, todos] = [h("div", { "aria-live": "polite" }), h("details", { class: "todos", open: true })];
  const [form, updateForm] = composer(ui, session);
  const welcome = !session && h("div", { class: "welcome" }, h("h2", {}, "What shall we work on?"), h("p", {}, "Every step is recorded, so you can see exactly what the model saw."));
  const older = h("button", { class: "quiet older", hidden: true, onclick: ui.guard(() => session?.loadOlder()) }, "Show earlier messages");
  root.classList.add("chat");
  fill(root, h("div", { class: "scroller" }, h("div", { class: "column" }, welcome, older, list, live, queue, asks)), h("div", { class: "column" }, todos, !session?.summary.parent && form));
  if (!document.activeElement?.closest(".tabs")) focusPrompt();
  todos.hidden = true;
  if (!session) return () => {};

  let [add, streamed, known] = [transcript(ui, session, list, queue, live), h("article"), { asks: "", todos: "", text: "" }];
  const thinking = h("p", { class: "thinking" });
  const showReply = () => {
    const { text, reasoning } = session.reply;
    if (!text || !text.startsWith(known.text)) streamed = h("article", { class: "reply" });
    if (text && text != known.text) ui.markdown(streamed, text);
    known.text = text;
    fill(thinking, reasoning.slice(-400));
    const parts = text ? [streamed] : reasoning ? [thinking] : [];
    if (live.firstChild != (parts[0] ?? null)) fill(live, parts);
  };
  const showState = () => {
    updateForm();
    root.classList.toggle("working", session.summary.running);
    const now = { ...known, asks: JSON.stringify(session.asks), todos: JSON.stringify(session.summary.todos) };
    if (now.asks != known.asks) fill(asks, session.asks.map((ask) => askCard(ui, session, ask)));
    const all = /** @type {Json[]} */ (session.summary.todos);
    const done = all.filter((it) => it.status == "completed").length;
    todos.hidden = done == all.length;
    if (now.todos != known.todos) fill(todos, h("summary", {}, `To do: ${done} of ${all.length} done`), h("ul", {}, all.map((it) => h("li", { class: it.status }, it.content))));
    known = now;
  };
  const reset = () => {
    [list, queue].forEach((it) => fill(it));
    add = transcript(ui, session, list, queue, live);
    session.records.forEach((record) => add(record));
    older.hidden = !session.records[0]?.seq;
  };
  [reset, showReply, showState].forEach((it) => it());
  const stops = [session.on("record", (record) => add(record)), session.on("reply", showReply), session.on("change", showState), session.on("reset", reset)];
  return () => stops.forEach((stop) => stop());
}

/** @param {Ui} ui */
export default (ui) => ui.panel({ id: "chat", title: "Chat", order: 0, render: (root, session) => render(ui, root, session) });
