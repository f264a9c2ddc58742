"""llama.cpp through its C API. As in llama-bench, only `llama_decode` is timed: nothing is sampled."""

import ctypes
import functools
import os
import sys
from time import perf_counter

from benchmarks.compare import serve
from benchmarks.shared.peers import PEER_DIR, gguf, llama_api, size_of
from benchmarks.shared.workloads import Row

api = llama_api()
name, format, threads = sys.argv[1:4]
flash_attention = int(os.environ.get("FLASH_ATTENTION", "-1"))  # 0 or 1; the default is llama.cpp's choice
model = api.llama_model_load_from_file(bytes(gguf(name, format)), api.llama_model_default_params())
batch = api.llama_batch_init(512, 0, 1)


def decode(context: object, entries: list[tuple[int, int, int]], outputs: int) -> None:
    """Runs (sequence, position, token) entries, with logits for the last `outputs` of them."""
    batch.n_tokens = len(entries)
    for index, (sequence, position, token) in enumerate(entries):
        batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, position, 1
        batch.seq_id[index][0], batch.logits[index] = sequence, index >= len(entries) - outputs
    assert api.llama_decode(context, batch) == 0
    api.llama_synchronize(context)


def prefill(context: object, prompt: list[int]) -> None:
    entries = [(0, position, token) for position, token in enumerate(prompt)]
    for start in range(0, len(entries), 512):
        decode(context, entries[start : start + 512], 1)


@functools.cache
def context_for(row: Row) -> object:
    params = api.llama_context_default_params()
    params.n_threads = params.n_threads_batch = int(threads)
    params.n_seq_max, params.flash_attn_type = row.streams, flash_attention
    params.kv_unified = bool(row.shared_tokens)  # Only so does it keep one copy of a prefix.
    copies = 1 if row.shared_tokens else row.streams
    params.n_ctx = copies * row.prompt_tokens + row.streams * row.steps
    return api.llama_init_from_model(model, params)


def load_prompts(context: object, row: Row) -> None:
    """A long prompt takes minutes and its values do not affect speed, so all formats load one state."""
    state = PEER_DIR / f"{size_of(name)}-{row.streams}x{row.prompt_tokens}-{flash_attention}.state"
    tokens, count = (api.llama_token * 1)(), ctypes.c_size_t()
    if not state.exists():
        prefill(context, row.prompts()[0])
        assert api.llama_state_seq_save_file(context, bytes(state), 0, tokens, 0)
    copies = 1 if row.shared_tokens else row.streams
    for sequence in range(copies):
        assert api.llama_state_seq_load_file(context, bytes(state), sequence, tokens, 1, ctypes.byref(count))
    for sequence in range(copies, row.streams):
        api.llama_memory_seq_cp(api.llama_get_memory(context), 0, sequence, -1, -1)


def seconds_for(row: Row) -> float:
    context, prompts = context_for(row), row.prompts()
    api.llama_memory_clear(api.llama_get_memory(context), False)  # A recurrent state cannot be cut back.
    if row.steps:
        load_prompts(context, row)
    start = perf_counter()
    if not row.steps:
        prefill(context, prompts[0])
    for step in range(row.steps):
        entries = [(index, row.prompt_tokens + step, 100 + 37 * step + index) for index in range(row.streams)]
        decode(context, entries, row.streams)
    return perf_counter() - start


serve(seconds_for)
