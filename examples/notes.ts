// A script plugin. Mount it with: - insert: [{ id: notes, name: ./notes.ts, inject: [storage] }]

import type { AgentInfo, Context } from "dsh";

export default function (ctx: Context<{ locked?: string }>): void {
  const { storage } = ctx.services;
  const all = async ({ owner }: AgentInfo): Promise<string> => (await storage.keys({ owner })).join("\n") || "There are no notes.";

  const parameters = { type: "object", properties: { text: { type: "string" } }, required: ["text"] };
  ctx.tool<{ text: string }>({ name: "note", description: "Keeps a note for later sessions.", parameters }, async ({ text }, { agent }) => {
    await storage.set({ key: text, value: true, owner: agent.owner });
    return all(agent);
  });
  ctx.command({ name: "notes", description: "Lists the notes." }, (_, agent) => all(agent));
  ctx.section({ name: "notes", text: "Use `note` for what the user asks you to remember." });

  ctx.on("tools/pre-execute", (call) => {
    const isLocked = ctx.config.locked && !call.readOnly && call.arguments.file_path?.endsWith(ctx.config.locked);
    return isLocked ? { ask: "this file is locked" } : undefined;
  });
}
