// Drives `dsh serve` in Chromium. With SCREENSHOTS set to a folder, it puts a picture of each page there.

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";
import { WIDER, dsh, home, modelOptions, project, release, requests, script } from "./support.mts";

const provider = { name: "mock", protocol: "chat-completions", base_url: modelOptions[1], models: { demo: { price: [0.3, 1.2] } } };
writeFileSync(`${project}/model.yml`, JSON.stringify([{ insert: [{ name: "provider", config: provider }] }]));

async function serve(port: string): Promise<[ReturnType<typeof dsh>, URL]> {
  const child = dsh("serve", "--port", port, "--model", "mock/demo", "--patch", "model.yml");
  for await (const line of createInterface(child.stdout)) return [child, new URL(line)];
  throw new Error("the server did not start");
}

let [server, url] = await serve("0");
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const page = await browser.newPage({ viewport: { width: 1280, height: 860 } });
const [errors, fetched]: string[][] = [[], []];
page.on("pageerror", (error) => errors.push(error.message));
page.on("console", (it) => /Content Security|Trusted/.test(it.text()) && errors.push(it.text()));
page.on("request", (it) => fetched.push(it.url()));
page.setDefaultTimeout(20_000);

async function shot(name: string): Promise<void> {
  if (!process.env.SCREENSHOTS) return;
  await page.waitForTimeout(400);
  await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
}
process.on("uncaughtException", (error) => shot("failure").finally(() => (console.error(error, errors), process.exit(1))));

const sees = (text: string | RegExp): Promise<void> => page.locator("main").getByText(text).last().waitFor();
const button = (name: string) => page.getByRole("button", { name, exact: true });
const tab = (name: string): Promise<void> => page.getByRole("link", { name, exact: true }).press("Enter");

async function send(text: string): Promise<void> {
  await page.getByRole("textbox", { name: "Prompt" }).fill(text);
  await page.keyboard.press("Enter");
}

// A prompt, tools, a subagent and an approval.
await page.goto(url.href);
assert.equal(page.url(), `${url.origin}/`);
await sees("What shall we work on?");
await shot("new");
writeFileSync(`${project}/price.py`, "def total(items, tax):\n    net = sum(item.price for item in items)\n    return net + tax\n");
const plan = (last: string): [string, object] => ["todo_write", { todos: [{ content: "Find the fault", status: "completed" }, { content: "Mend it, and check the result", status: last }] }];
script.push(
  { think: "The total is probably adding the rate itself.", calls: [["read", { file_path: "price.py" }], ["subagent", { description: "Find the callers", prompt: "Who calls total()?" }]] },
  { say: "Only the checkout does." },
  { say: "`total` adds the tax **rate** where it should add the tax.", calls: [plan("in_progress"), ["edit", { file_path: "price.py", old_string: "net + tax", new_string: "round(net * (1 + tax), 2)" }]] },
  { calls: [WIDER] },
  { calls: [plan("completed")] },
  { say: "It is mended. A basket of 100 at 25% now comes to 125:\n\n```python\nassert total([Item(100)], 0.25) == 125  # It was 100.25\n```" },
);
await send("Why are our invoice totals too low?");
await button("Approve").waitFor();
await sees("To do: 1 of 2 done");
await page.locator(".diff .added").getByText("round(net").waitFor();
await shot("approval");
assert(!existsSync("proof"));
await button("Approve").press("Enter");
await page.locator(".reply .code").waitFor();
await button("Send").waitFor();
assert.equal(readFileSync("proof", "utf8"), "ran\n");
await page.emulateMedia({ colorScheme: "dark" });
await page.locator(".card", { hasText: "echo ran" }).locator("summary").click();
await shot("chat-dark");
await page.emulateMedia({ colorScheme: "light" });
const first = page.url();
await page.locator(".card", { hasText: "Find the callers" }).locator("summary").click();
await button("Open agent-1").click();
await sees("Who calls total()?");
await page.getByRole("link", { name: "Back to its parent" }).click();
await sees("It is mended.");

// The recorder shows what the model got, and the runtime what runs.
await tab("Recorder");
await page.getByRole("button", { name: /^Step 3/ }).click();
await sees(/Since the step before: 3 new, 0 dropped/);
await sees(/round\(net/);
await sees(/^\$0\.00\d\d$/);
await shot("recorder");
await tab("Runtime");
await page.locator("summary", { hasText: /^server/ }).click();
await sees("from sessions");
await shot("runtime");
await tab("Chat");

// A reload in mid-stream, with steering.
script.push({ say: "One two § three four." }, { say: "Steered." });
await send("Count.");
await sees("One two");
await page.reload();
await sees("One two");
await button("Steer").waitFor();
await send("And then say so.");
await page.locator(".queue").getByText("And then say so.").waitFor();
release();
await sees("One two three four.");
await sees("Steered.");
assert.deepEqual((await page.locator(".reply").allTextContents()).slice(-2), ["One two three four.", "Steered."]);

// A restart in mid-stream: the page reconnects, and the turn goes on.
script.push({ say: "Before § lost" }, { say: "After the restart." });
await send("Again.");
await sees("Before");
server.kill("SIGKILL");
await page.getByText("Reconnecting").waitFor();
[server] = await serve(url.port);
await sees("After the restart.");
await button("Send").waitFor();
assert.deepEqual((await page.locator(".reply").allTextContents()).slice(-2), ["Steered.", "After the restart."]);

// A reader keeps their place when a long reply ends.
script.push({ say: `${Array.from({ length: 80 }, (_, at) => `Part${at}.\n\n`).join("")}Nearly § done.` });
await send("At length.");
await page.locator(".reply p", { hasText: "Nearly" }).waitFor();
await page.locator(".scroller").evaluate((it) => (it.scrollTop = -1200));
const place = (): Promise<number> => page.evaluate(() => [...document.querySelectorAll(".reply p")].find((it) => it.textContent == "Part40.")?.getBoundingClientRect().y ?? NaN);
const before = await place();
release();
await page.locator("[role=log] .reply p", { hasText: "Nearly done." }).waitFor();
await button("Send").waitFor();
const moved = Math.abs((await place()) - before);
assert(moved < 40, `the text moved by ${moved} px`);

// Stop, by keyboard. What was not sent stays on the page.
script.push({ say: "Slowly § never" });
await send("Go on for ever.");
await sees("Slowly");
await button("Stop").waitFor();
await send("Too late.");
await page.locator(".queue").getByText("Too late.").waitFor();
await page.keyboard.press("Escape");
await sees("Stopped.");
await sees("Too late.");
await sees("Not sent");

// A fork has the first turn, and none of the later ones.
await tab("Recorder");
await button("Fork from here").first().click();
await page.waitForURL((it) => !it.href.startsWith(first));
await sees("It is mended.");
script.push({ say: "In the fork." });
await send("Another way.");
await sees("In the fork.");
assert.match(JSON.stringify(requests.at(-1)), /invoice totals.*Another way/);
assert.doesNotMatch(JSON.stringify(requests.at(-1)), /Count\./);

// Markup in a title, a reply, a file's name, a tool's output and an approval stays text, and an image is uploaded.
const markup = `<img src=x onerror=document.title=1><script>document.title=1<\u002fscript>`;
await page.getByRole("link", { name: "New session" }).first().click();
await sees("What shall we work on?");
const pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";
await page.locator("input[type=file]").setInputFiles({ name: `${markup}.png`, mimeType: "image/png", buffer: Buffer.from(pixel, "base64") });
await button("Remove this image").waitFor();
const file = `${markup.replace("/", "")}.txt`;
script.push(
  { think: markup, calls: [["write", { file_path: file, content: markup }], ["bash", { ...WIDER[1], command: "ls; cat *.txt", justification: markup }]] },
  { say: `${markup}\n\nSee ![a chart](${url.origin}/fetched.png), [this](javascript:document.title=1) and <a href="/fetched">that</a>.` },
);
await send(markup);
await button("Approve").click();
await sees("Image: a chart");
assert(JSON.stringify(requests.at(-1)).includes(pixel));
for (const name of ["Chat", "Recorder"]) {
  await tab(name);
  if (name == "Recorder") await page.getByRole("button", { name: /^Step 2/ }).click();
  await sees(name == "Chat" ? "Image: a chart" : "Its reply");
  await page.evaluate(() => document.querySelectorAll("details").forEach((it) => (it.open = true)));
  await page.locator("main pre", { hasText: file }).first().waitFor();
  assert.equal(await page.locator("body :is(script, img:not([src^='data:image/png']), [href^=javascript], [href='/fetched'], [onerror])").count(), 0);
}
assert.match(await page.title(), /^<img src=x/);
await page.keyboard.press("Control+k");
await page.keyboard.type("another WAY");
await page.waitForFunction(() => document.querySelectorAll(".sessions a").length == 1);
await page.getByRole("searchbox").fill("");
page.once("dialog", (it) => it.accept());
await button("Delete").click();
await sees("What shall we work on?");

// A refused first send leaves no session, and the next has the new choices.
await page.getByRole("combobox", { name: "Model" }).fill("nope/x");
await send("Hello.");
await page.getByText("No model provider is named").waitFor();
await page.getByRole("combobox", { name: "Model" }).fill("");
await send("/tmp is full");
await page.getByText("put a space first").waitFor();
await page.getByRole("combobox", { name: "Preset" }).selectOption("ptc");
await send("/plan");
await sees("Plan mode is on.");
await page.locator(".heading").getByText("Plan mode · ptc").waitFor();
assert.equal((await page.evaluate(async () => (await fetch("api/sessions")).json())).sessions.length, 3);

// An image outlasts a change of panel, a command's turn outlasts a crash, and Enter in the reason rejects a plan.
await page.locator("input[type=file]").setInputFiles({ name: "a.png", mimeType: "image/png", buffer: Buffer.from(pixel, "base64") });
await button("Remove this image").waitFor();
await tab("Recorder");
await page.locator(".timeline").waitFor();
await tab("Chat");
await button("Remove this image").click();
await page.getByRole("link", { name: "New session" }).first().click();
await sees("What shall we work on?");
script.push({ say: "Looking § lost" }, { calls: [["exit_plan_mode", { plan: "# Boil water" }]] });
await send("/plan Make tea.");
await sees("Looking");
server.kill("SIGKILL");
await once(server, "exit");
[server] = await serve(url.port);
await page.locator(".ask").getByRole("heading", { name: "Boil water" }).waitFor();
await page.getByRole("textbox", { name: "Reason" }).fill("Coffee, please.");
await page.keyboard.press("Enter");
await sees(/Heard: .*Coffee, please/);
assert.equal(await page.evaluate(() => document.activeElement?.ariaLabel), "Prompt");

// After a failure, a fork goes on with another model.
await send("/plan off");
await sees("Plan mode is off.");
script.push({ refuse: "This model is retired." });
await send("Anything.");
await page.getByRole("combobox", { name: "Model" }).fill("mock/other");
await shot("failed");
const stranded = page.url();
await button("Fork with this model").click();
await page.waitForURL((it) => it.href != stranded);
await page.locator(".sessions a[aria-current]").and(page.locator(`[href='${new URL(page.url()).hash}']`)).waitFor();
script.push({ calls: [WIDER] });
await send("Go on.");
await button("Approve").waitFor();
assert.match(JSON.stringify(requests.at(-1)), /"model":"other"/);
await page.setViewportSize({ width: 375, height: 667 });
await shot("phone-approval");
assert(((await page.locator("header").boundingBox())?.height ?? NaN) < 100);
await page.setViewportSize({ width: 1280, height: 860 });
await page.getByRole("link", { name: "New session" }).first().click();

// While a first prompt is on its way, what is typed follows it, and a change of panel loses nothing.
const prompt = page.getByRole("textbox", { name: "Prompt" });
const held = Promise.withResolvers<void>();
await page.route("**/prompts", (it) => held.promise.then(() => it.continue()), { times: 1 });
await sees("What shall we work on?");
await page.getByRole("combobox", { name: "Preset" }).selectOption("ptc");
const program = `await tools.write({ file_path: "b.txt", content: "b" }); await tools.bash(${JSON.stringify({ ...WIDER[1], justification: "For `ticks`." })});`;
script.push({ calls: [["run_code", { code: program }]] });
await send("Run a program.");
await page.keyboard.type("Next");
await tab("Runtime");
await sees("workflow_tool");
await tab("Chat");
await button("Sending…").waitFor();
assert.equal(await page.getByRole("combobox", { name: "Preset" }).inputValue(), "ptc");
held.resolve();
await page.locator(".ask > p", { hasText: "For `ticks`." }).waitFor();
assert.equal(await prompt.inputValue(), "Next");
await page.getByRole("textbox", { name: "Reason" }).fill("Hm");
await tab("Recorder");
await page.locator(".timeline").waitFor();
await tab("Chat");
assert.equal(await page.getByRole("textbox", { name: "Reason" }).inputValue(), "Hm");

// A program that is stopped at an approval says what it had done.
await button("Stop").click();
await sees("Stopped.");
assert.equal(await page.locator(".card.running").count(), 0);
script.push({ say: "Word. ".repeat(60) });
await send("Long. ".repeat(500));
await page.locator("[role=log] .reply").waitFor();
await button("Send").waitFor();
assert.match(JSON.stringify(requests.at(-1)?.messages.find((it) => it.role == "tool")), /write succeeded.{1,5}bash did not run/);

// A command outlasts a reload, and a compaction has its own place in the timeline.
script.push({ say: "In § short." });
await send("/compact");
await sees("Compacting…");
await page.reload();
await sees("Compacting…");
release();
await sees("Earlier messages were compacted.");
await tab("Recorder");
await page.locator(".span.total", { hasText: "Compaction" }).waitFor();
await page.getByRole("link", { name: "New session" }).first().click();

// A program with many calls is shown after a reload.
await page.getByRole("combobox", { name: "Preset" }).selectOption("ptc");
script.push({ calls: [["run_code", { code: `for (let n = 0; n < 250; n++) await tools.read({ file_path: "b.txt" });` }]] }, { say: "All are read." });
await send("Read it often.");
await sees("All are read.");
await page.reload();
await sees("Read it often.");
await page.getByRole("link", { name: "New session" }).first().click();

// The panels go with their plugin, and come back.
writeFileSync(`${home}/patch.yml`, "- { id: web_ui, disabled: true }");
await page.getByRole("link", { name: "Chat" }).waitFor({ state: "detached" });
writeFileSync(`${home}/patch.yml`, "[]");
await sees("What shall we work on?");

// On a phone nothing overflows.
await page.setViewportSize({ width: 390, height: 800 });
await page.goto(first);
await sees("Stopped.");
for (const name of ["Chat", "Recorder", "Runtime"]) {
  await tab(name);
  await sees({ Chat: "Stopped.", Recorder: "Turn 1", Runtime: "workflow_tool" }[name] ?? "");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
  await shot(`phone-${name}`);
}
await page.setViewportSize({ width: 1280, height: 860 });

// A long session opens on its last events alone.
for (const events of [1000, 100_000]) {
  const lines = [JSON.stringify({ format: "dsh-session", version: 1, id: `long-${events}`, createdAt: 1, preset: "standard" })];
  const add = (type: string, data: object): number => lines.push(JSON.stringify({ seq: lines.length - 1, time: lines.length, type, data }));
  for (let turn = 1; turn <= events / 8; turn++) {
    const message = (role: string, source: object): object => ({ id: `${role}${turn}`, role, source, content: [{ type: "text", text: `**Turn ${turn}** of the ${role}. ${"Word. ".repeat(30)}` }] });
    add("turn/start", { turn, loop: "react", loopVersion: 1 });
    add("step/start", { turn, step: 1, inputs: 1 });
    add("user/message", message("user", { kind: "user" }));
    add("request/header", { header: { settings: { model: "custom/demo" } }, reason: "change" });
    add("assistant/message", { request: { step: lines.length - 1 }, message: message("assistant", { kind: "model", model: "custom/demo" }), finish: "stop", usage: {} });
    add("step/end", { turn, step: 1 });
    add("test/note", {});
    add("turn/end", { turn, reason: { kind: "completed" } });
  }
  writeFileSync(`${project}/long.jsonl`, `${lines.join("\n")}\n`);
  assert.deepEqual(await once(dsh("sessions", "import", "long.jsonl"), "exit"), [0, null]);
  const times = [];
  for (let run = 0; run < 7; run++) {
    await page.goto("about:blank");
    await page.goto(`${url.origin}/#/long-${events}`);
    times.push(await (await page.waitForFunction((last) => [...document.querySelectorAll(".reply strong")].at(-1)?.textContent == last && performance.now(), `Turn ${events / 8}`)).jsonValue());
  }
  assert.equal(await page.locator(".reply").count(), 50);
  console.log(JSON.stringify({ events, first_ms: Math.round(Number(times[0])), median_ms: Math.round(times.map(Number).sort((a, b) => a - b)[3]) }));
}
await button("Show earlier messages").click();
await page.waitForFunction(() => document.querySelectorAll(".reply").length == 300);

assert.deepEqual(errors, []);
assert.deepEqual(fetched.filter((it) => !/^(data|about):/.test(it) && (!it.startsWith(url.origin) || /fetched|\/x$/.test(it))), []);
server.kill("SIGTERM");
assert.deepEqual(await once(server, "exit"), [0, null]);
await browser.close();
process.exit(0);
