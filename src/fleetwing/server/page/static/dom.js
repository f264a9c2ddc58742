// Small helpers for the document. Text only ever enters it as text nodes.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Writes only a text that differs, since any write costs a layout and ends a selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Shows a text in an element that is hidden when it has none. */
export function setNote(node, text) {
  setText(node, text);
  node.toggleAttribute("hidden", !text);
}

let reported = "";

/** Shows an error, or a piece of news, above the message box. With neither, it clears the place. */
export function report(what = "") {
  const notice = byId("notice");
  reported = what;
  notice.classList.toggle("alarm", what instanceof Error);
  notice.hidden = !what;
  setText(notice.querySelector("p"), what.message ?? what);
}

export function retract(what) {
  if (what === reported) report();
}

/** On a touch screen, Enter starts a line, and focusing a text box raises a keyboard over the chat. */
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** Whether a key belongs to an IME. Safari ends the composition before the Enter, which then has code 229. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export const isSendKey = (event) =>
  event.key === "Enter" && !event.shiftKey && !isComposing(event) && (!isTouch() || event.ctrlKey || event.metaKey);

const COPIED_MS = 1500;

export function copyOnClick(button, textOf) {
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(textOf());
    } catch {
      if (!copyByCommand(textOf())) return report(new Error("The browser does not let this page copy."));
    }
    button.classList.add("copied");
    byId("status").textContent = "Copied";
    setTimeout(() => {
      button.classList.remove("copied");
      byId("status").textContent = "";
    }, COPIED_MS);
  });
}

/** Plain HTTP from another machine, as on a phone, has no `navigator.clipboard`. */
function copyByCommand(value) {
  const [focused, box] = [document.activeElement, element("textarea", { value, readOnly: true, className: "unseen" })];
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused.focus();
  return isCopied;
}
