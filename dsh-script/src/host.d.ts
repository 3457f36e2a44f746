// What the code runtime gives to a prelude, and what it adds to the language.

interface Host {
  call(name: string, argument?: unknown): Promise<unknown>;
  // oxlint-disable-next-line typescript/no-explicit-any -- the host's Rust decides the type
  expose(name: string, answer: (argument: any) => unknown): void;
  main(...parameters: unknown[]): Promise<unknown>;
}

declare const host: Host;
declare const console: { log(...values: unknown[]): void };
