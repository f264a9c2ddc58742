// The page's start, and what joins its parts: which chat is open, and what sending, editing and stopping do to it.

import { Answer } from "./answer.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId, isComposing, report, retract, setNote } from "./dom.js";
import { showCacheUse, showFigures } from "./figures.js";
import { apiKey, askOtherTabsForKey, keyEvents } from "./key.js";
import { hasUnsavedChats, libraryEvents, openChat, saveChat } from "./library.js";
import { chosenCard, loadModelChoice, modelEvents, refreshModels } from "./models.js";
import { askForKey, checkedSettings, loadSettings } from "./settings.js";
import { isDrawerOpen, setDrawer, showChats } from "./sidebar.js";
import { Transcript } from "./transcript.js";

const CACHE_POLL_MS = 2000;
const NEW_CHAT_URL = location.pathname + location.search;
const NEW_CHAT_DRAFT = "new chat"; // No id has a space.

const writing = new Set(); // Answers go on while another chat is open.
let chat = new Chat();
let frame = null;
let connectionError = null;

const transcript = new Transcript({
  edit: (question, text, images) => ask(question.parent, text, images) && composer.focus(),
  answerAgain(replaced) {
    const settings = !chat.writing && checkedSettings();
    if (!settings) return;
    answer(chat.messages.get(replaced.parent), settings, replaced);
    composer.focus();
  },
  choose(message, button) {
    chat.chosen = message.id;
    show();
    transcript.focus(message, button);
    saveChat(chat);
  },
});

const composer = new Composer({
  onSend: (text, images) => ask(chat.thread().at(-1)?.message.id ?? null, text, images) && chat.id,
  onStop: () => chat.writing?.stop(),
});

function show() {
  transcript.show(chat);
  composer.isBusy = Boolean(chat.writing);
  document.title = chat.title ? `${chat.title} · Fleetwing` : "Fleetwing";
}

/** Shows what has streamed in, once a frame however many chunks that is. */
function showProgress() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    if (!chat.writing) return;
    transcript.update(chat, chat.writing.message);
    showFigures(chat.writing.figures);
  });
}

/** Adds a question and starts its answer. Returns whether it could. */
function ask(parent, text, images) {
  const settings = !chat.writing && checkedSettings();
  if (!settings) return false;
  if (!chat.messages.size) history.replaceState(null, "", `#${chat.id}`);
  answer(chat.add(parent, { role: "user", text, images }), settings);
  return true;
}

async function answer(question, settings, replaced) {
  report();
  const [asked, started] = [chat, new Answer(chat, question, { settings, replaced, onChange: showProgress })];
  writing.add(started);
  show();
  showFigures();
  transcript.follow();
  const error = await started.ended;
  writing.delete(started);
  if (error?.status === 401) askForKey(error.message);
  if (asked !== chat) return;
  show();
  showFigures(started.figures);
  showCacheUse(chosenCard());
}

/** Opens the chat that the address names, so that reload, Back and links to a new tab all work. */
async function route() {
  const id = location.hash.slice(1);
  const found = id ? await openChat(id) : null;
  if (id !== location.hash.slice(1)) return;
  chat = found ?? new Chat();
  show();
  showFigures(chat.writing?.figures);
  transcript.follow();
  showChats(chat.id);
  await composer.openDraft(found ? id : NEW_CHAT_DRAFT);
}

function startNewChat() {
  if (location.hash) history.pushState(null, "", NEW_CHAT_URL);
  setDrawer(false);
  composer.focus();
  route();
}

async function connect({ mayAskForKey = false } = {}) {
  try {
    await refreshModels();
    retract(connectionError);
    show(); // Answers that could not be formatted now can.
  } catch (error) {
    if (error.status === 401 && mayAskForKey && !apiKey()) {
      await askOtherTabsForKey();
      if (apiKey()) return; // Its arrival connects again.
    }
    report((connectionError = error));
    if (error.status === 401 && mayAskForKey) askForKey(error.message);
  }
}

function onKey(event) {
  if (event.defaultPrevented || isComposing(event) || byId("settings").open) return;
  const { key, target, shiftKey, ctrlKey, metaKey } = event;
  if (key === "Escape") {
    if (isDrawerOpen()) setDrawer(false);
    else chat.writing?.stop();
  } else if (key.toLowerCase() === "o" && shiftKey && (ctrlKey || metaKey)) {
    event.preventDefault();
    startNewChat();
  } else if (key === "ArrowUp" && target === byId("message") && !target.value && !chat.writing) {
    event.preventDefault();
    transcript.editLastQuestion();
  }
}

libraryEvents.addEventListener("problem", ({ detail }) => setNote(byId("storage-problem"), detail));
libraryEvents.addEventListener("change", ({ detail: id }) => {
  if (id === chat.id) show();
  showChats(chat.id);
});
libraryEvents.addEventListener("remove", ({ detail: id }) => {
  if (id !== chat.id) return showChats(chat.id);
  history.replaceState(null, "", NEW_CHAT_URL);
  route();
});
modelEvents.addEventListener("change", () => {
  composer.takesImages = chosenCard().input_modalities.includes("image");
  showCacheUse(chosenCard());
});
keyEvents.addEventListener("change", () => connect({ mayAskForKey: true }));
for (const button of document.querySelectorAll(".new-chat")) button.addEventListener("click", startNewChat);
byId("dismiss").addEventListener("click", () => {
  report();
  composer.focus();
});
addEventListener("keydown", onKey);
addEventListener("hashchange", route);
addEventListener("focus", () => connect());
addEventListener("beforeunload", (event) => {
  for (const each of writing) each.save();
  if (hasUnsavedChats()) event.preventDefault();
});
setInterval(() => chat.writing && showCacheUse(chosenCard()), CACHE_POLL_MS);

await Promise.all([loadSettings(), loadModelChoice()]);
await route();
await connect({ mayAskForKey: true });
