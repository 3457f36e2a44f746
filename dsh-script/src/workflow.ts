type Stage = (value: unknown, item: unknown, index: number) => unknown;

interface AgentOptions {
  schema?: object;
  label?: string;
  provider?: string;
}

async function orNull(index: number, work: () => unknown): Promise<unknown> {
  try {
    return await work();
  } catch (error) {
    console.log(`Item ${index} failed, and is null:`, error);
    return null;
  }
}

function needFunctions(given: unknown[], how: string): void {
  if (given.some((it) => typeof it != "function")) throw new TypeError(`this takes functions: ${how}`);
}

host.expose("main", ({ args }: { args: unknown }) => {
  let title: string | undefined;
  Object.assign(globalThis, {
    args,
    log: console.log,
    phase: (name: string): void => console.log(`Phase: ${(title = String(name))}`),
    agent(prompt: string, { schema, label, provider, ...rest }: AgentOptions = {}): Promise<unknown> {
      for (const name in rest) throw new TypeError(`\`agent\` has no option \`${name}\`, only schema, label and provider`);
      return host.call("subagent", { prompt, output_schema: schema, description: label ?? title, provider });
    },
    parallel(thunks: (() => unknown)[]): Promise<unknown[]> {
      needFunctions(thunks, "parallel([() => agent(…), …])");
      return Promise.all(thunks.map((thunk, index) => orNull(index, thunk)));
    },
    pipeline(items: unknown[], ...stages: Stage[]): Promise<unknown[]> {
      needFunctions(stages, "pipeline(items, (value) => agent(…), …)");
      const through = async (item: unknown, index: number): Promise<unknown> => {
        let value = item;
        for (const stage of stages) value = await stage(value, item, index);
        return value;
      };
      return Promise.all(items.map((item, index) => orNull(index, () => through(item, index))));
    },
  });
  return host.main();
});
