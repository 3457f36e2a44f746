// The prompt.

import { Refusal, api } from "./api.js";

const MAX_IMAGE_BYTES = 3.75 * 2 ** 20;

/** What has not been sent. It outlasts its form, which a change of panel replaces. */
class Draft {
  text = "";
  /** @type {{ mediaType: string, data: string }[]} */ images = [];
  preset = "";
  model = "";
  /** What the latest slash command said. */
  output = "";
  /** A prompt that is sent again after a failure keeps its key, and so runs once. */
  key = "";
  isSending = false;
  /** Set by the form that is on the page. */
  show = () => {};

  /** @param {string} path Its session's, or empty until that is made. */
  constructor(path) {
    this.path = path;
  }

  /** @param {"prompts" | "steer" | "commands"} route */
  async send(route) {
    const [typed, sent, isNew] = [this.text, route == "commands" ? [] : [...this.images], drafts.get("") == this];
    const key = (this.key ||= [...crypto.getRandomValues(new Uint32Array(4))].join("-"));
    [this.isSending, this.output] = [true, ""];
    this.show();
    try {
      const path = (this.path ||= `/sessions/${(await api("/sessions", { preset: this.preset || undefined, model: this.model.trim() || undefined })).id}`);
      if (route == "commands") this.output = (await api(`${path}/commands`, { line: typed })).text;
      else await api(`${path}/${route}`, { text: typed, images: sent.map((it) => it.data) }, { "idempotency-key": key });
      if (this.text.startsWith(typed)) this.text = this.text.slice(typed.length);
      [this.images, this.key, this.path] = [this.images.filter((it) => !sent.includes(it)), "", path];
      if (isNew) drafts.set(path, this).delete("");
    } catch (error) {
      if (!(error instanceof Refusal) || error.status >= 500) throw error;
      if (isNew && this.path) await api(this.path, undefined, {}, "DELETE").finally(() => (this.path = ""));
      // A mistyped `/plan` must not run as a prompt.
      if (error.message.startsWith("There is no command")) error.message += ". To send this as a prompt, put a space first.";
      throw error;
    } finally {
      this.isSending = false;
      this.show();
    }
  }
}

/** By session. @type {Map<string, Draft>} */
const drafts = new Map();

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
  const { h, fill, guard, info } = ui;
  const draft = drafts.get(session?.path ?? "") ?? new Draft(session?.path ?? "");
  drafts.set(session?.path ?? "", draft);
  /** @type {(changes: Partial<Draft>) => void} */
  const change = (changes) => Object.assign(draft, { key: "" }, changes).show();
  const attach = guard(async (/** @type {FileList | null | undefined} */ files) => {
    for (const file of Array.from(files ?? [])) {
      if (file.size > MAX_IMAGE_BYTES) throw new Error("An image may have 3.75 MiB. Scale it down.");
      const image = { mediaType: file.type, data: await base64Of(file) };
      change({ images: [...draft.images, image] });
    }
  });
  const presets = h("select", { "aria-label": "Preset" }, info.presets.map((/** @type {string} */ it) => h("option", { selected: it == draft.preset }, it)));
  const [model, choices] = modelPicker(ui);
  model.value = draft.model;
  // A session that a failed send has left was made with the earlier choices.
  for (const it of [presets, model]) it.addEventListener("input", () => change({ preset: presets.value, model: model.value, path: "" }));

  const send = guard(async () => {
    if (draft.isSending || !(draft.text.trim() || draft.images.length)) return;
    const isCommand = info.operator && /^\/[\w:-]+(\s|$)/.test(draft.text);
    await draft.send(isCommand ? "commands" : session?.summary.running ? "steer" : "prompts");
    if (!session && !location.hash.split("/")[1]) ui.open(draft.path.replace("/sessions/", ""));
  });
  const stop = h("button", { type: "button", onclick: guard(() => api(`${draft.path}/cancel`, {})) }, "Stop");
  const resume = h("button", { type: "button", onclick: guard(() => api(`${draft.path}/proceed`, {})) }, "Continue");
  const [submit, tray, output] = [h("button", { class: "primary" }), h("div", { class: "tray" }), h("pre", { class: "notice shown", role: "status" })];
  const text = h("textarea", {
    rows: 1,
    "aria-label": "Prompt",
    oninput: () => change({ text: text.value }),
    onpaste: (/** @type {ClipboardEvent} */ event) => attach(event.clipboardData?.files),
    onkeydown(/** @type {KeyboardEvent} */ event) {
      if (event.key == "Escape" && !stop.hidden) stop.click();
      if (event.key != "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      void send();
    },
  });
  const picker = h("input", { type: "file", accept: "image/png,image/jpeg,image/gif,image/webp", multiple: true, hidden: true, onchange: () => attach(picker.files).then(() => (picker.value = "")) });
  /** @type {Draft["images"] | undefined} */
  let inTray;
  draft.show = () => {
    const { running, state } = session?.summary ?? {};
    if (text.value != draft.text) text.value = draft.text;
    if (output.textContent != draft.output) fill(output, draft.output);
    if (inTray != draft.images) {
      inTray = draft.images;
      fill(tray, inTray.map((it) => h("button", { type: "button", "aria-label": "Remove this image", onclick: () => change({ images: draft.images.filter((own) => own != it) }) }, ui.picture(it))));
    }
    [stop.hidden, resume.hidden] = [!running && state != "waiting", running || !["unfinished", "paused"].includes(state)];
    [submit.textContent, text.placeholder] = running ? ["Steer", "Steer it while it works"] : ["Send", "Ask anything"];
    submit.disabled = presets.disabled = model.disabled = draft.isSending;
    if (draft.isSending) submit.textContent = "Sending…";
  };
  const form = h("form", { class: "composer", onsubmit: (/** @type {Event} */ event) => (event.preventDefault(), send()) }, output, tray, text,
    h("div", { class: "row" }, h("button", { type: "button", class: "quiet", onclick: () => picker.click() }, "Add image"), picker,
      !session && [presets, model, choices], h("span", { class: "gap" }), resume, stop, submit));
  draft.show();
  return [form, draft.show];
}
