// Keeps the user's actions in order, though some wait for storage, the server or a decoder.
// So a message goes to the chat that was just opened, with the image that was just pasted.

import { showError } from "./dom.js";

let last = Promise.resolve();

export function inOrder(action) {
  last = last.then(action).catch(showError);
  return last;
}
