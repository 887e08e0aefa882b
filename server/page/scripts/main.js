// Connects to the server, and wires the page's controls.

import { setKey, stop } from "./api.js";
import * as chat from "./chat.js";
import { element, find, showError } from "./dom.js";
import * as draft from "./draft.js";
import { inOrder } from "./order.js";
import { readServer, showPanel } from "./settings.js";
import * as store from "./store.js";

const isPhone = () => matchMedia("(pointer: coarse)").matches;

async function connect() {
  await readServer();
  find("#unlock").hidden = true;
  await openChat(store.recall("chat", sessionStorage) ?? undefined);
}

async function openChat(id) {
  await chat.open(id);
  if (!find("#chats").hidden) showPanel(null);
  showError(null);
  draft.box.focus();
}

async function listChats() {
  find("#chats ul").replaceChildren();
  const chats = (await store.loadChats()).sort((one, other) => other.time - one.time);
  find("#chats ul").replaceChildren(...chats.map(({ id, title, time }) => {
    const date = element("small", {}, new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
    const open = element("button", { ariaCurrent: id === chat.id, onclick: () => inOrder(() => openChat(id)) }, element("span", {}, title), date);
    const remove = element("button", { ariaLabel: `Delete ${title}` }, "Delete");
    remove.onclick = async () => {
      if (!confirm(`Delete “${title}” from this browser?`)) return;
      if (id === chat.id) await inOrder(() => chat.open());
      await store.deleteChat(id);
      listChats();
    };
    return element("li", {}, open, remove);
  }));
}

function sendDraft() {
  if (!draft.isEmpty()) chat.send(draft.take);
  if (find("#settings").checkValidity()) draft.box.focus();
}

find("#composer").onsubmit = (event) => {
  event.preventDefault();
  inOrder(sendDraft);
};
find("#unlock").onsubmit = (event) => {
  event.preventDefault();
  const field = find("#unlock input");
  setKey(field.value.trim());
  field.select(); // So that typing replaces it. Selecting on a 401 would erase what was typed since.
  inOrder(connect);
};
find("main").onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing && !isPhone();
  if (!sends || !event.target.matches("textarea")) return;
  event.preventDefault();
  event.target.form.requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
};
find("#stop").onclick = (event) => {
  if (event.detail < 2) stop(); // It takes the place of Send between the clicks of a double click.
  draft.box.focus();
};
find("#clear").onclick = () => inOrder(() => openChat());
for (const button of document.querySelectorAll("header [aria-controls]")) {
  button.onclick = () => showPanel(button.ariaExpanded === "true" ? null : button.getAttribute("aria-controls"));
}
find("[aria-controls=chats]").addEventListener("click", listChats);
await inOrder(connect);
find("#send").disabled = false;
find("nav").hidden = false;
