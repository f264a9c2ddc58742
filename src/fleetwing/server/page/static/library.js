// The chats, drafts and settings that the browser keeps, and that its tabs share. What the database refuses stays
// in memory, where it can still be read and exported.

import { Chat } from "./chat.js";
import { resultOf, transact } from "./database.js";

/** `change` has the id of a chat that changed, `remove` of one that went, and `problem` a text or none. */
export const libraryEvents = new EventTarget();

const channel = new BroadcastChannel("fleetwing-library");
const opened = new Map(); // chats, by id
const refused = new Set(); // the chats whose last save failed
const drafts = new Map(); // the parts that are not stored yet, by chat id

const tell = (type, detail) => libraryEvents.dispatchEvent(new CustomEvent(type, { detail }));
const keysOf = (chatId) => IDBKeyRange.bound([chatId], [chatId, []]);

/** Resolves to the result of the transaction, or to undefined if it failed. */
async function attempt(mode, work) {
  try {
    return await transact(mode, work);
  } catch (error) {
    tell("problem", `${error.message} What you write now lasts only while this tab is open, unless you export it.`);
  }
}

/** Resolves to the request that `work` returns, once done, or to undefined. */
const write = (work) =>
  attempt("readwrite", (stores) => {
    const request = work(stores);
    request.transaction.commit(); // at once, or a reload could abort it
    return request;
  });

export const hasUnsavedChats = () => refused.size > 0;

/** The header of each chat, newest first. */
export async function listChats() {
  const stored = (await attempt("readonly", ({ chats }) => resultOf(chats.getAll()))) ?? [];
  const headers = new Map([...stored, ...[...refused].map((chat) => chat.header)].map((each) => [each.id, each]));
  return [...headers.values()].sort((a, b) => b.updated - a.updated);
}

/** The chat with this id, if there is one. */
export async function openChat(id) {
  if (!opened.has(id)) {
    const read = ({ chats, messages }) => Promise.all([chats.get(id), messages.getAll(keysOf(id))].map(resultOf));
    const [header, messages] = (await attempt("readonly", read)) ?? [];
    if (header && !opened.has(id)) opened.set(id, new Chat(header, messages));
  }
  return opened.get(id);
}

export async function saveChat(chat) {
  const [changed, header, count] = [[...chat.unsaved], chat.header, chat.messages.size];
  chat.unsaved.clear();
  opened.set(chat.id, chat);
  const stored = await write(({ chats, messages }) => {
    chats.put(header);
    for (const message of changed) messages.put(message, [chat.id, message.id]);
    return messages.count(keysOf(chat.id));
  });
  if (stored?.result < count && opened.has(chat.id)) {
    for (const message of chat.messages.values()) chat.unsaved.add(message); // Another tab had deleted the chat.
    return saveChat(chat);
  }
  if (stored) {
    channel.postMessage({ header, changed });
    if (!chat.unsaved.size) refused.delete(chat);
    if (!refused.size) tell("problem", "");
  } else if (opened.has(chat.id)) {
    for (const message of changed) chat.unsaved.add(message);
    refused.add(chat);
  }
  tell("change", chat.id);
}

function forget(id) {
  refused.delete(opened.get(id));
  opened.delete(id);
  drafts.delete(id);
  tell("remove", id);
}

export async function deleteChat(id) {
  await write((stores) => {
    stores.chats.delete(id);
    stores.messages.delete(keysOf(id));
    return stores.drafts.delete(keysOf(id));
  });
  channel.postMessage({ removed: id });
  forget(id);
  await Promise.all([...refused].map(saveChat)); // There may be room for them now.
}

/** The `text` and `images` that wait in a chat's message box. */
export async function loadDraft(chatId) {
  const read = (stores) => Promise.all(["text", "images"].map((part) => resultOf(stores.drafts.get([chatId, part]))));
  const unsaved = { ...drafts.get(chatId) };
  const [text = "", images = []] = (await attempt("readonly", read)) ?? [];
  return { text, images, ...unsaved };
}

/** The parts are saved apart, so that a keystroke does not write the images again. */
export async function saveDraft(chatId, part, value) {
  drafts.set(chatId, { ...drafts.get(chatId), [part]: value });
  const key = [chatId, part];
  const isSaved = await write((stores) => (value.length ? stores.drafts.put(value, key) : stores.drafts.delete(key)));
  if (isSaved && drafts.get(chatId)?.[part] === value) delete drafts.get(chatId)[part];
}

export const loadSetting = (name) => attempt("readonly", ({ settings }) => resultOf(settings.get(name)));

export const saveSetting = (name, value) => write(({ settings }) => settings.put(value, name));

channel.addEventListener("message", ({ data: { header, changed, removed } }) => {
  const chat = opened.get(removed ?? header.id);
  if (removed) return chat?.writing || forget(removed);
  if (chat) {
    chat.merge(changed.filter(({ id }) => id !== chat.writing?.message.id));
    chat.updated = Math.max(chat.updated, header.updated);
  }
  tell("change", header.id);
});
