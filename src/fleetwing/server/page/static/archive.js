// Files of exported chats.

import { Chat } from "./chat.js";
import { FORMAT_VERSION } from "./database.js";
import { element } from "./dom.js";
import { openChat, saveChat } from "./library.js";

const FORMAT = "fleetwing-chats";
const DOWNLOAD_MS = 60_000; // how long the browser has to start reading the file

export async function exportChats(ids) {
  const found = (await Promise.all(ids.map(openChat))).filter(Boolean);
  const chats = found.map(({ header, messages }) => ({
    ...header,
    messages: [...messages.values()].sort((a, b) => a.created - b.created),
  }));
  const text = JSON.stringify({ format: FORMAT, version: FORMAT_VERSION, chats }, null, 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `${FORMAT}-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^[\w-]+$/.test(value);
const isListOf = (value, test) => Array.isArray(value) && value.every(test);
const isImage = (image) => isText(image?.name) && isText(image.url) && image.url.startsWith("data:");

const isMessage = (message) =>
  isId(message?.id) &&
  (message.parent === null || isId(message.parent)) &&
  Number.isFinite(message.created) &&
  ["user", "assistant"].includes(message.role) &&
  isText(message.text) &&
  ["reasoning", "model", "ending", "error"].every((name) => isText(message[name] ?? "")) &&
  Number.isInteger(message.omitted ?? 0) &&
  isListOf(message.images ?? [], isImage);

const isChat = (chat) =>
  isId(chat?.id) && isText(chat.title) && Number.isFinite(chat.updated) && isListOf(chat.messages, isMessage);

/** Adds the chats and messages that the browser lacks, and resolves to the number of chats in the file. */
export async function importChats(file) {
  const archive = await file.text().then(JSON.parse).catch(() => null);
  if (archive?.format !== FORMAT) throw new Error(`${file.name} is not a file of exported chats.`);
  if (archive.version > FORMAT_VERSION) throw new Error(`${file.name} is from a newer Fleetwing.`);
  if (archive.version !== FORMAT_VERSION || !isListOf(archive.chats, isChat)) {
    throw new Error(`${file.name} is damaged, so nothing was imported.`);
  }
  for (const { messages, ...header } of archive.chats) {
    const chat = (await openChat(header.id)) ?? new Chat(header);
    const missing = messages.filter(({ id }) => !chat.messages.has(id));
    chat.merge(missing);
    for (const { id } of missing) chat.unsaved.add(chat.messages.get(id));
    await saveChat(chat);
  }
  return archive.chats.length;
}
