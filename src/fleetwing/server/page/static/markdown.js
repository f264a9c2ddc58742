// Markdown on the page. The server parses it into a tree, from which only listed elements are built.

import { parseMarkdown } from "./api.js";
import { copyOnClick, element, fromTemplate, setNote, setText } from "./dom.js";

const TAGS = new Set(
  "a blockquote br code div em h1 h2 h3 h4 h5 h6 hr li ol p s span strong tbody td th thead tr ul".split(" "),
);
const SAFE_URL = /^(https?:\/\/|mailto:)/i;
const FORMULA = /^"?(?![+-][\d.,]*%?$)[=+@-]/; // A number may have a sign.
const TEXT_HOLDERS = "p, h1, h2, h3, h4, h5, h6, ul, ol, li, blockquote";

// While an answer streams, the pause between renders keeps their cost to a tenth of one of the server's cores.
const PAUSE_PER_SECOND_MS = 10_000;
const LEAST_PAUSE_MS = 120;
const MOST_PAUSE_MS = 3000;

/** A cell's text. What a spreadsheet would run as a formula gets the apostrophe that marks it as text. */
function forSpreadsheet(cell) {
  const text = cell.innerText.replace(/\s+/g, " ").trim();
  return FORMULA.test(text) ? `'${text}` : text;
}

/** The DOM node for a node of the tree, and the one that its children go in. */
function build([tag, { href, start, align, kind, language }]) {
  if (tag === "pre") {
    const figure = fromTemplate("code-block");
    const code = figure.querySelector("code");
    figure.querySelector(".language").textContent = language;
    copyOnClick(figure.querySelector("button"), () => Array.from(code.children, (line) => line.textContent).join("\n"));
    return [figure, code];
  }
  if (tag === "table") {
    const figure = fromTemplate("table-block");
    const table = figure.querySelector("table");
    const rowText = (row) => Array.from(row.cells, forSpreadsheet).join("\t");
    copyOnClick(figure.querySelector("button"), () => Array.from(table.rows, rowText).join("\n"));
    return [figure, table];
  }
  const made = element(TAGS.has(tag) ? tag : "span");
  if (tag === "a" && SAFE_URL.test(href)) {
    Object.assign(made, { href, title: href, target: "_blank", rel: "noreferrer" });
  }
  if (start !== undefined) made.start = start;
  if (align) made.dataset.align = align;
  if (kind) made.dataset.kind = kind;
  return [made, made];
}

const isText = (node) => typeof node === "string";

function mount(node) {
  if (isText(node)) return { node, dom: new Text(node) };
  const [dom, holder] = build(node);
  const mounted = { node, dom, holder, children: [] };
  patch(mounted, node[2]);
  return mounted;
}

function isAlike(a, b) {
  if (isText(a) || isText(b)) return isText(a) && isText(b);
  return a[0] === b[0] && Object.keys({ ...a[1], ...b[1] }).every((name) => a[1][name] === b[1][name]);
}

/** Makes the children after the first `kept` show these nodes. What has not changed is not touched. */
function patch({ holder, children }, nodes, kept = 0) {
  nodes.forEach((node, index) => {
    const old = children[kept + index];
    if (old && isAlike(old.node, node)) {
      if (!isText(node)) patch(old, node[2]);
      else if (!node.startsWith(old.node)) old.dom.data = node;
      else if (node !== old.node) old.dom.appendData(node.slice(old.node.length)); // which keeps a selection
      old.node = node;
      return;
    }
    const { dom } = (children[kept + index] = mount(node));
    if (old) old.dom.replaceWith(dom);
    else holder.append(dom);
  });
  for (const { dom } of children.splice(kept + nodes.length)) dom.remove();
}

function offsetOfLine(text, line) {
  const ends = /\r\n?|\n/g;
  for (let count = 0; count < line; count++) ends.exec(text);
  return ends.lastIndex;
}

let lastCall = Promise.resolve();

/** Runs calls one at a time, so that a long chat leaves the browser's few connections free. */
function inTurn(call) {
  return (lastCall = lastCall.then(call, call));
}

/** A text that only grows. What the server has yet to render, or cannot, is shown as it was written. */
export class MarkdownView {
  #root;
  #text = "";
  #isWhole = false;
  #rendered = 0; // the length of the text that the elements stand for
  #settled = { length: 0, blocks: 0 }; // the part that need not be rendered again
  #needsWholePass = false;
  #isInCode = false;
  #isRendering = false;
  #isRefused = false;
  #pause = null;
  #restOfLine = element("span", { className: "raw" });
  #nextLines = element("p", { className: "raw", hidden: true });

  constructor(holder) {
    this.#root = { holder, children: [] };
    this.#placeRawText();
  }

  show(text, isWhole) {
    // A link can be defined far from its use, where no one tail had both.
    this.#needsWholePass ||= isWhole && !this.#isWhole && this.#rendered > 0 && /^\[.+\]: /m.test(text);
    [this.#text, this.#isWhole] = [text.trimEnd(), isWhole];
    this.#showRawText();
    this.#render();
  }

  async #render() {
    if (this.#isRendering || this.#isRefused || (this.#pause && !this.#isWhole)) return;
    if (this.#rendered === this.#text.length && !this.#needsWholePass) return;
    this.#isRendering = true;
    let pause = MOST_PAUSE_MS;
    try {
      const seconds = await inTurn(() => this.#renderTail());
      pause = Math.min(Math.max(PAUSE_PER_SECOND_MS * seconds, LEAST_PAUSE_MS), MOST_PAUSE_MS);
    } catch (error) {
      this.#isRefused = [413, 422].includes(error.status); // Any other fault may pass.
      if (this.#isWhole) return;
    } finally {
      this.#isRendering = false;
    }
    if (!this.#root.holder.isConnected) return;
    if (this.#isWhole) return this.#render();
    this.#pause = setTimeout(() => {
      this.#pause = null;
      this.#render();
    }, pause);
  }

  /** Resolves to the seconds that it took the server. */
  async #renderTail() {
    if (!this.#root.holder.isConnected) return 0;
    const { length, blocks } = this.#needsWholePass ? { length: 0, blocks: 0 } : this.#settled;
    this.#needsWholePass = false;
    const tail = this.#text.slice(length);
    const tree = await parseMarkdown(tail);
    this.#restOfLine.remove();
    this.#nextLines.remove();
    patch(this.#root, tree.blocks, blocks);
    this.#rendered = length + tail.length;
    this.#settled = { length: length + offsetOfLine(tail, tree.settled_lines), blocks: blocks + tree.settled_blocks };
    this.#placeRawText();
    this.#showRawText();
    return tree.seconds;
  }

  /** Puts new text where it will most likely end up, so that little moves when it is rendered. */
  #placeRawText() {
    let holder = this.#root.holder;
    while (holder.lastChild?.matches?.(TEXT_HOLDERS)) holder = holder.lastChild;
    const isAfterFence = ["```", "~~~"].some((fence) => this.#text.endsWith(fence, this.#rendered));
    const line = !isAfterFence && holder.lastChild?.querySelector?.("pre code")?.lastChild;
    this.#isInCode = Boolean(line);
    if (line || holder !== this.#root.holder) (line || holder).append(this.#restOfLine);
    this.#root.holder.append(this.#nextLines);
  }

  #showRawText() {
    const raw = this.#text.slice(this.#rendered);
    const inline = !this.#restOfLine.parentNode ? "" : this.#isInCode ? raw : raw.split("\n", 1)[0];
    setText(this.#restOfLine, inline);
    setNote(this.#nextLines, raw.slice(inline.length).replace(/^\n+/, ""));
  }
}
