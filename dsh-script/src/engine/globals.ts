// What every script has besides the language. It is the body of a function whose parameter is `native`.

declare const native: {
  call(id: number, name: string, json: string): void;
  timer(id: number, milliseconds: number): void;
  cleared(id: number): void;
  reply(id: number, json: string): void;
  fail(id: number, error: unknown): void;
  print(text: string): void;
  now(): number;
  random(): number;
  host: Host;
  receive: (kind: "call" | "value" | "error", id: number, first: string, second: string) => void;
};

const { parse, stringify } = JSON;
// What each call passes through has no array patterns, which the engine reads with iterators.
const awaited = new Map<number, { resolve(value: unknown): void; reject(error: Error): void; site?: Error }>();
const exposed = new Map<string, (argument: unknown) => unknown>();
let lastId = 0;

// JSON would turn each of these into `{}` or `null`, or refuse it.
function plain(_: string, value: unknown): unknown {
  if (typeof value == "bigint" || (typeof value == "number" && !isFinite(value))) return String(value);
  if (typeof value != "object") return value;
  if (value instanceof Error || value instanceof RegExp) return String(value);
  if (value instanceof Promise) return "[a promise, which was not awaited]";
  if (value instanceof Set) return [...value];
  if (!(value instanceof Map)) return value;
  return [...value.keys()].every((key) => typeof key == "string") ? Object.fromEntries(value) : [...value];
}

function show(value: unknown): string {
  const simple = plain("", value);
  try {
    return (typeof simple == "string" ? simple : (stringify(simple, plain) ?? String(simple))).toWellFormed();
  } catch {
    return "[an object that contains itself]";
  }
}

const printAll = (...values: unknown[]): void => native.print(values.map(show).join(" "));

// The only clock is the host's.
const HostDate = new Proxy(Date, {
  construct: (real, given, target) => Reflect.construct(real, given.length ? given : [native.now()], target),
  apply: (real) => new real(native.now()).toString(),
});
Date.now = native.now;
Date.prototype.constructor = HostDate;
Math.random = native.random;
for (const name of ["performance", "WeakRef", "FinalizationRegistry"]) Reflect.deleteProperty(globalThis, name);

Object.assign(globalThis, {
  Date: HostDate,
  performance: { now: native.now },
  console: Object.fromEntries(["log", "info", "warn", "error", "debug", "table", "dir", "trace"].map((name) => [name, printAll])),
  setTimeout(callback: (...values: unknown[]) => void, milliseconds = 0, ...values: unknown[]): number {
    const id = ++lastId;
    void new Promise((resolve, reject) => awaited.set(id, { resolve, reject })).then(() => callback(...values));
    native.timer(id, Number(milliseconds));
    return id;
  },
  clearTimeout(id: number): void {
    if (!awaited.get(id)?.site && awaited.delete(id)) native.cleared(id);
  },
});

native.host = {
  call(name, argument) {
    const id = ++lastId;
    // Made here, so that it has the caller's line.
    const site = new Error();
    native.call(id, name, stringify(argument) ?? "null");
    return new Promise((resolve, reject) => awaited.set(id, { resolve, reject, site }));
  },
  expose: (name, answer) => void exposed.set(name, answer),
  async main(...parameters) {
    const script: { default?: unknown } = await import("script" as string);
    if (typeof script.default != "function") throw new TypeError("the script must `export default` a function");
    return script.default(...parameters);
  },
};
exposed.set("main", native.host.main);

async function answerCall(id: number, name: string, json: string): Promise<void> {
  try {
    const value = await exposed.get(name)!(parse(json));
    native.reply(id, stringify(typeof value == "string" ? value.toWellFormed() : value, plain) ?? "");
  } catch (error) {
    native.fail(id, error === null || error instanceof Error ? error : show(error));
  }
}

native.receive = (kind, id, first, second) => {
  if (kind == "call") return void answerCall(id, first, second);
  const waiting = awaited.get(id);
  awaited.delete(id);
  if (kind == "value") waiting?.resolve(first ? parse(first) : undefined);
  else waiting?.reject(Object.assign(waiting.site ?? new Error(), { code: parse(first), message: second }));
};
