// One message on the page, with its buttons.

import { hasFailed } from "./answer.js";
import { copyOnClick, fromTemplate, isComposing, isSendKey, setNote, setText } from "./dom.js";
import { imageElement, showPreviews } from "./images.js";
import { MarkdownView } from "./markdown.js";
import { shortName } from "./models.js";

const ENDINGS = {
  length: "Reached the length limit. Max tokens is in the settings.",
  context: "The model's context is full. Earlier messages will be left out to make room.",
  stopped: "Stopped.",
};

class Turn {
  #versions = [];
  #parts = new Map();

  constructor(template, message, actions) {
    this.message = message;
    this.element = fromTemplate(template);
    this.part(".actions").prepend(fromTemplate("versions"));
    copyOnClick(this.part(".copy"), () => message.text);
    for (const [name, step] of [[".previous", -1], [".next", 1]]) {
      this.part(name).addEventListener("click", () => {
        actions.choose(this.#versions.at((this.#versions.indexOf(message) + step) % this.#versions.length), name);
      });
    }
  }

  /** An element of the template. It is remembered, since a search would go through the whole answer. */
  part(selector) {
    if (!this.#parts.has(selector)) this.#parts.set(selector, this.element.querySelector(selector));
    return this.#parts.get(selector);
  }

  showVersions(versions) {
    this.#versions = versions;
    this.part(".versions").toggleAttribute("hidden", versions.length < 2);
    setText(this.part(".versions span"), `${versions.indexOf(this.message) + 1} / ${versions.length}`);
  }
}

export class QuestionTurn extends Turn {
  #actions;

  constructor(message, actions) {
    super("question", message, actions);
    this.#actions = actions;
    this.part(".pictures").append(...(message.images ?? []).map(imageElement));
    this.part(".text").append(message.text);
    this.part(".edit").addEventListener("click", () => this.edit());
  }

  edit() {
    const open = this.element.querySelector("textarea");
    if (open) return open.focus();
    const editor = fromTemplate("editor");
    const box = editor.querySelector("textarea");
    let images;
    const setImages = (kept) => {
      showPreviews(editor.querySelector(".previews"), (images = kept), setImages);
      box.focus();
    };
    const cancel = () => {
      editor.remove();
      this.part(".edit").focus();
    };
    const submit = () => {
      const text = box.value.trim();
      if (text || images.length) this.#actions.edit(this.message, text, images);
    };
    editor.querySelector(".cancel").addEventListener("click", cancel);
    editor.querySelector(".primary").addEventListener("click", submit);
    box.addEventListener("keydown", (event) => {
      const action = isSendKey(event) ? submit : event.key === "Escape" && !isComposing(event) && cancel;
      if (!action) return;
      event.preventDefault();
      action();
    });
    this.element.prepend(editor);
    box.value = this.message.text;
    setImages(this.message.images ?? []);
  }
}

export class AnswerTurn extends Turn {
  #text;
  #reasoning;
  #writing = null;

  constructor(message, actions) {
    super("answer", message, actions);
    this.#text = new MarkdownView(this.part(".text"));
    this.#reasoning = new MarkdownView(this.part(".reasoning"));
    this.part("details").addEventListener("toggle", () => this.update(this.#writing));
    this.part(".again").addEventListener("click", ({ detail: clicks }) => clicks > 1 || actions.answerAgain(message));
  }

  /** `writing` is the `Answer` that this tab is writing the message with, if it is. */
  update(writing) {
    const { text, reasoning = "", ending, error = "", model = "" } = this.message;
    const { element } = this;
    this.#writing = writing;
    if (element.ariaBusy !== String(Boolean(writing))) element.ariaBusy = Boolean(writing);
    element.classList.toggle("failed", hasFailed(this.message));
    element.classList.toggle("silent", !text);
    this.part("details").toggleAttribute("hidden", !reasoning);
    setText(this.part("summary"), writing && !text ? "Reasoning…" : "Reasoning");
    if (this.part("details").open) this.#reasoning.show(reasoning, !writing);
    this.#text.show(text, !writing);
    setNote(this.part(".remark"), this.#remarks().filter(Boolean).join(" "));
    setNote(this.part(".error"), ending === "error" ? error : "");
    setText(this.part(".model"), shortName(model));
    this.part(".copy").toggleAttribute("hidden", !text);
  }

  #remarks() {
    const { ending, omitted, textOnly } = this.message;
    if (this.#writing) return [this.#writing.isQueued && "The server's queue is full. Waiting for a place…"];
    return [
      ending ? Object.hasOwn(ENDINGS, ending) && ENDINGS[ending] : "Not finished.",
      hasFailed(this.message) && "Later answers will not see this question.",
      omitted && `The chat is too long for the model, so it did not see the first ${2 * omitted} messages.`,
      textOnly && "This model reads only text, so it did not see the images.",
    ];
  }
}
