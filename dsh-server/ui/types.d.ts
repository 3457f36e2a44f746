// What a module in the slots gets. Its default export is `(ui: Ui) => void`.

// oxlint-disable-next-line typescript/no-explicit-any -- the session format and the OpenAPI document have the shapes
type Json = any;
type Child = Node | string | number | false | null | undefined | Child[];

interface Ui {
  /** Adds a tab. `render` fills `root`, and may return what to do when the tab is left. */
  panel(panel: Panel): void;
  /** Shows the results of a tool, or with a function those that it picks. One for the tool goes before one that picks. */
  renderer(tool: string | ((call: ToolView) => boolean), render: (call: ToolView) => Child): void;
  /** What the renderers make of a result. */
  render(call: ToolView): Child;
  /** Makes an element. Text stays text, `onclick` and the like are listeners, and all else is an attribute. */
  h<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, attributes?: Record<string, unknown>, ...children: Child[]): HTMLElementTagNameMap[Tag];
  /** Replaces an element's children. */
  fill(parent: Element, ...children: Child[]): void;
  markdown(target: HTMLElement, text: string): HTMLElement;
  diff(text: string): HTMLElement;
  /** An image block, if the page has its bytes. */
  picture(block: Json): Child;
  /** A GET of the API or, with a body, a POST. It throws the server's error. */
  api(path: string, body?: object, headers?: Record<string, string>, method?: string): Promise<Json>;
  /** Shows a session, in the first panel. */
  open(id: string): void;
  /** Makes a listener that shows its error. */
  guard<Args extends unknown[]>(work: (...args: Args) => unknown): (...args: Args) => Promise<void>;
  /** The answer of `/api/info`. */
  readonly info: Json;
}

interface Panel {
  id: string;
  title: string;
  /** Lower ones come first. Ours are 0, 10 and 20, and the default is 50. */
  order?: number;
  /** Whether to offer it only when a session is shown. */
  needsSession?: boolean;
  render(root: HTMLElement, session: SessionView | undefined): void | (() => void);
}

interface SessionView {
  readonly path: string;
  readonly summary: Json;
  /** The latest events, with no gap. */
  readonly records: LogRecord[];
  readonly asks: Json[];
  /** The reply so far. */
  readonly reply: { text: string; reasoning: string };
  /** `change` is for the summary and the asks, and `reset` for older records. Returns how to stop listening. */
  on(event: "record" | "reply" | "change" | "reset", listener: (record: LogRecord) => void): () => void;
  loadOlder(): Promise<void>;
  refresh(): Promise<void>;
}

interface LogRecord {
  seq: number;
  time: number;
  type: string;
  data: Json;
}

interface ToolView {
  name: string;
  arguments: Json;
  text: string;
  meta: Json;
  failed: boolean;
  session: SessionView;
}
