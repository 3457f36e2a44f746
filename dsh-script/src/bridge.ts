type ToolFunctions = Record<string, (input?: unknown) => Promise<unknown>>;

// A name that is not listed is sent all the same, so that the host can say which there are.
// oxlint-disable-next-line no-unused-vars -- the preludes that follow it use it
function toolFunctions(names: string[], send: (name: string, input: unknown) => Promise<unknown>): ToolFunctions {
  const functionOf = (name: string) => (input?: unknown) => send(name, input ?? {});
  const others = new Proxy({}, {
    get: (base, name) => typeof name != "string" || name in base || name == "then" || name == "toJSON" ? Reflect.get(base, name) : functionOf(name),
  });
  return Object.setPrototypeOf(Object.fromEntries(names.map((name) => [name, functionOf(name)])), others);
}
