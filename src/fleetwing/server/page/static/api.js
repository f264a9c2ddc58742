// The server's routes, as the page calls them.

import { apiKey } from "./key.js";

/** A call that failed. It has a `status` if the server refused it, and then maybe a `code`. */
export class ApiError extends Error {
  constructor(message, details = {}) {
    super(message);
    Object.assign(this, details);
  }
}

async function call(path, options = {}) {
  const key = apiKey();
  // `fetch` would fail on such a header just as it does with no network.
  const [stray] = key.match(/[^ -~]/u) ?? [];
  if (stray) throw new ApiError(`The API key cannot have the character ${stray} in it.`, { status: 401 });
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  const { ok, status } = response;
  if (ok) return response;
  if (status === 401) throw new ApiError(key ? "That API key is wrong." : "This server needs an API key.", { status });
  const error = (await response.json().catch(() => null))?.error;
  const retrySeconds = Number(response.headers.get("Retry-After")) || 1;
  throw new ApiError(error?.message ?? `The server answered ${status}.`, { status, code: error?.code, retrySeconds });
}

const post = (path, type, body, signal) =>
  call(path, { method: "POST", headers: { "Content-Type": type }, body, signal });

export const listModels = async (signal) => (await (await call("v1/models", { signal })).json()).data;

export const readMetrics = async () => (await call("metrics")).text();

export const parseMarkdown = async (text) => (await post("page/markdown", "text/markdown", text)).json();

/** Resolves, once the server has taken the request, to an iterator of its chunks. */
export async function streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  return chunksOf(await post("v1/chat/completions", "application/json", body, signal));
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      const data = line.startsWith("data:") && line.slice("data:".length).trim();
      if (!data) continue;
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, { code: chunk.error.code });
      yield chunk;
    }
  }
}
