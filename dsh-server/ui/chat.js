// The conversation, what waits for the user, and the prompt.

const TELLING = ["command", "file_path", "path", "pattern", "url", "query", "description", "name", "prompt", "pluginId"];
const SHOWN_INNER_CALLS = 50;
const MAX_IMAGE_BYTES = 3.75 * 2 ** 20;

/** What has been typed and not sent, by session. @type {Map<string, string>} */
const drafts = new Map();

/** @type {(json: string) => Json} */
function argumentsOf(json) {
  try {
    return Object(JSON.parse(json));
  } catch {
    return json.trim() ? { arguments: json } : {};
  }
}

/** @type {(blocks: Json[], type?: string) => string} */
const textOf = (blocks, type = "text") => blocks.filter((it) => it.type == type).map((it) => it.text).join("");

/** @type {(ui: Ui, session: SessionView, list: HTMLElement, queue: HTMLElement) => (record: LogRecord) => void} */
function transcript(ui, session, list, queue) {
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
  }

  return ({ type, data }) => {
    for (const id of type == "user/message" ? [data.id] : type == "inbox/removed" ? data.ids : []) queued.get(id)?.remove();
    if (type == "inbox/added" && data.message.source.kind == "user") {
      queued.set(data.message.id, queue.appendChild(bubble(data.message)));
    } else if (type == "user/message") {
      list.append(data.source.kind == "plugin" ? folded(`Context: ${data.source.plugin}`, textOf(data.content)) : bubble(data));
    } else if (type == "assistant/message") {
      const { content } = data.message;
      if (textOf(content, "reasoning")) list.append(folded("Reasoning", textOf(content, "reasoning")));
      if (textOf(content)) list.append(ui.markdown(h("article", { class: "reply" }), textOf(content)));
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
    }
  };
}

/** Nothing of a call is left out, since all of it is what gets approved. @type {(ui: Ui, session: SessionView, ask: Json) => HTMLElement} */
function askCard({ h, api, guard }, session, { id, text, call, details, subagent }) {
  const answer = guard(async (/** @type {object} */ decision) => {
    await api(`${session.path}/asks/${encodeURIComponent(id)}`, decision);
    await session.refresh();
  });
  const free = h("input", { type: "text", placeholder: call ? "A reason, if you reject it" : "Your answer", "aria-label": call ? "Reason" : "Answer" });
  const reject = h("button", { type: "button", onclick: () => answer({ kind: "reject", reason: call ? free.value : "" }) }, call ? "Reject" : "Skip");
  // Characters that don't show, or that reorder a line, could hide what a command does.
  const visible = (/** @type {string} */ it) => it.replace(/[^\P{C}\n\t]/gu, (odd) => `\\u{${odd.codePointAt(0)?.toString(16)}}`);
  if (call) {
    const fields = Object.entries(argumentsOf(call.arguments));
    return h("section", { class: "ask", "aria-label": "Approval" },
      h("h2", {}, "Allow ", h("code", {}, call.name), subagent && ` for ${subagent}`, "?"),
      h("p", {}, visible(text)),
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

/** @type {(file: Blob) => Promise<string>} */
const base64Of = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(String(reader.result).split(",")[1] ?? ""), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

/** @type {(ui: Ui, session: SessionView | undefined, show: (text: string) => void) => [HTMLElement, () => void]} */
function composer(ui, session, show) {
  const { h, api, guard, info } = ui;
  /** @type {{ mediaType: string, data: string }[]} */
  let images = [];
  const [draft, tray] = [session?.path ?? "", h("div", { class: "tray" })];
  // A prompt that is sent again after a failure keeps its key, and so runs once.
  let [key, isSending, path] = ["", false, session?.path];
  const changed = () => {
    key = "";
    drafts.set(draft, text.value);
    ui.fill(tray, images.map((it) => h("button", { type: "button", "aria-label": "Remove this image", onclick: () => ((images = images.filter((own) => own != it)), changed()) }, ui.picture(it))));
  };
  const attach = guard(async (/** @type {FileList | null | undefined} */ files) => {
    for (const file of Array.from(files ?? [])) {
      if (file.size > MAX_IMAGE_BYTES) throw new Error("An image may have 3.75 MiB. Scale it down.");
      images.push({ mediaType: file.type, data: await base64Of(file) });
      changed();
    }
  });
  const presets = h("select", { "aria-label": "Preset" }, info.presets.map((/** @type {string} */ it) => h("option", {}, it)));
  const choices = info.models.map((/** @type {string} */ it) => h("option", {}, it));
  const model = info.anyModel
    ? h("input", { type: "text", list: "models", placeholder: "Default model", title: "As provider/model", "aria-label": "Model" })
    : h("select", { "aria-label": "Model", hidden: !choices.length }, h("option", { value: "" }, "Default model"), choices);

  const send = guard(async () => {
    const [typed, sent] = [text.value, images];
    if (isSending || !(typed.trim() || sent.length)) return;
    isSending = true;
    try {
      path ??= `/sessions/${(await api("/sessions", { preset: presets.value, model: model.value.trim() || undefined })).id}`;
      key ||= [...crypto.getRandomValues(new Uint32Array(4))].join("-");
      if (info.operator && /^\/[\w:-]+(\s|$)/.test(typed)) show((await api(`${path}/commands`, { line: typed })).text);
      else await api(`${path}/${session?.summary.running ? "steer" : "prompts"}`, { text: typed, images: sent.map((it) => it.data) }, { "idempotency-key": key });
    } finally {
      isSending = false;
    }
    [text.value, images] = [text.value.startsWith(typed) ? text.value.slice(typed.length) : text.value, []];
    changed();
    if (!session) ui.open(path.replace("/sessions/", ""));
  });
  const stop = h("button", { type: "button", onclick: guard(() => api(`${path}/cancel`, {})) }, "Stop");
  const resume = h("button", { type: "button", onclick: guard(() => api(`${path}/proceed`, {})) }, "Continue");
  const submit = h("button", { class: "primary" });
  const text = h("textarea", {
    rows: 1,
    "aria-label": "Prompt",
    oninput: changed,
    onpaste: (/** @type {ClipboardEvent} */ event) => attach(event.clipboardData?.files),
    onkeydown(/** @type {KeyboardEvent} */ event) {
      if (event.key == "Escape" && !stop.hidden) stop.click();
      if (event.key != "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      void send();
    },
  }, drafts.get(draft));
  const picker = h("input", { type: "file", accept: "image/png,image/jpeg,image/gif,image/webp", multiple: true, hidden: true, onchange: () => attach(picker.files).then(() => (picker.value = "")) });
  const update = () => {
    const { running, state } = session?.summary ?? {};
    [stop.hidden, resume.hidden] = [!running && state != "waiting", running || !["unfinished", "paused"].includes(state)];
    [submit.textContent, text.placeholder] = running ? ["Steer", "Steer it while it works"] : ["Send", "Ask anything"];
  };
  const form = h("form", { class: "composer", onsubmit: (/** @type {Event} */ event) => (event.preventDefault(), send()) }, tray, text,
    h("div", { class: "row" }, h("button", { type: "button", class: "quiet", onclick: () => picker.click() }, "Add image"), picker,
      !session && [presets, model, info.anyModel && h("datalist", { id: "models" }, choices)], h("span", { class: "gap" }), resume, stop, submit));
  update();
  return [form, update];
}

/** @type {(ui: Ui, root: HTMLElement, session: SessionView | undefined) => () => void} */
function render(ui, root, session) {
  const { h, fill } = ui;
  const [list, queue, live] = [h("div", { role: "log" }), h("div", { class: "queue" }), h("div", { class: "live" })];
  const [asks, todos] = [h("div", { "aria-live": "polite" }), h("details", { class: "todos", open: true })];
  const [form, updateForm] = composer(ui, session, (text) => list.append(h("pre", { class: "notice" }, text)));
  const welcome = !session && h("div", { class: "welcome" }, h("h2", {}, "What shall we work on?"), h("p", {}, "Every step is recorded, so you can see exactly what the model saw."));
  const older = h("button", { class: "quiet older", hidden: true, onclick: ui.guard(() => session?.loadOlder()) }, "Show earlier messages");
  root.classList.add("chat");
  fill(root, h("div", { class: "scroller" }, h("div", { class: "column" }, welcome, older, list, live, queue, asks)), h("div", { class: "column" }, todos, !session?.summary.parent && form));
  if (matchMedia("(hover: hover)").matches && !document.activeElement?.closest(".tabs")) form.querySelector("textarea")?.focus();
  todos.hidden = true;
  if (!session) return () => {};

  let [add, streamed, known] = [transcript(ui, session, list, queue), h("article"), { asks: "", todos: "", text: "" }];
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
    add = transcript(ui, session, list, queue);
    session.records.forEach((record) => add(record));
    older.hidden = !session.records[0]?.seq;
  };
  [reset, showReply, showState].forEach((it) => it());
  const stops = [session.on("record", (record) => add(record)), session.on("reply", showReply), session.on("change", showState), session.on("reset", reset)];
  return () => stops.forEach((stop) => stop());
}

/** @param {Ui} ui */
export default (ui) => ui.panel({ id: "chat", title: "Chat", order: 0, render: (root, session) => render(ui, root, session) });
