// What the model writes only ever reaches the page as text nodes.

const byId = (id) => document.getElementById(id);
const show = (id, text) => (byId(id).textContent = text);

const CACHE_POLL_MS = 2000;

let history = [];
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
  byId("model").replaceChildren(...data.map(option));
  await showCacheUse();
}

async function showCacheUse() {
  const metrics = await (await call("metrics")).text();
  const blocks = (state) => Number(metrics.match(`cache_blocks\\{state="${state}"\\} (\\S+)`)[1]);
  const filled = blocks("held") + blocks("cached");
  show("filled", `${((100 * filled) / (filled + blocks("blank"))).toFixed(1)}%`);
}

function addTurn(role, text) {
  const turn = byId("turn").content.firstElementChild.cloneNode(true);
  turn.className = role;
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
  const content = byId("message").value.trim();
  if (!content || underWay) return;
  byId("message").value = "";
  report(null);
  for (const id of ["speed", "first-token", "cached"]) show(id, "–");
  const chat = history; // "New chat" replaces the list, so a reply that it cuts off joins the old one.
  const question = addTurn("user", content);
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
      byId("message").value ||= content;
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
