// Shows one turn: a question, its answer, and what can be done with them.

import { isBusy } from "./api.js";
import { copyButton, element, find, fromTemplate, painter, tokens } from "./dom.js";
import { markdownIn } from "./markdown.js";
import { offerReplays } from "./replay.js";
import { chosenSettings } from "./settings.js";

const ENDINGS = {
  length: "cut off at Max tokens",
  context: "cut off, as the conversation is full",
  stopped: "stopped",
  interrupted: "interrupted",
};

function figures({ settings, ids, waited, seconds }, ending) {
  const parts = [
    tokens(ids.length),
    seconds > 0 && `${((ids.length - 1) / seconds).toFixed(1)} tokens/s`,
    `first in ${waited.toFixed(2)} s`,
    `seed ${settings.seed}`,
  ];
  const unbroken = parts.filter(Boolean).map((part) => part.replaceAll(" ", "\u00a0"));
  return [...unbroken, ENDINGS[ending]].filter(Boolean).join("\u00a0· ");
}

// `request()` gives the turn's request, and `ask(question)` asks in its place.
export function turnView(turn, request, ask) {
  const view = fromTemplate("#turn");
  const { text, images } = turn.question;
  find(".question", view).append(...images.map((src) => element("img", { src, alt: "An attached image" })), text);
  find(".actions", view).prepend(copyButton(() => turn.content));
  find(".again", view).onclick = () => ask(turn.question);
  offerEditing(view, turn.question, ask);
  offerReplays(view, turn, request);
  const showAnswer = markdownIn(find(".answer", view));
  const paint = painter(() => {
    const ended = view.ariaBusy !== "true";
    const reasoning = find(".reasoning", view);
    reasoning.append(turn.reasoning.slice(reasoning.textContent.length)); // A selection survives.
    showAnswer(turn.content);
    find("details", view).hidden = !turn.reasoning;
    if (turn.ids.length) find(".figures", view).textContent = figures(turn, ended && turn.ending);
    find(".actions", view).hidden = !ended;
    find(".again", view).textContent = turn.ending === "interrupted" ? "Retry" : "Ask again";
  });
  return { view, paint };
}

export function showProgress(view, progress) {
  const bar = find("progress", view);
  bar.hidden = !progress;
  if (!progress) return;
  const { processed, total } = progress;
  Object.assign(bar, { max: total, value: processed });
  find(".figures", view).textContent = `Reading the prompt: ${processed.toLocaleString("en")} of ${tokens(total)}`;
}

function offerEditing(view, question, ask) {
  const editor = find(".editor", view);
  const field = find("textarea", editor);
  const show = (editing) => {
    editor.hidden = !editing;
    find(".question", view).hidden = editing;
    (editing ? field : find(".edit", view)).focus();
  };
  find(".edit", view).onclick = () => {
    field.value = question.text;
    show(true);
  };
  editor.onreset = () => show(false);
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (isBusy() || !(field.value.trim() || question.images.length) || !chosenSettings()) return;
    show(false);
    ask({ ...question, text: field.value });
  };
}
