// Whatever a user or the model wrote enters the document as a text node, never as markup.

const find = (selector, within = document) => within.querySelector(selector);
const composer = find("#composer");
const unlock = find("#unlock");
const draft = composer.elements.message;
const scroller = find("#scroller");
const root = location.pathname.replace(/\/*$/, "/"); // A proxy may offer the page under any path.

let key = "";
let history = [];
let running = null; // The AbortController of the one request in flight.

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Only the new end is added, so that a selection in the text survives.
function extend(node, text) {
  const more = text.slice(node.textContent.length);
  if (more) node.append(more);
}

function tell(error) {
  find("#error").textContent = error?.message ?? "";
}

// The server

function unreachable(error) {
  throw error.name === "AbortError" ? error : Error("The server cannot be reached. Is it running?");
}

async function call(path, options = {}) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const reply = await fetch(location.origin + root + path, { headers, ...options }).catch(unreachable);
  if (reply.ok) return reply;
  if (reply.status === 401) {
    unlock.hidden = false;
    unlock.elements.key.select();
    throw Error(key ? "That API key is wrong." : "");
  }
  const body = await reply.json().catch(() => null);
  throw Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
}

async function connect() {
  try {
    const { data } = await (await call("v1/models")).json();
    find("#model").textContent = data[0].id;
    unlock.hidden = true;
    tell(null);
    draft.focus();
  } catch (error) {
    tell(error);
  }
}

// Each chunk's choice, with the fingerprint. It ends without an error when the user stops it.
async function* choices(request) {
  const body = JSON.stringify({ ...request, stream: true, return_token_ids: true });
  try {
    const reply = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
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
        yield { ...chunk.choices[0], fingerprint: chunk.system_fingerprint };
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") throw error;
  }
}

async function alone(work) {
  if (running) return;
  const show = (controller) => {
    running = controller;
    document.body.classList.toggle("busy", !!running);
    find("#send").hidden = !!running;
    find("#stop").hidden = !running;
  };
  tell(null);
  show(new AbortController());
  await work().catch(tell);
  show(null);
}

// The conversation

function nextRequest() {
  const { message, system, reasoning_effort, ...numbers } = Object.fromEntries(new FormData(composer));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    seed: Math.floor(Math.random() * 1e6), // The server's own may be too long for JavaScript.
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    reasoning_effort: reasoning_effort || null,
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...history,
      { role: "user", content: message },
    ],
  };
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

// Draws once a frame at most, since tokens may come faster than a long text is laid out.
function painter(draw) {
  let frame = 0;
  const now = () => {
    cancelAnimationFrame(frame);
    frame = 0;
    following(draw);
  };
  return { now, soon: () => (frame ||= requestAnimationFrame(now)) };
}

const tokens = (count) => `${count} token${count === 1 ? "" : "s"}`;

function figures({ request, ids, sent, first, last }, ending) {
  const parts = [
    tokens(ids.length),
    ids.length > 1 && last > first && `${((ids.length - 1) * 1000 / (last - first)).toFixed(1)} tokens/s`,
    `first in ${((first - sent) / 1000).toFixed(2)} s`,
    `seed ${request.seed}`,
    ending,
  ];
  return parts.filter(Boolean).map((part) => part.replaceAll(" ", "\u00a0")).join("\u00a0· ");
}

async function ask() {
  const view = find("#turn").content.firstElementChild.cloneNode(true);
  const turn = { view, request: nextRequest(), ids: [], sent: performance.now() };
  const answer = { role: "assistant", content: "", reasoning: "" };
  const question = turn.request.messages.at(-1);
  const earlier = history; // A new chat may begin before this answer ends.
  find(".question", view).textContent = question.content;
  view.ariaBusy = "true";
  find("#log").append(view);
  scroller.scrollTop = scroller.scrollHeight;
  draft.value = "";
  let ending = null; // Why it has ended, if that needs saying.
  const paint = painter(() => {
    extend(find(".thought", view), answer.reasoning);
    extend(find(".answer", view), answer.content);
    find("details", view).hidden = !answer.reasoning;
    find(".figures", view).textContent = figures(turn, ending);
    find(".actions", view).hidden = ending === null;
  });
  try {
    for await (const { delta, token_ids, finish_reason, fingerprint } of choices(turn.request)) {
      turn.last = performance.now();
      turn.first ??= turn.last;
      turn.fingerprint = fingerprint;
      turn.ids.push(...token_ids);
      if (finish_reason) ending = finish_reason === "length" ? "cut off at the token limit" : "";
      answer.reasoning += delta.reasoning ?? "";
      answer.content += delta.content ?? "";
      paint.soon();
    }
  } finally {
    view.ariaBusy = "false";
    ending ??= "stopped";
    if (turn.ids.length) {
      earlier.push(question, answer);
      offerReplays(turn);
      paint.now();
    } else {
      view.remove();
      draft.value ||= question.content;
    }
  }
}

// Replays

function offerReplays(turn) {
  const { view } = turn;
  find(".replay", view).onclick = () => alone(() => replay(turn));
  find(".inspect", view).onclick = async ({ target }) => {
    const inspector = find(".inspector", view);
    if (!find(".tokens span", view)) await alone(() => inspect(turn));
    inspector.hidden = !(inspector.hidden && find(".tokens span", view));
    target.ariaExpanded = !inspector.hidden;
    inspector.scrollIntoView({ block: "nearest" });
  };
}

// Generates the answer anew, and says whether it is the same. If so, it gives the logprobs.
async function replay({ view, request, ids, fingerprint }, more = {}) {
  const verdict = find(".verdict", view);
  const [again, scores] = [[], []];
  let [last, said, same] = [null, null, ""];
  const paint = painter(() => {
    verdict.textContent = said ?? `Replaying… ${again.length} of ${tokens(ids.length)}`;
    verdict.dataset.same = same;
  });
  const say = (...result) => {
    [said, same] = result;
    paint.now();
  };
  paint.now();
  verdict.ariaBusy = "true";
  try {
    for await (last of choices({ ...request, max_tokens: ids.length, ...more })) {
      again.push(...last.token_ids);
      scores.push(...(last.logprobs?.content ?? []));
      paint.soon();
    }
  } finally {
    say("");
    verdict.ariaBusy = "false";
  }
  if (!last?.finish_reason) return null;
  const differs = ids.findIndex((id, place) => id !== again[place]);
  if (differs < 0) {
    say(`✓ Generated again with seed ${request.seed}: the same ${tokens(ids.length)}.`, true);
    return scores;
  }
  const changed = last.fingerprint !== fingerprint ? " The server's model or settings have changed." : "";
  say(`✗ The replay differs from token ${differs + 1} on.${changed}`, false);
  return null;
}

// Since a replay is exact, probabilities need not be fetched until they are wanted.
async function inspect(turn) {
  const scores = await replay(turn, { logprobs: true, top_logprobs: 5 });
  if (!scores) return;
  const list = find(".tokens", turn.view);
  const decoder = new TextDecoder();
  let current = 0;
  const spans = scores.map(({ bytes, logprob }, place) => {
    const text = decoder.decode(Uint8Array.from(bytes), { stream: true });
    const span = element("span", text.replaceAll("\n", "↵\n") || "…");
    span.style.setProperty("--share", `${70 * (1 - Math.exp(logprob))}%`);
    span.onclick = () => choose(place);
    return list.appendChild(span);
  });
  function choose(place) {
    spans[current].className = "";
    current = Math.min(Math.max(place, 0), spans.length - 1);
    spans[current].className = "current";
    find(".choices", turn.view).replaceChildren(...alternatives(scores[current]));
  }
  list.onkeydown = (event) => {
    const place = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[event.key];
    if (place === undefined) return;
    event.preventDefault();
    choose(place);
    spans[current].scrollIntoView({ block: "nearest" });
  };
  choose(0);
}

function alternatives(chosen) {
  const isChosen = ({ bytes }) => `${bytes}` === `${chosen.bytes}`;
  const listed = chosen.top_logprobs.some(isChosen) ? chosen.top_logprobs : [...chosen.top_logprobs, chosen];
  return listed.map((each) => {
    const percent = 100 * Math.exp(each.logprob);
    const share = percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
    const row = element("p", element("span", JSON.stringify(each.token)), element("span", share));
    row.style.setProperty("--share", `${percent}%`);
    row.classList.toggle("current", isChosen(each));
    return row;
  });
}

// The controls

function showSettings(shown) {
  find("#settings").hidden = !shown;
  find("#toggle").ariaExpanded = shown;
}

composer.onsubmit = (event) => {
  event.preventDefault();
  if (draft.value.trim()) alone(ask);
  draft.focus();
};
unlock.onsubmit = (event) => {
  event.preventDefault();
  key = unlock.elements.key.value.trim();
  connect();
};
draft.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
  const sends = !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || !sends) return;
  event.preventDefault();
  composer.requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
find("#stop").onclick = () => {
  running.abort();
  draft.focus();
};
find("#clear").onclick = () => {
  running?.abort();
  history = [];
  find("#log").replaceChildren();
  tell(null);
  draft.focus();
};
find("#toggle").onclick = () => showSettings(find("#settings").hidden);
find("#settings").addEventListener("invalid", () => showSettings(true), true);
connect();
