// The picker of models and adapters.

import { listModels } from "./api.js";
import { byId, report } from "./dom.js";
import { loadSetting, saveSetting } from "./library.js";

const picker = byId("model");

let cards = [];
let wanted = null; // the user's last choice

/** `change` fires when the list or the choice may have changed. */
export const modelEvents = new EventTarget();

export const chosenCard = () => cards.find(({ id }) => id === picker.value);

/** A model's name without its owner, which is all that a phone would show, unless another has the same. */
export function shortName(id) {
  const lastPart = (name) => name.split("/").at(-1) || name;
  return cards.some((card) => card.id !== id && lastPart(card.id) === lastPart(id)) ? id : lastPart(id);
}

export async function loadModelChoice() {
  wanted = await loadSetting("model");
}

/** Asks the server what it offers now, and resolves to the card of the model to use. */
export async function refreshModels(signal) {
  const listed = await listModels(signal);
  const before = picker.value;
  cards = listed.filter(({ tasks }) => tasks.includes("generate"));
  const ids = cards.map(({ id }) => id);
  // Replacing the options would close a list that is open.
  if (ids.join("\n") !== Array.from(picker.options, ({ value }) => value).join("\n")) {
    const option = ({ id, parent }) => new Option(parent ? `${id} (adapter)` : shortName(id), id);
    picker.replaceChildren(...cards.map(option));
    picker.value = [before, wanted].find((id) => ids.includes(id)) ?? ids[0];
  }
  if (!cards.length) throw new Error("No model on this server generates text.");
  if (before && before !== picker.value) report(`The server no longer offers ${before}, so ${picker.value} answers.`);
  modelEvents.dispatchEvent(new Event("change"));
  return chosenCard();
}

picker.addEventListener("change", () => {
  saveSetting("model", (wanted = picker.value));
  modelEvents.dispatchEvent(new Event("change"));
});
