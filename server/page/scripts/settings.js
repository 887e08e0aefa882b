// The model and the sampling settings. An empty field shows the server's value, which is in force.

import { call } from "./api.js";
import { element, find } from "./dom.js";
import { recall, remember } from "./store.js";

const form = find("#settings");
const picker = find("#model");

export const served = { context: 0, takesImages: false };

export function showPanel(shown) {
  for (const button of document.querySelectorAll("header [aria-controls]")) {
    const panel = find(`#${button.getAttribute("aria-controls")}`);
    panel.hidden = panel.id !== shown;
    button.ariaExpanded = !panel.hidden;
  }
}

export async function readServer() {
  const { data } = await (await call("v1/models")).json();
  const props = await (await call("props")).json(); // Not at once: a wrong key should get one 401.
  const [main] = data;
  const names = [main, ...data.filter((model) => model.parent)].map((model) => model.id);
  picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  picker.disabled = names.length === 1;
  if (names.includes(recall("model"))) picker.value = recall("model");
  const { temperature = 1, top_p = 1, top_k, max_tokens } = props.default_generation_settings.params;
  const inForce = { temperature, top_p, top_k: top_k || "Off", max_tokens: max_tokens || "No limit" };
  for (const [name, value] of Object.entries(inForce)) form.elements[name].placeholder = value;
  const thinks = main.capabilities.includes("thinking");
  form.elements.reasoning_effort.disabled = find("#thinking").hidden = !thinks;
  Object.assign(served, { context: main.max_model_len, takesImages: props.modalities.vision });
  find("#attach").hidden = !served.takesImages;
}

// Returns the fields of the next request, or null after pointing at one that is invalid.
export function chosenSettings() {
  if (!form.checkValidity()) {
    showPanel("settings");
    form.reportValidity();
    return null;
  }
  const { system, reasoning_effort, ...numbers } = Object.fromEntries(new FormData(form));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    model: picker.value,
    system,
    seed: Math.floor(Math.random() * 1e6), // The server's own may be too long for JavaScript.
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    reasoning_effort: reasoning_effort || null,
  };
}

for (const [name, value] of Object.entries(recall("settings") ?? {})) form.elements[name].value = value;
form.oninput = () => remember("settings", Object.fromEntries(new FormData(form)));
form.onsubmit = (event) => event.preventDefault();
picker.onchange = () => remember("model", picker.value);
