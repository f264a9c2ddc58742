// The figures under the message box: the last answer's speed, and the use of the KV cache.

import { readMetrics } from "./api.js";
import { byId, setText } from "./dom.js";

const show = (id, text) => setText(byId(id), text || "–");

export function showFigures({ speed, firstTokenMs, usage } = {}) {
  show("speed", speed > 0 && Number.isFinite(speed) && `${speed.toFixed(1)} tokens/s`);
  show("first-token", firstTokenMs && `${Math.round(firstTokenMs)} ms`);
  show("cached", usage && `${usage.prompt_tokens_details?.cached_tokens ?? 0} of ${usage.prompt_tokens} tokens`);
}

export async function showCacheUse(card) {
  const lines = card ? (await readMetrics().catch(() => "")).split("\n") : [];
  const blocks = (state) => {
    // Only a server of several models has the label.
    const labels = ["", `model=${JSON.stringify(card?.parent ?? card?.id)},`];
    const starts = labels.map((label) => `fleetwing_cache_blocks{${label}state="${state}"}`);
    return Number(lines.find((line) => starts.some((start) => line.startsWith(start)))?.split(" ").at(-1));
  };
  const filled = blocks("held") + blocks("cached");
  const all = filled + blocks("blank");
  show("filled", all && `${((100 * filled) / all).toFixed(1)}%`);
}
