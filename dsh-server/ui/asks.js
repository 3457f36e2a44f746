// Approvals and questions.

import { focusPrompt } from "./composer.js";
import { argumentsOf } from "./transcript.js";

/** They keep what has been typed in them. @type {Map<string, HTMLElement>} */
const cards = new Map();

/** @type {typeof build} */
export function askCard(ui, session, ask) {
  const key = JSON.stringify([session.path, ask]);
  const card = cards.get(key) ?? build(ui, session, ask);
  cards.set(key, card);
  return card;
}

/** Nothing of a call is left out, since all of it is what gets approved. @type {(ui: Ui, session: SessionView, ask: Json) => HTMLElement} */
function build({ h, api, guard, markdown }, session, { id, text, call, details, subagent }) {
  const answer = guard(async (/** @type {object} */ decision) => {
    await api(`${session.path}/asks/${encodeURIComponent(id)}`, decision);
    focusPrompt();
    await session.refresh();
  });
  const free = h("input", { type: "text", placeholder: call ? "Why not?" : "Your answer", "aria-label": call ? "Reason" : "Answer" });
  const reject = h("button", { type: "button", onclick: () => answer({ kind: "reject", reason: call ? free.value : "" }) }, call ? "Reject" : "Skip");
  // Characters that don't show, or that reorder a line, could hide what a command does.
  const visible = (/** @type {string} */ it) => it.replace(/[^\P{C}\n\t]/gu, (odd) => `\\u{${odd.codePointAt(0)?.toString(16)}}`);
  if (call) {
    const given = argumentsOf(call.arguments);
    const [why, ...code] = visible(text).split("\n");
    const isPlan = call.name == "exit_plan_mode" && typeof given.plan == "string";
    const fields = Object.entries(given).filter(([name]) => !isPlan || name != "plan");
    free.addEventListener("keydown", (event) => event.key == "Enter" && !event.isComposing && free.value.trim() && reject.click());
    return h("section", { class: "ask", "aria-label": "Approval" },
      isPlan ? h("h2", {}, "Go ahead with this plan?") : h("h2", {}, "Allow ", h("code", {}, call.name), subagent && ` for ${subagent}`, "?"),
      isPlan ? markdown(h("div"), visible(given.plan)) : [h("p", {}, why), code.length > 0 && h("pre", {}, code.join("\n"))],
      h("dl", {}, fields.map(([name, value]) => [h("dt", {}, visible(name)), h("dd", {}, visible(typeof value == "string" ? value : JSON.stringify(value)))])),
      h("div", { class: "row" }, free, reject, h("button", { class: "primary", onclick: () => answer({ kind: "approve" }) }, "Approve")));
  }
  const options = Array.isArray(details?.options) ? details.options : [];
  const boxes = options.map((/** @type {Json} */ it) => h("input", { type: details.multiSelect ? "checkbox" : "radio", name: "option", value: it.label ?? it }));
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const all = [...boxes.filter((/** @type {HTMLInputElement} */ it) => it.checked), free].map((it) => it.value).filter(Boolean);
    if (all.length) void answer({ kind: "reply", value: all.length == 1 ? all[0] : all });
  };
  return h("form", { class: "ask", "aria-label": "Question", onsubmit },
    h("h2", {}, text),
    options.map((/** @type {Json} */ it, /** @type {number} */ at) => h("label", {}, boxes[at], boxes[at].value, it.description && h("span", { class: "muted" }, it.description))),
    h("div", { class: "row" }, free, reject, h("button", { class: "primary" }, "Answer")));
}
