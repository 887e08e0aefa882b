// Keeps the end of the conversation in view, until the reader scrolls away from it.

import { find } from "./dom.js";

const scroller = find("#scroller");
let following = true;
let top = 0;

export function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  top = scroller.scrollTop;
}

// Only moving up ends it. The end also moves away when the view shrinks or the text grows.
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= top);
  top = scroller.scrollTop;
};
// Finished reasoning is read from its start.
scroller.onclick = ({ target }) => {
  if (target.closest("summary") && !target.closest("[aria-busy=true]")) following = false;
};
const observer = new ResizeObserver(() => following && follow());
observer.observe(scroller);
observer.observe(find("#log"));
