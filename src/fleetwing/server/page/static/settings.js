// The dialog of settings.

import { byId, setNote } from "./dom.js";
import { apiKey, isKeyRemembered, keyEvents, setApiKey } from "./key.js";
import { loadSetting, saveSetting } from "./library.js";

const dialog = byId("settings");
const [system, temperature, maxTokens] = ["system", "temperature", "max-tokens"].map(byId);

// These are text fields, since a number field drops the comma of 0,7 without a word.
const RULES = new Map([
  [temperature, [/^(\d+[.,]?\d*|[.,]\d+)?$/, "Temperature must be a number such as 0.7, or empty."]],
  [maxTokens, [/^(0*[1-9]\d*)?$/, "Max tokens must be a whole number above 0, in digits alone, or empty."]],
]);

let isAskingForKey = false;
let isKeyEdited = false;

const isWrong = (field) => !RULES.get(field)[0].test(field.value.trim());

function showMistake() {
  for (const field of RULES.keys()) field.ariaInvalid = isWrong(field);
  const field = [...RULES.keys()].find(isWrong);
  setNote(byId("settings-problem"), field ? RULES.get(field)[1] : "");
  return field;
}

function open() {
  if (dialog.open) return;
  isAskingForKey = isKeyEdited = false;
  byId("key").value = apiKey();
  byId("remember-key").checked = isKeyRemembered();
  showMistake();
  dialog.showModal();
}

export function askForKey(reason) {
  open();
  isAskingForKey = true;
  setNote(byId("settings-problem"), reason);
  byId("key").focus();
}

/** The settings for a request. If one is mistyped, it opens the dialog there and gives null. */
export function checkedSettings() {
  const mistake = showMistake();
  if (mistake) {
    open();
    mistake.focus();
    return null;
  }
  const numberIn = ({ value }) => (value.trim() ? Number(value.replace(",", ".")) : null);
  return { system: system.value.trim(), temperature: numberIn(temperature), max_tokens: numberIn(maxTokens) };
}

export async function loadSettings() {
  for (const field of [system, temperature, maxTokens]) {
    const stored = await loadSetting(field.id);
    field.value ||= stored ?? "";
  }
}

byId("show-settings").addEventListener("click", open);
dialog.addEventListener("change", showMistake);
dialog.addEventListener("input", ({ target }) => {
  if ([system, temperature, maxTokens].includes(target)) saveSetting(target.id, target.value);
  else isKeyEdited = true;
});
dialog.addEventListener("close", () => isKeyEdited && setApiKey(byId("key").value, byId("remember-key").checked));
keyEvents.addEventListener("change", () => isAskingForKey && !isKeyEdited && dialog.close()); // Another tab had it.
dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const mistake = showMistake();
  if (mistake) mistake.focus();
  else dialog.close();
});
