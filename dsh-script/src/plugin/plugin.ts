// Gives a plugin its `ctx`, and answers the host's calls of what it has registered.

type Handler = (input: unknown, invocation: number) => unknown;
type Callback = (...parameters: unknown[]) => unknown;
type Manifest = Record<"tools" | "sections" | "commands" | "timers" | "listeners", object[]> & { disposes: boolean };

let settings: { config: unknown; services: Record<string, string[]> };
let loading: Promise<[Manifest, Map<string, Handler>]> | undefined;

function grantedServices(route: string): object {
  const methodsOf = (service: string, methods: string[]): object =>
    Object.fromEntries(methods.map((method) => [method, (input?: unknown) => host.call(route, [service, method, input ?? {}])]));
  const granted = Object.fromEntries(Object.entries(settings.services).map(([name, methods]) => [name, methodsOf(name, methods)]));
  return new Proxy(granted, {
    get(all, name) {
      if (typeof name != "string" || name in all || name == "then" || name == "toJSON") return Reflect.get(all, name);
      throw new Error(`the service \`${name}\` is not granted to this plugin; its row must name it in \`inject\``);
    },
  });
}

async function load(): Promise<[Manifest, Map<string, Handler>]> {
  const manifest: Manifest = { tools: [], sections: [], commands: [], timers: [], listeners: [], disposes: false };
  const [handlers, disposers] = [new Map<string, Handler>(), [] as Callback[]];
  let isOpen = true;
  const add = (list: object[], entry: object, callback: unknown): void => {
    if (!isOpen) throw new Error("a plugin can register things only while its function runs");
    if (typeof callback != "function") throw new TypeError("this needs a function to run, as its last parameter");
    list.push(entry);
  };
  const timer = (repeats: boolean) => (milliseconds: number, run: Callback): void => {
    add(manifest.timers, { milliseconds: Math.round(milliseconds), repeats }, run);
    handlers.set(`timer ${manifest.timers.length}`, async () => void (await run()));
  };
  const ctx = {
    config: settings.config ?? {},
    services: grantedServices("service"),
    tool(tool: { name: string; uses?: string[] }, run: Callback): void {
      add(manifest.tools, tool, run);
      handlers.set(`tool ${tool.name}`, (given, invocation) => {
        const call = given as { arguments: unknown };
        const send = (name: string, input: unknown): Promise<unknown> => host.call(`tool ${invocation} ${name}`, input);
        return run(call.arguments, { ...call, tools: toolFunctions(tool.uses ?? [], send), services: grantedServices(`tool ${invocation} `) });
      });
    },
    section: (section: object): void => add(manifest.sections, section, add),
    command(command: { name: string }, run: Callback): void {
      add(manifest.commands, command, run);
      handlers.set(`command ${command.name}`, (input) => run(...(input as unknown[])));
    },
    on(event: string, run: Callback): void {
      add(manifest.listeners, { event }, run);
      handlers.set(`listener ${manifest.listeners.length} of ${event}`, (input) => run(input));
    },
    interval: timer(true),
    timeout: timer(false),
    defer(run: Callback): void {
      add(disposers, run, run);
      manifest.disposes = true;
    },
  };
  handlers.set("disposal", async () => {
    const errors: unknown[] = [];
    for (const run of disposers.toReversed()) await Promise.try(run).catch((error: unknown) => errors.push(error));
    if (errors.length) throw errors[0];
  });
  handlers.set("setup", () => manifest);
  await host.main(ctx).finally(() => (isOpen = false));
  return [manifest, handlers];
}

host.expose("configure", (given: typeof settings) => void (settings = given));

// A plugin that was stopped is set up again by its next call.
host.expose("invoke", async ([key, invocation, input]: [string, number, unknown]) => {
  loading ??= load();
  const [, handlers] = await loading.catch((error: unknown) => {
    loading = undefined;
    throw error;
  });
  const handler = handlers.get(key);
  if (!handler) throw new Error(`the plugin was restarted, and no longer registers its ${key}`);
  return handler(input, invocation);
});
