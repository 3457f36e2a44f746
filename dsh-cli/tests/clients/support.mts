// A user with a home and a project, and a model on loopback that does what it is told.

import { type ChildProcessByStdio, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, realpathSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import type { Readable, Writable } from "node:stream";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

export interface Reply {
  refuse?: string;
  think?: string;
  say?: string;
  calls?: [name: string, input: object][];
}

/** The model's next replies. With none, it echoes the last message. At `§` it waits for `release`. */
export const script: Reply[] = [];
export const requests: { messages: { role: string; content: unknown }[] }[] = [];
let gate = Promise.withResolvers<void>();

export function release(): void {
  gate.resolve();
  gate = Promise.withResolvers();
}

const model = createServer(async (request, response) => {
  const body = (await json(request)) as (typeof requests)[number];
  const [size, cached] = [body, requests.at(-1) ?? ""].map((it) => Math.round(JSON.stringify(it).length / 4));
  requests.push(body);
  const { refuse, think, say, calls = [] } = script.shift() ?? { say: `Heard: ${JSON.stringify(body.messages.at(-1)?.content)}` };
  if (refuse) return void response.writeHead(400).end(JSON.stringify({ error: { message: refuse } }));
  const send = (delta: object, more = {}, finish_reason?: string): boolean => response.write(`data: ${JSON.stringify({ choices: [{ index: 0, delta, finish_reason }], ...more })}\n\n`);
  response.writeHead(200, { "content-type": "text/event-stream" });
  if (think) send({ reasoning_content: think });
  for (const word of say?.split(/(?<= )/) ?? []) {
    if (word.startsWith("§")) await gate.promise;
    else await sleep(5, send({ content: word }));
  }
  calls.forEach(([name, input], index) => send({ tool_calls: [{ index, id: `c${requests.length}-${index}`, function: { name, arguments: JSON.stringify(input) } }] }));
  const usage = { prompt_tokens: size, completion_tokens: 20 + Math.round((say?.length ?? 0) / 4), prompt_tokens_details: { cached_tokens: Math.min(size, cached) } };
  send({}, { usage }, calls.length ? "tool_calls" : "stop");
  response.end("data: [DONE]\n\n");
}).listen(0, "127.0.0.1");
await once(model, "listening");
export const modelOptions = ["--base-url", `http://127.0.0.1:${(model.address() as AddressInfo).port}/v1`];

for (const folder of ["home", "user", "project"]) mkdirSync(folder);
export const [home, project] = [realpathSync("home"), realpathSync("project")];
export const WIDER: [string, object] = ["bash", { command: "echo ran >> ../proof", sandbox_permissions: "danger-full-access", justification: "It lies outside." }];

export function dsh(...options: string[]): ChildProcessByStdio<Writable, Readable, null> {
  const env = { PATH: process.env.PATH, HOME: realpathSync("user"), DSH_HOME: home };
  const child = spawn(process.env.DSH ?? "dsh", options, { cwd: project, env, stdio: ["pipe", "pipe", "inherit"] });
  process.on("exit", () => child.kill("SIGKILL"));
  return child;
}
