// Drives `dsh acp` with the protocol's own TypeScript client, which checks each message against the schema.

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { Readable, Writable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import * as acp from "@agentclientprotocol/sdk";
import { WIDER, dsh, modelOptions, project, requests, script } from "./support.mts";

const updates: acp.SessionUpdate[] = [];
const asked: acp.RequestPermissionRequest[] = [];
let choose = async (): Promise<acp.RequestPermissionOutcome> => ({ outcome: "selected", optionId: "0" });

const said = (kind: string): string => updates.map((it) => (it.sessionUpdate == kind && "content" in it ? (it.content as { text: string }).text : "")).join("");
const statuses = (): unknown[] => updates.flatMap((it) => (it.sessionUpdate.startsWith("tool_call") && "status" in it ? [it.status] : []));

async function until(holds: () => boolean): Promise<void> {
  while (!holds()) await sleep(10);
}

async function connected(work: (agent: acp.ClientContext) => Promise<void>): Promise<void> {
  const child = dsh("acp", ...modelOptions);
  const exited = once(child, "exit");
  await acp
    .client({ name: "test" })
    .onNotification(acp.methods.client.session.update, ({ params }) => void updates.push(params.update))
    .onRequest(acp.methods.client.session.requestPermission, async ({ params }) => (asked.push(params), { outcome: await choose() }))
    .connectWith(acp.ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout) as ReadableStream<Uint8Array>), async (agent) => {
      assert.equal((await agent.request(acp.methods.agent.initialize, { protocolVersion: acp.PROTOCOL_VERSION })).agentCapabilities?.loadSession, true);
      await work(agent);
    });
  child.stdin.end();
  assert.deepEqual(await exited, [0, null]);
}

const { session } = acp.methods.agent;
let sessionId = "";

async function prompt(agent: acp.ClientContext, text: string, ...more: acp.ContentBlock[]): Promise<string> {
  updates.length = 0;
  return (await agent.request(session.prompt, { sessionId, prompt: [{ type: "text", text }, ...more] })).stopReason;
}

await connected(async (agent) => {
  await assert.rejects(agent.request(session.new, { cwd: "/", mcpServers: [] }), /start it in \//);
  const everything = `${process.env.DSH_TEST_NODE_MODULES}/@modelcontextprotocol/server-everything/dist/index.js`;
  ({ sessionId } = await agent.request(session.new, { cwd: project, mcpServers: [{ name: "all", command: process.execPath, args: [everything, "stdio"], env: [] }] }));
  await until(() => updates.some((it) => it.sessionUpdate == "available_commands_update"));

  const todos = [{ content: "Write it", status: "in_progress" }];
  script.push({ think: "Hm.", calls: [["todo_write", { todos }], ["write", { file_path: `${project}/a.txt`, content: "```\n" }]] }, { say: "It is written." });
  assert.equal(await prompt(agent, "Write.", { type: "resource", resource: { uri: "file:///b.txt", text: "A note." } }), "end_turn");
  assert.deepEqual([said("agent_thought_chunk"), said("agent_message_chunk")], ["Hm.", "It is written."]);
  assert.equal(updates.filter((it) => it.sessionUpdate == "agent_message_chunk").length, 3);
  assert.deepEqual(statuses(), ["in_progress", "in_progress", "completed", "completed"]);
  assert.deepEqual(updates.find((it) => it.sessionUpdate == "plan")?.entries, [{ ...todos[0], priority: "medium" }]);
  assert.match(JSON.stringify(requests[0]), /A note\..*mcp__all__echo|mcp__all__echo.*A note\./);

  script.push({ calls: [WIDER] });
  assert.equal(await prompt(agent, "Go outside."), "end_turn");
  assert.deepEqual([asked[0].toolCall.rawInput, readFileSync("proof", "utf8")], [WIDER[1], "ran\n"]);

  script.push({ calls: [["ask_user_question", { questions: [{ id: "q", question: "Which?", options: [{ label: "Tea" }, { label: "Milk" }] }] }]] });
  choose = async () => ({ outcome: "selected", optionId: "1" });
  await prompt(agent, "Ask me.");
  assert.match(said("agent_message_chunk"), /selected.*Milk/);

  script.push({ calls: [WIDER] });
  choose = async () => ({ outcome: "selected", optionId: "reject" });
  await prompt(agent, "Again.");
  assert.deepEqual(statuses(), ["in_progress", "failed"]);

  script.push({ calls: [WIDER] });
  choose = async () => (await agent.notify(session.cancel, { sessionId }), { outcome: "cancelled" });
  assert.equal(await prompt(agent, "Once more."), "cancelled");

  script.push({ say: "So far § never" });
  const hanging = prompt(agent, "Hang.");
  await until(() => said("agent_message_chunk") == "So far ");
  await agent.notify(session.cancel, { sessionId });
  assert.equal(await hanging, "cancelled");

  script.push({ calls: [["exit_plan_mode", { plan: "# Boil water" }]] });
  choose = async () => ({ outcome: "selected", optionId: "0" });
  await prompt(agent, "/plan Make tea.");
  assert.match(JSON.stringify(asked.at(-1)?.toolCall.content), /# Boil water/);

  await prompt(agent, "/title Tea time");
  assert.equal(said("agent_message_chunk"), "Tea time");

  // The editor is closed while it asks.
  script.push({ calls: [["bash", { ...WIDER[1], command: "touch ../later" }]] });
  choose = () => new Promise(() => {});
  const before = asked.length;
  prompt(agent, "Later.").catch(() => {});
  await until(() => asked.length > before);
});

await connected(async (agent) => {
  await assert.rejects(agent.request(session.load, { sessionId: "none", cwd: project, mcpServers: [] }), /no such session/);
  [updates.length, choose] = [0, async () => ({ outcome: "selected", optionId: "0" })];
  await agent.request(session.load, { sessionId, cwd: project, mcpServers: [] });
  assert.match(said("user_message_chunk"), /^Write\..*Later\.$/s);
  assert.match(said("agent_message_chunk"), /^It is written\./);
  await until(() => existsSync("later"));
  assert.equal(await prompt(agent, "Hello again."), "end_turn");
  assert.match(said("agent_message_chunk"), /Hello again/);
});
assert.equal(readFileSync("proof", "utf8"), "ran\n");
process.exit(0);
