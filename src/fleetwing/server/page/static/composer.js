// The message box, with its images, its draft, and the button that sends or stops.

import { byId, isSendKey, isTouch, report, setText } from "./dom.js";
import { readImage, showPreviews } from "./images.js";
import { loadDraft, saveDraft } from "./library.js";

const [box, button, attachButton] = ["message", "send", "attach"].map(byId);

export class Composer {
  #draftId = null;
  #images = [];
  #isBusy = false;
  #onSend;

  /** `onSend` gets the text and the images, and returns the id of the chat that took them, if one did. */
  constructor({ onSend, onStop }) {
    this.#onSend = onSend;
    const saveText = () => this.#draftId && saveDraft(this.#draftId, "text", box.value);
    box.addEventListener("input", saveText);
    addEventListener("beforeunload", () => box.value && saveText()); // Another tab may have saved its own since.
    box.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      this.#send();
    });
    button.addEventListener("click", ({ detail: clicks }) => {
      this.focus();
      if (clicks > 1) return; // The first click changed what the button does.
      if (this.#isBusy) onStop();
      else this.#send();
    });
    this.#listenForFiles();
  }

  set isBusy(isBusy) {
    this.#isBusy = isBusy;
    button.classList.toggle("busy", isBusy);
    setText(button.querySelector("span"), isBusy ? "Stop" : "Send");
  }

  set takesImages(takesImages) {
    attachButton.hidden = !takesImages;
  }

  focus() {
    if (!isTouch()) box.focus();
  }

  /** Shows the draft with this id, and saves under it from now on. */
  async openDraft(id) {
    if (id === this.#draftId) return;
    if (this.#draftId) box.value = "";
    this.#draftId = id;
    this.#showImages([]);
    const { text, images } = await loadDraft(id);
    if (id !== this.#draftId) return;
    const typed = box.value; // while the draft loaded
    box.value = text + typed;
    if (typed) saveDraft(id, "text", box.value);
    this.#showImages(images);
  }

  #send() {
    const [text, id] = [box.value.trim(), this.#draftId];
    if (this.#isBusy || !id || !(text || this.#images.length)) return;
    const sentIn = this.#onSend(text, this.#images);
    if (!sentIn) return;
    saveDraft(id, "text", (box.value = ""));
    this.#setImages([]);
    this.#draftId = sentIn;
  }

  #setImages(images) {
    this.#showImages(images);
    saveDraft(this.#draftId, "images", images);
  }

  #showImages(images) {
    this.#images = images;
    showPreviews(byId("attached"), images, (others) => {
      this.#setImages(others);
      this.focus();
    });
  }

  async #attach(files) {
    try {
      if (attachButton.hidden) throw new Error("This model reads only text.");
      report();
      this.focus();
      for (const file of files) {
        const image = await readImage(file);
        this.#setImages([...this.#images, image]);
      }
    } catch (error) {
      report(error);
    }
  }

  #listenForFiles() {
    attachButton.addEventListener("click", () => byId("files").click());
    byId("files").addEventListener("change", ({ target }) => {
      this.#attach([...target.files]);
      target.value = ""; // or choosing the same file again would change nothing
    });
    box.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs copy a picture of the text along with it.
      if (!files.length || types.includes("text/rtf") || (attachButton.hidden && types.includes("text/plain"))) return;
      event.preventDefault();
      this.#attach([...files]);
    });
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault(); // The browser would leave the chat to show the file.
      this.#attach([...event.dataTransfer.files]);
    });
  }
}
