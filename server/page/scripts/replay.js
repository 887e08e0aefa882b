// Generates an answer again, to show that it is the same, and for its probabilities.

import { runIfIdle, chunks } from "./api.js";
import { element, find, painter, tokens } from "./dom.js";

// `request()` gives the request that the turn answers.
export function offerReplays(view, turn, request) {
  find(".replay", view).onclick = () => runIfIdle(() => replay(view, turn, request()));
  find(".inspect", view).onclick = async ({ target }) => {
    const inspector = find(".inspector", view);
    if (!find(".tokens span", view)) await runIfIdle(() => inspect(view, turn, request()));
    inspector.hidden = !(inspector.hidden && find(".tokens span", view));
    target.ariaExpanded = !inspector.hidden;
    inspector.scrollIntoView({ block: "nearest" });
  };
}

// Says whether the answer is the same again. If so, it gives the logprobs.
async function replay(view, turn, request) {
  const { ids, fingerprint, created } = turn;
  const verdict = find(".verdict", view);
  const [again, scores] = [[], []];
  let [ended, changed, said, same] = [false, false, null, ""];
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
    for await (const { choices: [choice], system_fingerprint } of chunks({ ...request, max_tokens: ids.length })) {
      again.push(...(choice?.token_ids ?? []));
      scores.push(...(choice?.logprobs?.content ?? []));
      ended ||= Boolean(choice?.finish_reason);
      changed = system_fingerprint !== fingerprint;
      paint.soon();
    }
  } finally {
    say("");
    verdict.ariaBusy = "false";
  }
  if (!ended) return null;
  const differs = ids.findIndex((id, place) => id !== again[place]);
  if (differs < 0) {
    say(`✓ Generated again with seed ${request.seed}: the same ${tokens(ids.length)}.`, true);
    return scores;
  }
  // Some templates print today's date. It is pinned only now, since the server may pin its own.
  if (!changed && !request.chat_template_kwargs) {
    const current_date = new Date(1000 * created).toISOString();
    return replay(view, turn, { ...request, chat_template_kwargs: { current_date } });
  }
  const cause = changed ? " The server's model or settings have changed." : "";
  say(`✗ The replay differs from token ${differs + 1} on.${cause}`, false);
  return null;
}

// Since a replay is exact, probabilities need not be fetched until they are wanted.
async function inspect(view, turn, request) {
  const scores = await replay(view, turn, { ...request, logprobs: true, top_logprobs: 5 });
  if (!scores) return;
  const list = find(".tokens", view);
  const decoder = new TextDecoder();
  let current = 0;
  const spans = scores.map(({ bytes, logprob }, place) => {
    const text = decoder.decode(Uint8Array.from(bytes), { stream: true });
    const span = element("span", { onclick: () => choose(place) }, text.replaceAll("\n", "↵\n") || "…");
    span.style.setProperty("--share", `${70 * (1 - Math.exp(logprob))}%`);
    return list.appendChild(span);
  });
  function choose(place) {
    spans[current].className = "";
    current = Math.min(Math.max(place, 0), spans.length - 1);
    spans[current].className = "current";
    find(".choices", view).replaceChildren(...alternatives(scores[current]));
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
    const row = element("p", {}, element("span", {}, JSON.stringify(each.token)), element("span", {}, share));
    row.style.setProperty("--share", `${percent}%`);
    row.classList.toggle("current", isChosen(each));
    return row;
  });
}
