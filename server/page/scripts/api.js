// Calls the server that the page came from, one generation at a time.

import { find, showError } from "./dom.js";

export const root = new URL("..", import.meta.url).href; // A proxy may offer it under any path.
const KEY = `${root} key`;
let running = null; // The AbortController of the generation in flight.
let finished = Promise.resolve();

export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const isBusy = () => running !== null;

function unreachable(error) {
  throw error.name === "AbortError" ? error : Error("The server cannot be reached. Is it running?");
}

export async function call(path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const reply = await fetch(root + path, { headers, signal, ...sent }).catch(unreachable);
  if (reply.ok) return reply;
  if (reply.status === 401) {
    find("#unlock").hidden = false;
    find("#unlock input").focus();
    throw Error(key ? "That API key is wrong." : "");
  }
  const refusal = await reply.json().catch(() => null);
  throw Error(refusal?.error?.message ?? `The server answered with status ${reply.status}.`);
}

// Yields a chat's chunks. It ends without an error when the user stops it.
export async function* chunks(request) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  const body = { ...request, stream: true, stream_options: usage, return_token_ids: true };
  try {
    const reply = await call("v1/chat/completions", body, running.signal);
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read().catch(unreachable);
      if (done) throw Error("The connection closed before the answer ended.");
      const events = (rest + value).split("\n\n");
      rest = events.pop();
      for (const event of events) {
        if (event.startsWith(":")) continue; // A keep-alive.
        if (event === "data: [DONE]") return;
        const chunk = JSON.parse(event.slice("data: ".length));
        if (chunk.error) throw Error(chunk.error.message);
        yield chunk;
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") throw error;
  }
}

function setRunning(controller) {
  running = controller;
  document.body.classList.toggle("busy", isBusy());
  find("#send").hidden = isBusy();
  find("#stop").hidden = !isBusy();
}

// Runs work that generates, unless other such work is running.
export async function runIfIdle(work) {
  if (isBusy()) return;
  showError(null);
  setRunning(new AbortController());
  finished = work().catch(showError).finally(() => setRunning(null));
  await finished;
}

export function stop() {
  running?.abort();
  return finished;
}
