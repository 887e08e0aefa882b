// The message that is being written: its text and its images.

import { element, find, showError } from "./dom.js";
import { inOrder } from "./order.js";
import { served } from "./settings.js";
import { loadImages, recall, remember, saveImages } from "./store.js";

const SENT_AS_IT_IS = /^image\/(png|jpeg|webp|gif)$/;
const LARGE_BYTES = 1e6; // Every later request repeats an image, so a large one is scaled down.
const LONGEST_SIDE = 2048;
const NOTHING = { text: "", images: [] };

export const box = find("#message");
let images = [];
let unanswered = NOTHING; // It has been sent, and comes back unless an answer begins.

const joined = (...texts) => texts.filter(Boolean).join("\n\n");
const saveText = () => remember("draft", joined(unanswered.text, box.value));

function changed() {
  const previews = images.map((src, place) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove image ${place + 1}` }, element("img", { src, alt: "" }));
    remove.onclick = () => {
      images.splice(place, 1);
      changed();
    };
    return remove;
  });
  find("#images").replaceChildren(...previews);
  saveText();
  saveImages([...unanswered.images, ...images]);
}

export const isEmpty = () => !box.value.trim() && !images.length;

export function take() {
  const question = { text: box.value, images };
  box.value = "";
  images = [];
  return question;
}

export function hold(question = NOTHING) {
  unanswered = question;
  changed();
}

// Puts the question that is held, if any, before what has been written since.
export function giveBack() {
  box.value = joined(unanswered.text, box.value);
  images.unshift(...unanswered.images);
  hold();
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (SENT_AS_IT_IS.test(file.type) && file.size < LARGE_BYTES) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
  }
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function addImages(files) {
  if (!served.takesImages) return showError(Error("This model takes no images."));
  showError(null);
  for (const file of files) {
    await dataUrl(file).then((url) => images.push(url), () => showError(Error(`${file.name} is not an image that this browser can read.`)));
  }
  changed();
}

const attach = (files) => inOrder(() => addImages(files));

function attachFrom(event, transfer) {
  // A spreadsheet's cells are pasted both as text and as a picture.
  if (!transfer.files.length || (event.type === "paste" && transfer.types.includes("text/plain"))) return;
  event.preventDefault();
  attach([...transfer.files]);
}

box.value = joined(recall("draft"), box.value); // Typing may begin before this has loaded.
images = await loadImages();
changed();
box.oninput = saveText;
document.onpaste = (event) => attachFrom(event, event.clipboardData);
document.ondrop = (event) => attachFrom(event, event.dataTransfer);
document.ondragover = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
find("#attach").onclick = () => find("#files").click();
find("#files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
