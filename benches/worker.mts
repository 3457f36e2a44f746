// Prints the median microseconds from the start of a worker thread with a trivial program to its exit.

import { once } from "node:events";
import { Worker } from "node:worker_threads";

const times: number[] = [];
for (let run = 0; run < 51; run++) {
  const start = performance.now();
  await once(new Worker("require('node:worker_threads').parentPort.postMessage(1 + 1)", { eval: true, execArgv: [] }), "exit");
  times.push((performance.now() - start) * 1000);
}
console.log(String(times.toSorted((a, b) => a - b)[25]));
