host.expose("main", ({ tools }: { tools: string[] }) => {
  Object.assign(globalThis, { tools: toolFunctions(tools, host.call) });
  return host.main();
});
