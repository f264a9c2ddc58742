// What the model writes only ever reaches the page as text nodes.

const byId = (id) => document.getElementById(id);
const show = (id, text) => (byId(id).textContent = text);

const CACHE_POLL_MS = 2000;

let history = [];
let cards = []; // of the models that generate
let attached = []; // the name and data URL of each picture for the next message
let underWay = null; // the AbortController of the reply being written

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    openSettings(true);
    byId("key").focus();
    throw new Error(key ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function report(error) {
  byId("problem").hidden = !error;
  show("problem", error instanceof TypeError ? "The server cannot be reached." : error?.message);
}

function openSettings(open) {
  byId("settings").hidden = !open;
  byId("show-settings").ariaExpanded = open;
}

async function loadModels() {
  const { data } = await (await call("v1/models")).json();
  const chosen = byId("model").value;
  const option = ({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id, false, id === chosen);
  cards = data.filter(({ tasks }) => tasks.includes("generate"));
  byId("model").replaceChildren(...cards.map(option));
  if (!cards.length) throw new Error("No model on this server generates text.");
  await showModel();
}

const chosenCard = () => cards.find(({ id }) => id === byId("model").value);

async function showModel() {
  byId("attach").hidden = !chosenCard().input_modalities.includes("image");
  await showCacheUse();
}

async function showCacheUse() {
  const lines = (await (await call("metrics")).text()).split("\n");
  const name = JSON.stringify(chosenCard()?.parent ?? byId("model").value);
  const blocks = (state) => {
    // Only a server of several models has the label.
    const starts = ["", `model=${name},`].map((label) => `fleetwing_cache_blocks{${label}state="${state}"}`);
    return Number(lines.find((line) => starts.some((start) => line.startsWith(start)))?.split(" ").at(-1));
  };
  const filled = blocks("held") + blocks("cached");
  const all = filled + blocks("blank");
  show("filled", all ? `${((100 * filled) / all).toFixed(1)}%` : "–");
}

const imageOf = ({ name, url }) => Object.assign(new Image(), { src: url, alt: name });

function setAttached(pictures) {
  attached = pictures;
  const preview = (picture) => {
    const button = Object.assign(document.createElement("button"), { ariaLabel: `Remove ${picture.name}` });
    button.append(imageOf(picture));
    button.addEventListener("click", () => setAttached(attached.filter((other) => other !== picture)));
    return button;
  };
  byId("attached").replaceChildren(...pictures.map(preview));
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  if (byId("attach").hidden) throw new Error("This model reads only text.");
  report(null);
  byId("message").focus();
  for (const file of files) {
    if (file.type && !file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    const url = await dataUrlOf(file);
    setAttached([...attached, { name: file.name, url }]);
  }
}

function contentOf(text, pictures) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}

function addTurn(role, text, pictures = []) {
  const turn = byId("turn").content.firstElementChild.cloneNode(true);
  turn.className = role;
  turn.querySelector(".pictures").append(...pictures.map(imageOf));
  turn.querySelector(".text").append(text);
  byId("transcript").append(turn);
  turn.scrollIntoView({ block: "end" });
  return turn;
}

function extend(turn, { content, reasoning_content: reasoning }) {
  const scroller = byId("scroller");
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  if (reasoning) {
    turn.querySelector("details").hidden = false;
    turn.querySelector(".reasoning").append(reasoning);
  }
  if (content) turn.querySelector(".text").append(content);
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function remark(turn, textContent) {
  Object.assign(turn.querySelector("small"), { textContent, hidden: false });
}

function requestBody(messages) {
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  const system = byId("system").value.trim();
  return JSON.stringify({
    model: byId("model").value,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  });
}

function showSpeed(tokens, seconds) {
  if (tokens > 1 && seconds > 0) show("speed", `${((tokens - 1) / seconds).toFixed(1)} tokens/s`);
}

async function writeReply(turn, messages, signal) {
  const sentAt = performance.now();
  let firstAt = null;
  let pieces = 0; // nearly the count of tokens, which comes with the last chunk
  const response = await call("v1/chat/completions", { method: "POST", body: requestBody(messages), signal });
  for await (const { choices: [choice], usage, metrics } of chunksOf(response)) {
    if (usage) {
      showSpeed(usage.completion_tokens, metrics.decode_seconds);
      show("cached", `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} tokens`);
      continue;
    }
    if (choice.delta.content || choice.delta.reasoning_content) {
      firstAt ??= performance.now();
      show("first-token", `${Math.round(firstAt - sentAt)} ms`);
      showSpeed(++pieces, (performance.now() - firstAt) / 1000);
      extend(turn, choice.delta);
    }
    if (choice.finish_reason === "length") remark(turn, "Reached the length limit");
  }
}

function setUnderWay(controller) {
  underWay = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function send() {
  const [text, pictures] = [byId("message").value.trim(), attached];
  if (!(text || pictures.length) || underWay) return;
  const content = contentOf(text, pictures);
  byId("message").value = "";
  setAttached([]);
  report(null);
  for (const id of ["speed", "first-token", "cached"]) show(id, "–");
  const chat = history; // "New chat" replaces the list, so a reply that it cuts off joins the old one.
  const question = addTurn("user", text, pictures);
  const answer = addTurn("assistant", "");
  const written = () => answer.querySelector(".text").textContent;
  answer.ariaBusy = true;
  setUnderWay(new AbortController());
  const polling = setInterval(() => showCacheUse().catch(report), CACHE_POLL_MS);
  try {
    await writeReply(answer, [...chat, { role: "user", content }], underWay.signal);
  } catch (error) {
    const stopped = underWay.signal.aborted;
    remark(answer, stopped ? "Stopped" : "Cut short");
    if (!stopped) report(error);
    if (!stopped && !written()) {
      question.remove();
      answer.remove();
      byId("message").value ||= text;
      setAttached([...pictures, ...attached]);
      return;
    }
  } finally {
    clearInterval(polling);
    answer.ariaBusy = false;
    setUnderWay(null);
  }
  chat.push({ role: "user", content }, { role: "assistant", content: written() });
  await loadModels().catch(report); // Adapters come and go while the server runs.
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("model").addEventListener("change", () => showModel().catch(report));
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]).catch(report);
  target.value = ""; // or choosing the same file again would change nothing
});
byId("message").addEventListener("paste", (event) => {
  // Office programs copy a picture of the text along with it.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  if (byId("attach").hidden && event.clipboardData.types.includes("text/plain")) return;
  event.preventDefault();
  attach([...event.clipboardData.files]).catch(report);
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // The browser would leave the chat to show the file.
  attach([...event.dataTransfer.files]).catch(report);
});
byId("stop").addEventListener("click", () => underWay?.abort());
byId("new-chat").addEventListener("click", () => {
  underWay?.abort();
  history = [];
  byId("transcript").replaceChildren();
  byId("message").focus();
});
byId("show-settings").addEventListener("click", () => openSettings(byId("settings").hidden));
byId("key").addEventListener("change", () => {
  sessionStorage.setItem("key", byId("key").value);
  report(null);
  loadModels().catch(report);
});

byId("key").value = sessionStorage.getItem("key") ?? "";
loadModels().catch(report);
