// Talking to the server.

export const base = new URL("..", import.meta.url);

export class Refusal extends Error {
  /** @param {string} message @param {number} status */
  constructor(message, status) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.status = status;
  }
}

/** @type {(path: string, body?: object, headers?: Record<string, string>, method?: string) => Promise<Json>} */
export async function api(path, body, headers = {}, method = body ? "POST" : "GET") {
  const options = { method, headers: { "content-type": "application/json", ...headers }, body: JSON.stringify(body) };
  const response = await fetch(new URL(`api${path}`, base), options).catch(() => Promise.reject(new Error("The server can't be reached.")));
  const json = await response.json().catch(() => ({}));
  if (!response.ok) throw new Refusal(json.error ?? `The server answered ${response.status}.`, response.status);
  return json;
}

/** Runs `work` once more after any call during which it was running. @type {(work: () => Promise<void>) => () => Promise<void>} */
export function coalesced(work) {
  let [isDue, running] = [false, /** @type {Promise<void> | undefined} */ (undefined)];
  const run = async () => {
    while (isDue) {
      isDue = false;
      await work();
    }
  };
  return () => {
    isDue = true;
    return (running ??= Promise.resolve().then(run).finally(() => (running = undefined)));
  };
}
