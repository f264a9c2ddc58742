// The list of chats, with delete, export and import. On a narrow screen it is a drawer.

import { exportChats, importChats } from "./archive.js";
import { byId, fromTemplate, report } from "./dom.js";
import { deleteChat, listChats, openChat } from "./library.js";

const [list, toggle] = ["chats", "show-chats"].map(byId);

let listed = ""; // what the rows were made from

export const isDrawerOpen = () => toggle.ariaExpanded === "true";

export function setDrawer(isOpen) {
  if (isOpen === isDrawerOpen()) return;
  toggle.ariaExpanded = isOpen;
  document.body.classList.toggle("drawer-open", isOpen);
  byId("chat").inert = isOpen;
  (isOpen ? byId("new-chat") : toggle).focus();
}

async function remove({ id, title }) {
  if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
  const writing = (await openChat(id))?.writing;
  writing?.stop();
  await writing?.ended; // or its last save would bring the chat back
  await deleteChat(id);
  byId("new-chat").focus();
}

function rowOf(header, currentId) {
  const row = fromTemplate("chat-row");
  const [link, exportButton, deleteButton] = row.children;
  Object.assign(link, { href: `#${header.id}`, textContent: header.title, title: header.title });
  if (header.id === currentId) link.ariaCurrent = "page";
  link.addEventListener("click", () => setDrawer(false));
  exportButton.ariaLabel = `Export ${header.title}`;
  exportButton.addEventListener("click", () => exportChats([header.id]));
  deleteButton.ariaLabel = `Delete ${header.title}`;
  deleteButton.addEventListener("click", () => remove(header));
  return row;
}

export async function showChats(currentId) {
  const headers = await listChats();
  const state = JSON.stringify([currentId, headers.map(({ id }) => id)]);
  if (state === listed) return;
  listed = state;
  const focused = list.contains(document.activeElement) && document.activeElement.closest("li").firstElementChild.hash;
  list.replaceChildren(...headers.map((header) => rowOf(header, currentId)));
  if (focused) list.querySelector(`a[href="${focused}"]`)?.focus();
  byId("export").disabled = !headers.length;
}

toggle.addEventListener("click", () => setDrawer(true));
for (const id of ["scrim", "hide-chats"]) byId(id).addEventListener("click", () => setDrawer(false));
addEventListener("resize", () => toggle.offsetParent || setDrawer(false));
byId("export").addEventListener("click", async () => exportChats((await listChats()).map(({ id }) => id)));
byId("import").addEventListener("click", () => byId("archive").click());
byId("archive").addEventListener("change", async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  report(await importChats(file).then((count) => `Imported ${count} chat${count === 1 ? "" : "s"}.`, (error) => error));
  setDrawer(false);
});
