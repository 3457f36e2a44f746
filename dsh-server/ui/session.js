// One session, kept up to date. It begins with the latest events, so its length doesn't matter.

import { Refusal, api, base, coalesced } from "./api.js";

const WINDOW = 400;
const CHANGES_STATE = /^(turn\/(start|end|park|resume)|step\/end|ask\/|todo\/|plan\/|session\/title|inbox\/added)/;

/** @implements {SessionView} */
export class Session {
  /** @type {LogRecord[]} */ records = [];
  /** @type {Json[]} */ asks = [];
  /** @type {Set<[string, (record: LogRecord) => void]>} */ #listeners = new Set();
  /** @type {WebSocket | undefined} */ #socket;
  #logged = { text: "", reasoning: "" };
  #provisional = { text: "", reasoning: "" };
  #next = 0;
  #isClosed = false;
  isOnline = true;
  isGone = false;

  /** @param {string} id */
  static async open(id) {
    const session = new Session(await api(`/sessions/${encodeURIComponent(id)}`));
    const from = Math.max(0, session.summary.len - WINDOW);
    session.#next = from;
    for (const record of (await api(`${session.path}/records?from=${from}&limit=${WINDOW}`)).records) session.#take(record);
    // A program's calls can fill the window, and don't show without it.
    const has = (/** @type {string} */ type) => session.records.some((it) => it.type == type);
    for (let page = 0; page < 3 && has("tool/inner-call") && !has("turn/start"); page++) await session.loadOlder();
    session.#connect();
    return session;
  }

  /** @param {Json} summary */
  constructor(summary) {
    this.summary = summary;
    this.path = `/sessions/${summary.id}`;
  }

  get reply() {
    return { text: this.#logged.text + this.#provisional.text, reasoning: this.#logged.reasoning + this.#provisional.reasoning };
  }

  /** @type {SessionView["on"]} */
  on(event, listener) {
    const entry = /** @type {[string, typeof listener]} */ ([event, listener]);
    this.#listeners.add(entry);
    return () => this.#listeners.delete(entry);
  }

  /** @param {string} event @param {Json} [record] */
  #emit(event, record) {
    for (const [name, listener] of this.#listeners) if (name == event) listener(record);
  }

  /** @param {LogRecord} record */
  #take(record) {
    this.#next = record.seq + 1;
    this.records.push(record);
    if (record.type == "assistant/chunk") {
      // It holds the deltas that came before it.
      this.#provisional = { text: "", reasoning: "" };
      if (record.data.kind == "text") this.#logged.text += record.data.text;
      if (record.data.kind == "reasoning") this.#logged.reasoning += record.data.text;
    } else if (["assistant/message", "step/end"].includes(record.type) || (record.type == "request/error" && "step" in record.data.request)) {
      [this.#logged, this.#provisional] = [{ text: "", reasoning: "" }, { text: "", reasoning: "" }];
    }
  }

  #connect() {
    if (this.#isClosed) return;
    const socket = (this.#socket = new WebSocket(new URL(`api${this.path}/socket?from=${this.#next}`, base.href.replace(/^http/, "ws"))));
    socket.onopen = () => {
      // They are sent again, unless the server has lost them.
      [this.#provisional, this.isOnline] = [{ text: "", reasoning: "" }, true];
      this.#emit("reply");
      void this.refresh();
    };
    socket.onmessage = ({ data }) => {
      const item = JSON.parse(data);
      if ("seq" in item) {
        this.#take(item);
        this.#emit("record", item);
        if (CHANGES_STATE.test(item.type)) void this.refresh();
      } else if (item.data.kind == "text") this.#provisional.text += item.data.text;
      else if (item.data.kind == "reasoning") this.#provisional.reasoning += item.data.text;
      this.#emit("reply");
    };
    socket.onclose = () => {
      this.isOnline = false;
      void this.refresh();
      setTimeout(() => this.#connect(), 1000);
    };
  }

  refresh = coalesced(async () => {
    if (this.#isClosed) return;
    try {
      [this.summary, this.asks] = await Promise.all([api(this.path), api(`${this.path}/asks`).catch(() => [])]);
    } catch (error) {
      this.isGone = error instanceof Refusal && error.status == 404;
    }
    this.#emit("change");
  });

  loadOlder = coalesced(async () => {
    const first = this.records[0]?.seq ?? 0;
    const from = Math.max(0, first - 5 * WINDOW);
    if (first > 0) this.records = [...(await api(`${this.path}/records?from=${from}&limit=${first - from}`)).records, ...this.records];
    this.#emit("reset");
  });

  close() {
    this.#isClosed = true;
    this.#listeners.clear();
    this.#socket?.close();
  }
}
