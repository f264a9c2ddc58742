// The thread of the open chat, and its scrolling.

import { byId } from "./dom.js";
import { AnswerTurn, QuestionTurn } from "./turn.js";

const NEAR_END_PIXELS = 40;

const [scroller, list, latest] = ["scroller", "transcript", "latest"].map(byId);

export class Transcript {
  #actions;
  #turns = new Map(); // by message, in order
  #isFollowing = true;
  #lastTop = 0;

  /** `actions` has what the turns' buttons do: `edit`, `answerAgain` and `choose`. */
  constructor(actions) {
    this.#actions = actions;
    // An observer runs after the frame's layout, so following the end forces no other.
    const observer = new ResizeObserver(() => {
      this.#noteScroll();
      if (this.#isFollowing) this.follow();
    });
    observer.observe(list);
    observer.observe(scroller);
    scroller.addEventListener("scroll", () => this.#noteScroll());
    latest.addEventListener("click", () => {
      this.follow();
      scroller.focus();
    });
  }

  show(chat) {
    const thread = chat.thread();
    const shown = new Set(thread.map(({ message }) => message));
    for (const [message, turn] of this.#turns) {
      if (shown.has(message)) continue;
      turn.element.remove();
      this.#turns.delete(message);
    }
    // Two threads share only their start, so new turns go at the end.
    for (const { message, versions } of thread) {
      if (!this.#turns.has(message)) {
        this.#turns.set(message, new (message.role === "user" ? QuestionTurn : AnswerTurn)(message, this.#actions));
        list.append(this.#turns.get(message).element);
      }
      this.#turns.get(message).showVersions(versions);
    }
    list.classList.toggle("busy", Boolean(chat.writing));
    // The last is on screen, so it is rendered first.
    for (const { message } of thread.reverse()) this.update(chat, message);
  }

  update({ writing }, message) {
    this.#turns.get(message)?.update?.(writing?.message === message ? writing : null);
  }

  focus(message, selector) {
    this.#turns.get(message).part(selector).focus();
  }

  editLastQuestion() {
    [...this.#turns.values()].findLast((turn) => turn instanceof QuestionTurn)?.edit();
  }

  /** Scrolls to the end, and stays there until the user scrolls up. */
  follow() {
    scroller.scrollTop = scroller.scrollHeight;
    this.#lastTop = scroller.scrollTop;
    this.#setFollowing(true);
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    const below = scrollHeight - scrollTop - clientHeight;
    if (scrollTop < this.#lastTop && below > 1) this.#setFollowing(false);
    else if (below <= 1 || (scrollTop > this.#lastTop && below < NEAR_END_PIXELS)) this.#setFollowing(true);
    this.#lastTop = scrollTop;
  }

  #setFollowing(isFollowing) {
    this.#isFollowing = isFollowing;
    latest.toggleAttribute("hidden", isFollowing);
  }
}
