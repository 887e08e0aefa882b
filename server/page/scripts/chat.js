// The open conversation: its turns, and asking in it.

import { runIfIdle, chunks, stop } from "./api.js";
import { find, showError, tokens } from "./dom.js";
import * as draft from "./draft.js";
import { follow } from "./scroll.js";
import { chosenSettings, readServer, served } from "./settings.js";
import * as store from "./store.js";
import { showProgress, turnView } from "./turn.js";

const FULL = "Start a new chat, or edit an earlier message to go on from there.";
const SAVE_MS = 1000;
const log = find("#log");
const newId = () => `${Date.now()}-${Math.random()}`;

export let id;
let turns = [];

export async function open(chosen = newId()) {
  await stop();
  turns = await store.loadTurns(chosen);
  setId(chosen);
  log.replaceChildren(...turns.map((turn, place) => {
    const { view, paint } = viewOf(turn, place);
    paint.now();
    return view;
  }));
  showUse();
  follow();
}

function setId(chosen) {
  id = chosen;
  store.remember("chat", id, sessionStorage);
}

function viewOf(turn, place) {
  return turnView(turn, () => requestOf(turn, place), (question) => send(() => question, place));
}

function userMessage({ text, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function requestOf(turn, place) {
  const { system, ...settings } = turn.settings;
  const messages = [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...turns.slice(0, place).flatMap(({ question, content, reasoning }) => [userMessage(question), { role: "assistant", content, reasoning }]),
    userMessage(turn.question),
  ];
  return { ...settings, messages };
}

function showUse() {
  const used = turns.at(-1)?.used ?? 0;
  const nearlyFull = used > 0.9 * served.context;
  find("#use").hidden = !used;
  Object.assign(find("#use meter"), { max: served.context, high: 0.9 * served.context, value: used });
  const amount = `${used.toLocaleString("en")} of ${tokens(served.context)}`;
  const state = used < served.context ? "nearly full" : "full";
  find("#use span").textContent = nearlyFull ? `${amount}: this conversation is ${state}. ${FULL}` : amount;
}

// Asks `question()` after the first `place` turns.
export function send(question, place = turns.length) {
  const settings = chosenSettings();
  if (settings) runIfIdle(() => ask(question(), settings, place));
}

async function ask(question, settings, place) {
  // Until it ends, a turn is saved as interrupted, which it is if the page is closed.
  const turn = { question, settings, content: "", reasoning: "", ids: [], ending: "interrupted" };
  const { view, paint } = viewOf(turn, place);
  const replaced = [...log.children].slice(place);
  const sent = performance.now();
  let [first, savedAt] = [null, -Infinity];
  if (question !== turns[place]?.question) draft.hold(question);
  replaced.forEach((each) => (each.hidden = true));
  view.ariaBusy = "true";
  log.append(view);
  follow();
  try {
    for await (const chunk of chunks({ ...requestOf(turn, place), return_progress: true })) {
      showProgress(view, chunk.prompt_progress);
      if (!chunk.choices[0]?.token_ids.length) continue;
      const now = performance.now();
      if (first === null) {
        first = now;
        replaced.forEach((each) => each.remove());
        keep(turn, place);
      }
      Object.assign(turn, { waited: (first - sent) / 1000, seconds: (now - first) / 1000 });
      read(chunk, turn);
      if (now > savedAt + SAVE_MS) {
        savedAt = now;
        store.saveTurn(id, turn);
      }
      paint.soon();
    }
    if (turn.ending === "interrupted") turn.ending = "stopped";
  } catch (error) {
    const tooLong = error.message.includes("maximum context length");
    const shorten = question.images.length ? "Shorten the message, or remove an image." : "Shorten the message.";
    const advice = place ? `${shorten} If that is not enough: ${FULL}` : shorten;
    showError(tooLong ? Error(`This does not fit the model's context of ${tokens(served.context)}. ${advice}`) : error);
    // The server was started again with other models.
    if (error.message.includes("does not exist")) await readServer().catch(showError);
  }
  draft.giveBack();
  if (first === null) {
    view.remove();
    replaced.forEach((each) => (each.hidden = false));
    return;
  }
  await store.saveTurn(id, turn);
  view.ariaBusy = "false";
  paint.now();
  showUse();
}

function read({ choices: [{ delta, token_ids, finish_reason }], usage, system_fingerprint, created }, turn) {
  turn.created = created;
  turn.fingerprint = system_fingerprint;
  turn.used = usage.total_tokens;
  turn.ids.push(...token_ids);
  turn.reasoning += delta.reasoning ?? "";
  turn.content += delta.content ?? "";
  if (finish_reason) turn.ending = finish_reason === "length" && turn.used >= served.context ? "context" : finish_reason;
}

// Makes a turn the last one. If turns came after the one that it replaces, they stay in their chat.
function keep(turn, place) {
  const earlier = turns.slice(0, place);
  if (place < turns.length - 1) {
    setId(newId());
    earlier.forEach((each) => store.saveTurn(id, each));
  }
  turn.time = turns[place]?.time ?? Math.max(Date.now(), (earlier.at(-1)?.time ?? 0) + 1);
  turns = [...earlier, turn];
  store.saveChat({ id, title: turns[0].question.text.trim().slice(0, 100) || "An image", time: Date.now() });
  draft.hold();
}
