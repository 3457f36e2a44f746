// The flight recorder: what happened when and at what cost, and what the model saw.

/** @typedef {{ kind: string, label: string, start: number, end?: number, usage?: Json, record?: LogRecord, call?: Json, forkAt?: number, failed?: boolean }} Span */
/** @typedef {{ label: string, start: number, end: number, spans: Span[], forkAt?: number }} Turn */

const SHOWN_INNER_CALLS = 20;

/** @type {(milliseconds: number) => string} */
const duration = (milliseconds) => (milliseconds < 1000 ? `${milliseconds} ms` : `${(milliseconds / 1000).toFixed(1)} s`);

/** @type {(spans: Span[]) => string[]} */
function figures(spans) {
  /** @type {(name: string) => number | undefined} */
  const sum = (name) => spans.map((it) => it.usage?.[name]).reduce((all, it) => (it === undefined ? all : (all ?? 0) + it), undefined);
  const [input, cached, output, cost] = ["inputTokens", "cacheReadTokens", "outputTokens", "cost"].map(sum);
  const share = input && cached !== undefined ? `${Math.round((100 * cached) / input)}%` : "";
  return [input?.toLocaleString() ?? "", share, output?.toLocaleString() ?? "", cost === undefined ? "" : `$${cost.toFixed(4)}`];
}

/** @type {(records: LogRecord[]) => Turn[]} */
function turnsOf(records) {
  /** @type {Turn[]} */
  const turns = [];
  /** @type {Map<string, Span>} */
  const open = new Map();
  let [step, since] = ["Step", records[0]?.time ?? 0];
  for (const record of records) {
    const { type, data, time, seq } = record;
    if (type == "turn/start" || (!turns.length && /^(assistant|tool|history)/.test(type))) {
      turns.push({ label: type == "turn/start" ? `Turn ${data.turn}` : "Earlier", start: time, end: time, spans: [] });
    }
    if (type == "compaction/start" && data.trigger == "manual") turns.push({ label: "Compaction", start: time, end: time, spans: [] });
    const turn = turns.at(-1);
    if (!turn) continue;
    if (turn.forkAt === undefined) turn.end = time;
    /** @type {(key: string, span: Omit<Span, "start">) => void} */
    const begin = (key, span) => void (turn.spans.push({ ...span, start: time }), open.set(key, /** @type {Span} */ (turn.spans.at(-1))));
    /** @type {(key: string, more: Partial<Span>) => void} */
    const end = (key, more) => void Object.assign(open.get(key) ?? {}, { end: time, record }, more);
    if (type == "step/start") [step, since] = [`Step ${data.step}`, time];
    else if (type == "turn/end" || (type == "compaction/end" && turn.label == "Compaction")) turn.forkAt = seq;
    else if (type == "request/side") begin(`side ${seq}`, { kind: "model", label: `Side request: ${data.key}` });
    else if (type == "side/reply") end(`side ${data.request.side}`, { usage: data.usage });
    else if (type == "request/error" && "side" in data.request) end(`side ${data.request.side}`, { usage: data.usage, failed: true });
    else if (type == "assistant/message" || type == "request/error") {
      const [failed, at] = [type == "request/error", data.request.step];
      turn.spans.push({ kind: "model", label: failed ? `${step}, failed` : step, start: since, end: time, usage: at === undefined ? undefined : data.usage, record, forkAt: at ? at - 1 : undefined, failed });
      since = time;
    } else if (type == "tool/call") begin(data.id, { kind: "tool", label: data.name, call: data });
    else if (type == "tool/inner-call" && Number(data.id.split(".").at(-1)) < SHOWN_INNER_CALLS) begin(data.id, { kind: "tool inner", label: data.name, call: data });
    else if (type == "tool/inner-result") end(data.outcome.call, { failed: Boolean(data.outcome.error) });
    else if (type == "tool/result") end(data.message.content[0].toolCallId, { failed: Boolean(data.error) });
    else if (type == "ask/opened") begin(`ask ${data.id}`, { kind: "wait", label: "Waiting" });
    else if (type == "ask/answered") end(`ask ${data.ask}`, {});
    else if (type == "history/replace") turn.spans.push({ kind: "compaction", label: `Compaction: ${data.by}`, start: time, end: time, record });
  }
  return turns;
}

/** @type {(ui: Ui, message: Json, isNew?: boolean) => HTMLElement} */
function messageView({ h, picture }, { role, source, content }, isNew = false) {
  /** @type {(block: Json) => Child} */
  const view = (block) => {
    if (block.type == "image") return picture(block);
    if (block.type == "tool-result") return block.content.map(view);
    const text = block.type == "tool-call" ? `${block.name} ${block.arguments}` : (block.text ?? JSON.stringify(block));
    return h("pre", { class: block.type }, text);
  };
  const from = source.plugin ?? (source.kind == "tool" ? "tool result" : role);
  return h("div", { class: `seen${isNew ? " new" : ""}` }, h("b", {}, from, isNew && h("span", { class: "tag" }, "new")), content.map(view));
}

/** @type {(ui: Ui, session: SessionView, span: Span) => Promise<Child>} */
async function detail(ui, session, { kind, record, call }) {
  const { h, api } = ui;
  /** A long history is built only when it is opened. @type {(title: string, make: () => Child, open?: boolean) => HTMLElement} */
  const part = (title, make, open = false) => {
    const body = h("div");
    return h("details", { open, ontoggle: () => body.hasChildNodes() || ui.fill(body, make()) }, h("summary", {}, title), body);
  };
  /** @type {(value: unknown) => HTMLElement} */
  const json = (value) => h("pre", {}, JSON.stringify(value, null, 2));
  /** @type {(all: Json[], isNew?: boolean) => Child} */
  const messages = (all, isNew) => all.map((it) => messageView(ui, it, isNew));
  if (call) return [part("Arguments", () => h("pre", {}, call.arguments), true), record && part("Result", () => (record.data.message ? messages([record.data.message]) : json(record.data.outcome)), true)];
  if (!record || kind == "wait") return record ? json(record.data.answer) : "It has not ended.";
  if (kind == "compaction") {
    const all = /** @type {Json[]} */ (await api(`${session.path}/replacements/${record.seq}`));
    return all.map((it) => [part(`Replaced: ${it.old.length} messages`, () => messages(it.old)), part("With", () => messages(it.new, true), true)]);
  }
  const { header, messages: all, changes } = await api(`${session.path}/requests/${record.seq}`);
  const kept = changes?.kept ?? 0;
  const changed = ["system", "tools", "settings"].filter((it) => changes?.[it]);
  const summary = changes
    ? `Since the step before: ${all.length - kept} new, ${changes.dropped} dropped, ${kept} the same. ${changed.length ? `Changed: ${changed.join(", ")}.` : "The system prompt, tools and settings are the same."}`
    : "This is the first request.";
  return [
    h("p", { class: "muted" }, summary),
    changed.map((it) => part(`Change to the ${it == "system" ? "system prompt" : it}`, () => ui.diff(changes[it]), true)),
    part(`Settings: ${header.settings.model}`, () => json(header.settings)),
    part("System prompt", () => h("pre", {}, header.system ?? "")),
    part(`Tools (${header.tools?.length ?? 0})`, () => (header.tools ?? []).map((/** @type {Json} */ it) => part(it.name, () => [h("pre", {}, it.description), json(it.parameters)]))),
    kept > 0 && part(`Earlier messages (${kept})`, () => messages(all.slice(0, kept))),
    part(`New messages (${all.length - kept})`, () => messages(all.slice(kept), Boolean(changes)), true),
    part(record.data.failure ? "Its failure" : "Its reply", () => (record.data.failure ? json(record.data.failure) : messages([record.data.message])), true),
  ];
}

/** @type {(ui: Ui, root: HTMLElement, session: SessionView) => () => void} */
function render(ui, root, session) {
  const { h, fill, guard } = ui;
  const [timeline, pane] = [h("div", { class: "timeline" }), h("aside", { class: "detail", "aria-label": "Detail" }, h("p", { class: "muted" }, "Choose a step to see exactly what the model saw."))];
  let [chosen, timer] = ["", 0];
  /** @type {(at: number | undefined) => Child} */
  const fork = (at) => at !== undefined && !session.summary.parent && h("button", { onclick: guard(async () => ui.open((await ui.api(`${session.path}/fork`, { at })).id)) }, "Fork from here");
  const choose = guard(async (/** @type {Span} */ span, /** @type {string} */ key) => {
    chosen = key;
    draw();
    const content = await detail(ui, session, span);
    if (chosen == key) fill(pane, h("div", { class: "row" }, h("h2", {}, span.kind == "model" ? `${span.label}: what the model saw` : span.label), fork(span.forkAt)), content);
  });
  /** @type {(turn: Turn, span: Span, at: number) => Child} */
  const row = (turn, span, at) => {
    const [key, whole, end] = [`${turn.label} ${at}`, Math.max(1, turn.end - turn.start), span.end ?? turn.end];
    const bar = h("i");
    Object.assign(bar.style, { left: `${Math.min(99, (100 * (span.start - turn.start)) / whole)}%`, width: `${(100 * (end - span.start)) / whole}%` });
    return h("button", { class: `span ${span.kind}${span.failed ? " failed" : ""}`, "data-key": key, "aria-pressed": String(key == chosen), onclick: () => choose(span, key) },
      h("span", { class: "name" }, span.label), h("span", { class: "bar" }, bar), [duration(end - span.start), ...figures([span])].map((it) => h("span", {}, it)));
  };
  function draw() {
    const [turns, focused] = [turnsOf(session.records), timeline.querySelector(":focus")?.getAttribute("data-key")];
    fill(timeline,
      h("div", { class: "span head" }, ["", "", "Time", "In", "Cached", "Out", "Cost"].map((it, at) => h("span", { class: at == 1 && "bar" }, it))),
      Boolean(session.records[0]?.seq) && h("button", { class: "quiet older", onclick: guard(() => session.loadOlder()) }, "Show earlier turns"),
      turns.length == 0 && h("p", { class: "muted" }, "Nothing has happened yet."),
      turns.map((turn) => h("section", {},
        h("div", { class: "span total" }, h("h2", {}, turn.label), h("span", { class: "bar" }), [duration(turn.end - turn.start), ...figures(turn.spans)].map((it) => h("span", {}, it))),
        turn.spans.map((span, at) => row(turn, span, at)),
        h("div", { class: "after" }, fork(turn.forkAt)))));
    [...timeline.querySelectorAll("button")].find((it) => focused && it.getAttribute("data-key") == focused)?.focus();
  }
  root.classList.add("recorder");
  fill(root, timeline, pane);
  draw();
  timeline.scrollTop = timeline.scrollHeight;
  const soon = () => void (timer ||= setTimeout(() => ((timer = 0), draw()), 250));
  const stops = [session.on("record", soon), session.on("reset", draw), () => clearTimeout(timer)];
  return () => stops.forEach((stop) => stop());
}

/** @param {Ui} ui */
export default (ui) => ui.panel({ id: "recorder", title: "Recorder", order: 10, needsSession: true, render: (root, session) => session && render(ui, root, session) });
