// Writing one answer: the prompt, the waits and retries that it takes to be accepted, and the stream.

import { streamChat } from "./api.js";
import { saveChat } from "./library.js";
import { refreshModels } from "./models.js";

const SAVE_MS = 1000;

/** Whether the server never answered, in which case the question is left out of later prompts. */
export const hasFailed = ({ ending, text }) => ending === "error" && !text;

/** The messages before a question, in pairs of a question and its answer. */
function exchangesBefore(chat, question) {
  const exchanges = [];
  const thread = chat.thread().map(({ message }) => message);
  thread.slice(0, thread.indexOf(question)).forEach((message, index) => {
    if (index && message.role === "assistant" && !hasFailed(message)) exchanges.push([thread[index - 1], message]);
  });
  return exchanges;
}

function toApiMessage({ role, text, images = [] }, takesImages) {
  if (!images.length) return { role, content: text };
  if (!takesImages) return { role, content: text || "(an image)" };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text }] };
}

/** Omits half of what is left, so that the next turns fit too and find their start in the prefix cache. */
const omitMore = (omitted, count) => omitted + Math.ceil((count - omitted) / 2);

function sleep(seconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, 1000 * seconds);
    signal.addEventListener("abort", resolve, { once: true });
  });
}

/** A new answer to a question of a chat's thread. It is the chat's `writing` until it has `ended`. */
export class Answer {
  isQueued = false;
  figures = {};
  #chat;
  #question;
  #onChange;
  #sentAt;
  #stopper = new AbortController();

  /** `replaced` is the answer that the user wants another for, if any. */
  constructor(chat, question, { settings, replaced, onChange }) {
    [this.#chat, this.#question, this.#onChange] = [chat, question, onChange];
    this.message = chat.add(question.id, { role: "assistant", text: "", reasoning: "" });
    chat.writing = this;
    this.ended = this.#write(settings, replaced);
  }

  stop() {
    this.#stopper.abort();
  }

  save() {
    this.#chat.unsaved.add(this.message);
    return saveChat(this.#chat);
  }

  /** Resolves to the error that ended it, if one did. */
  async #write(settings, replaced) {
    const { signal } = this.#stopper;
    const saving = setInterval(() => this.save(), SAVE_MS);
    this.save();
    try {
      const card = await refreshModels(signal); // The server may have restarted with others.
      Object.assign(this.message, { model: card.id, context: card.max_model_len });
      await this.#read(await this.#request(card, settings, replaced));
    } catch (error) {
      Object.assign(this.message, signal.aborted ? { ending: "stopped" } : { ending: "error", error: error.message });
      if (!signal.aborted) return error;
    } finally {
      clearInterval(saving);
      this.#chat.writing = null;
      this.save();
    }
  }

  async #request(card, { system, ...sampling }, replaced) {
    const { message } = this;
    const { signal } = this.#stopper;
    const exchanges = exchangesBefore(this.#chat, this.#question);
    const takesImages = card.input_modalities.includes("image");
    let omitted = this.#alreadyOmitted(exchanges, replaced);
    for (;;) {
      const kept = [...exchanges.slice(omitted).flat(), this.#question];
      const messages = kept.map((each) => toApiMessage(each, takesImages));
      if (system) messages.unshift({ role: "system", content: system });
      try {
        this.#sentAt = performance.now();
        const chunks = await streamChat({ model: card.id, messages, ...sampling }, signal);
        message.omitted = omitted;
        message.textOnly = !takesImages && kept.some(({ images }) => images?.length);
        return chunks;
      } catch (error) {
        const isTooLong = error.code === "context_length_exceeded";
        if (error.status === 429) {
          this.#setQueued(true);
          await sleep(error.retrySeconds, signal);
        } else if ((isTooLong || error.status === 413) && omitted < exchanges.length) {
          omitted = omitMore(omitted, exchanges.length);
        } else if (isTooLong) {
          const limit = card.max_model_len ? `, which reads at most ${card.max_model_len} tokens` : "";
          throw new Error(`The message is too long for this model${limit}. Shorten it or the system prompt.`);
        } else {
          throw error;
        }
      }
    }
  }

  /** How many exchanges the last answer shows to be too many for this model. */
  #alreadyOmitted(exchanges, replaced) {
    const last = replaced && !hasFailed(replaced) ? replaced : exchanges.at(-1)?.[1];
    if (!last || last.model !== this.message.model || last.context !== this.message.context) return 0;
    const omitted = Math.min(last.omitted ?? 0, exchanges.length);
    return last === replaced && last.ending === "context" ? omitMore(omitted, exchanges.length) : omitted;
  }

  #setQueued(isQueued) {
    this.isQueued = isQueued;
    this.#onChange();
  }

  async #read(chunks) {
    const { message, figures } = this;
    let [firstAt, pieces, ending] = [null, 0, "stop"];
    this.#setQueued(false);
    for await (const { choices, usage, metrics } of chunks) {
      const { delta, finish_reason: reason } = choices?.[0] ?? {};
      if (delta?.content || delta?.reasoning_content) {
        message.text += delta.content ?? "";
        message.reasoning += delta.reasoning_content ?? "";
        firstAt ??= performance.now();
        figures.firstTokenMs = firstAt - this.#sentAt;
        // Pieces are nearly tokens, whose count comes with the last chunk.
        figures.speed = (1000 * pieces++) / (performance.now() - firstAt);
        this.#onChange();
      }
      if (reason === "length") ending = "length";
      if (usage) {
        figures.speed = (usage.completion_tokens - 1) / metrics?.decode_seconds;
        figures.usage = usage;
        if (ending === "length" && message.context && usage.total_tokens >= message.context) ending = "context";
      }
    }
    message.ending = ending;
  }
}
