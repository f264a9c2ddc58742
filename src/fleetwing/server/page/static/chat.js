// A chat, as a tree of messages. Editing or answering again adds a sibling, so nothing is ever overwritten, by this
// tab or by another. docs/chat-page.md lists the fields.

const TITLE_LENGTH = 80;

// `crypto.randomUUID` is missing over plain HTTP.
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (each) => each.toString(36)).join("");

export class Chat {
  messages = new Map();
  unsaved = new Set(); // the messages that the store lacks, or has an older state of
  writing = null; // the answer that this tab is writing

  constructor({ id = newId(), title = "", updated = 0, chosen = null } = {}, messages = []) {
    Object.assign(this, { id, title, updated, chosen });
    this.merge(messages);
  }

  get header() {
    const { id, title, updated, chosen } = this;
    return { id, title, updated, chosen };
  }

  merge(messages) {
    for (const message of messages) {
      this.messages.set(message.id, Object.assign(this.messages.get(message.id) ?? {}, message));
    }
  }

  /** Adds a message after the one with the id `parent`, or at the start, and chooses it. */
  add(parent, fields) {
    this.updated = Math.max(Date.now(), this.updated + 1); // It orders siblings, even if the clock goes back.
    const message = { id: newId(), parent, created: this.updated, ...fields };
    this.title ||= [...message.text.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "Image";
    this.messages.set(message.id, message);
    this.unsaved.add(message);
    this.chosen = message.id;
    return message;
  }

  /** The messages on show: those up to the chosen one, and then the newest at each fork. Each has its `versions`. */
  thread() {
    const ancestors = new Set();
    for (let id = this.chosen; id && !ancestors.has(id); id = this.messages.get(id)?.parent) ancestors.add(id);
    const children = new Map();
    for (const message of [...this.messages.values()].sort((a, b) => a.created - b.created)) {
      children.set(message.parent, [...(children.get(message.parent) ?? []), message]);
    }
    const thread = [];
    for (let versions = children.get(null); versions; versions = children.get(thread.at(-1).message.id)) {
      thread.push({ message: versions.find(({ id }) => ancestors.has(id)) ?? versions.at(-1), versions });
    }
    return thread;
  }
}
