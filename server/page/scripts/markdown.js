// Shows a growing text as Markdown. The server parses it; only the last block is ever sent again.

import { call } from "./api.js";
import { copyButton, element } from "./dom.js";

function build(node) {
  if (typeof node === "string") return node;
  const made = element(node.tag, {}, ...node.children.map(build));
  if (node.href) Object.assign(made, { href: node.href, target: "_blank", rel: "noopener noreferrer" });
  if (node.start !== undefined) made.start = node.start;
  if (node.align) made.style.textAlign = node.align;
  if (node.tag === "table") return element("div", { className: "table" }, made);
  if (node.tag !== "pre") return made;
  const bar = element("div", {}, element("span", {}, node.language), copyButton(() => made.textContent));
  return element("div", { className: "code" }, bar, made);
}

// Returns a function that takes the whole text so far.
export function markdownIn(container) {
  let [wanted, shown, working] = ["", "", false];
  let settled = 0; // The text before this is in blocks that cannot change any more.
  let open = []; // The elements of the rest.

  async function showRest(text) {
    const rest = text.slice(settled);
    let blocks;
    try {
      ({ blocks } = await (await call("page/markdown", { text: rest })).json());
    } catch {
      blocks = [{ line: 0, tag: "p", children: [rest] }];
    }
    const made = blocks.map(build);
    open.forEach((each) => each.remove());
    container.append(...made);
    // The last line may yet turn out to go on with the block before, as "2" does with a list.
    const lines = rest.split("\n");
    const first = Math.max(blocks.findLastIndex(({ line }) => line < lines.length - 1), 0);
    settled += lines.slice(0, blocks[first]?.line ?? 0).reduce((sum, line) => sum + line.length + 1, 0);
    open = made.slice(first);
  }

  return async (text) => {
    wanted = text.replace(/\r\n?/g, "\n");
    if (working) return;
    working = true;
    while (shown !== wanted) {
      shown = wanted;
      await showRest(shown);
    }
    working = false;
  };
}
