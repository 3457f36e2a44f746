// The prompt.

import { Refusal } from "./api.js";

const MAX_IMAGE_BYTES = 3.75 * 2 ** 20;

/** What has not been sent, by session. @type {Map<string, { text: string, images: { mediaType: string, data: string }[] }>} */
const drafts = new Map();
/** What the latest slash command said, by session. @type {Map<string, string>} */
const outputs = new Map();

/** @type {(file: Blob) => Promise<string>} */
const base64Of = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(String(reader.result).split(",")[1] ?? ""), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

/** On a phone that would bring up the keyboard. */
export function focusPrompt() {
  if (matchMedia("(hover: hover)").matches) /** @type {HTMLElement | null} */ (document.querySelector(".composer textarea"))?.focus();
}

/** @type {(ui: Ui) => [HTMLInputElement | HTMLSelectElement, Child]} */
export function modelPicker({ h, info }) {
  const choices = info.models.map((/** @type {string} */ it) => h("option", {}, it));
  return info.anyModel
    ? [h("input", { type: "text", list: "models", placeholder: "Default model", title: "As provider/model", "aria-label": "Model" }), h("datalist", { id: "models" }, choices)]
    : [h("select", { "aria-label": "Model", hidden: !choices.length }, h("option", { value: "" }, "Default model"), choices), null];
}

/** @type {(ui: Ui, session: SessionView | undefined) => [HTMLElement, () => void]} */
export function composer(ui, session) {
  const { h, api, guard, info } = ui;
  const [draft, tray, shown] = [session?.path ?? "", h("div", { class: "tray" }), h("pre", { class: "notice shown", role: "status" })];
  let images = drafts.get(draft)?.images ?? [];
  // A prompt that is sent again after a failure keeps its key, and so runs once.
  let [key, isSending, path] = ["", false, session?.path];
  const changed = () => {
    key = "";
    drafts.set(draft, { text: text.value, images });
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
    const [model, choices] = modelPicker(ui);
  // A session that a failed send has left was made with the earlier choices.
  for (const it of [presets, model]) it.addEventListener("input", () => ([key, path] = ["", undefined]));

const send = guard(async () => {
    const [typed, sent] = [text.value, images];
    if (isSending || !(typed.trim() || sent.length)) return;
    const isCommand = info.operator && /^\/[\w:-]+(\s|$)/.test(typed);
    isSending = true;
    try {
      path ??= `/sessions/${(await api("/sessions", { preset: presets.value, model: model.value.trim() || undefined })).id}`;
      key ||= [...crypto.getRandomValues(new Uint32Array(4))].join("-");
      outputs.delete(path);
      if (isCommand) outputs.set(path, (await api(`${path}/commands`, { line: typed })).text);
      else await api(`${path}/${session?.summary.running ? "steer" : "prompts"}`, { text: typed, images: sent.map((it) => it.data) }, { "idempotency-key": key });
    } catch (error) {
      if (!(error instanceof Refusal) || error.status >= 500) throw error;
      if (!session && path) await api(path, undefined, {}, "DELETE").finally(() => (path = undefined));
      // A mistyped `/plan` must not run as a prompt.
      if (isCommand && error.message.startsWith("There is no command")) error.message += ". To send this as a prompt, put a space first.";
      throw error;
    } finally {
      isSending = false;
    }
    [text.value, images] = [text.value.startsWith(typed) ? text.value.slice(typed.length) : text.value, images.filter((it) => isCommand || !sent.includes(it))];
    changed();
    update();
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
  }, drafts.get(draft)?.text);
  const picker = h("input", { type: "file", accept: "image/png,image/jpeg,image/gif,image/webp", multiple: true, hidden: true, onchange: () => attach(picker.files).then(() => (picker.value = "")) });
  const update = () => {
    const { running, state } = session?.summary ?? {};
    if (shown.textContent != (outputs.get(draft) ?? "")) ui.fill(shown, outputs.get(draft));
    [stop.hidden, resume.hidden] = [!running && state != "waiting", running || !["unfinished", "paused"].includes(state)];
    [submit.textContent, text.placeholder] = running ? ["Steer", "Steer it while it works"] : ["Send", "Ask anything"];
  };
  const form = h("form", { class: "composer", onsubmit: (/** @type {Event} */ event) => (event.preventDefault(), send()) }, shown, tray, text,
    h("div", { class: "row" }, h("button", { type: "button", class: "quiet", onclick: () => picker.click() }, "Add image"), picker,
      !session && [presets, model, choices], h("span", { class: "gap" }), resume, stop, submit));
  [changed, update].forEach((it) => it());
  return [form, update];
}
