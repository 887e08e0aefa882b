// Whatever a user or the model wrote enters the document as a text node, never as markup.

const PAINT_MS = 125;

export const find = (selector, within = document) => within.querySelector(selector);
export const fromTemplate = (selector) => find(selector).content.firstElementChild.cloneNode(true);
export const tokens = (count) => `${count.toLocaleString("en")} token${count === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showError(error) {
  find("#error").textContent = error?.message ?? "";
}

export function copyButton(text) {
  const button = element("button", { className: "copy" }, "Copy");
  button.onclick = async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else {
      // A page that came over plain HTTP from another machine has only the older way.
      document.addEventListener("copy", (event) => {
        event.clipboardData.setData("text/plain", text());
        event.preventDefault();
      }, { once: true });
      document.execCommand("copy");
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

// Draws a few times a second at most: the browser often shares its cores with the model.
export function painter(draw) {
  let timer = 0;
  const now = () => {
    clearTimeout(timer);
    timer = 0;
    draw();
  };
  return { now, soon: () => (timer ||= setTimeout(now, PAINT_MS)) };
}
