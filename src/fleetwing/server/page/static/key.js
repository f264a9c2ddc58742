// The API key. Open tabs hand it to each other, and it outlives them only if the user asks: whatever is served at
// this address next can read what the page has stored.

const NAME = "fleetwing-key";
const ANSWER_MS = 150; // how long a new tab waits for another to have the key

const channel = new BroadcastChannel(NAME);

/** Uses a store that the browser may refuse, in which case the key lasts as long as the page. */
function attempt(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

let key = attempt(() => localStorage.getItem(NAME) ?? sessionStorage.getItem(NAME)) ?? "";

export const keyEvents = new EventTarget();

export const apiKey = () => key;

export const isKeyRemembered = () => Boolean(attempt(() => localStorage.getItem(NAME)));

function adopt(newKey) {
  if (newKey === key) return;
  key = newKey;
  attempt(() => sessionStorage.setItem(NAME, key));
  keyEvents.dispatchEvent(new Event("change"));
}

export function setApiKey(typed, remember) {
  // A key is ASCII, so curly quotes around it came with the paste.
  adopt(typed.replace(/^[\s‘-‟«»]+|[\s‘-‟«»]+$/g, ""));
  attempt(() => sessionStorage.setItem(NAME, key)); // It may have come from `localStorage`, and so not be new.
  attempt(() => (remember && key ? localStorage.setItem(NAME, key) : localStorage.removeItem(NAME)));
  channel.postMessage({ key });
}

export async function askOtherTabsForKey() {
  channel.postMessage({ isWanted: true });
  await new Promise((resolve) => setTimeout(resolve, ANSWER_MS));
}

channel.addEventListener("message", ({ data }) => {
  if (!data.isWanted) adopt(data.key);
  else if (key) channel.postMessage({ key });
});
