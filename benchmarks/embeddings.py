"""Embedding speed beside sentence-transformers, llama.cpp and ONNX Runtime.

First run `python -m benchmarks peers` and `pip install onnxruntime`, which only the default model is run on.

The passages are runs of 8 to 170 words from the text. Each engine gets them all in one call, in a process of
its own, and its time includes tokenizing. The peers run in each of their usual formats, with batch sizes
that no others clearly beat on a Zen 5. Cosines are to sentence-transformers in fp32.
"""

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.peers import (
    PROGRAMS,
    converted,
)
from benchmarks.shared.report import Table, note, spread
from benchmarks.shared.turns import ratios, take_turns
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources import open_source

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"
OURS, REFERENCE = "fleetwing auto", "sentence-transformers float32"
CONTESTANTS = (
    *(OURS, "fleetwing none", REFERENCE, "sentence-transformers bfloat16"),
    *("llama.cpp f16", "llama.cpp q8_0", "onnxruntime model", "onnxruntime model_quantized"),
)

Embedder = Callable[[list[str]], np.ndarray]


def fleetwing(model: str, format: str, threads: int, stack: ExitStack) -> Embedder:
    from fleetwing import LLM

    return stack.enter_context(LLM(model, quantization=format, threads=threads)).embed


def sentence_transformers(model: str, format: str, threads: int, stack: ExitStack) -> Embedder:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    loaded = SentenceTransformer(model, device="cpu").to(getattr(torch, format))
    return lambda texts: loaded.encode(texts, batch_size=16)


def llama_cpp(model: str, format: str, threads: int, stack: ExitStack) -> Embedder:
    file = converted(model, open_source(model).path, format)
    flags = ["-t", threads, "-np", 4, "-c", 2048, "-b", 512, "-ub", 512, "--cache-ram", 0]
    port = stack.enter_context(
        servers.running([PROGRAMS / "llama-server", "-m", file, "--embeddings", *flags])
    )

    def embed(texts: list[str]) -> np.ndarray:
        reply = servers.call(port, "/v1/embeddings", {"input": texts})
        return np.array([each["embedding"] for each in reply["data"]])

    return embed


def onnxruntime(model: str, format: str, threads: int, stack: ExitStack) -> Embedder:
    """One text at a time, which needs no padding, and was its fastest."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_EXPORT, f"onnx/{format}.onnx"), options)
    tokenizer = Tokenizer(open_source(model), decodes=False)

    def pooled(ids: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(None, inputs)[0][0].mean(axis=0)

    return lambda texts: np.array([pooled(np.array([ids])) for ids in map(tokenizer.encode, texts)])


ENGINES = {
    "fleetwing": fleetwing,
    "sentence-transformers": sentence_transformers,
    "llama.cpp": llama_cpp,
    "onnxruntime": onnxruntime,
}
_stack, _loaded = ExitStack(), {}  # in a contestant's process


def load(name: str, model: str, threads: int) -> None:
    engine, format = name.split()
    _loaded["embed"] = ENGINES[engine](model, format, threads, _stack)


def unload() -> None:
    _stack.close()


def timed(texts: list[str]) -> tuple[float, np.ndarray]:
    """Passages a second, and their vectors at unit length."""
    _loaded["embed"](texts[:16])
    started = time.perf_counter()
    vectors = _loaded["embed"](texts)
    return len(texts) / (time.perf_counter() - started), vectors / np.linalg.norm(vectors, axis=1)[:, None]


def passages(text: str, count: int, model: str) -> list[str]:
    """None has more than 256 tokens, so that no engine cuts one."""
    words, rng, tokenizer = text.split(), random.Random(0), Tokenizer(open_source(model), decodes=False)
    found: list[str] = []
    while len(found) < count:
        length = rng.randint(8, 170)
        start = rng.randrange(len(words) - length)
        passage = " ".join(words[start : start + length])
        found += [passage] * (len(tokenizer.encode(passage)) <= 256)
    note(f"{count} passages, {sum(map(len, map(tokenizer.encode, found))):,} tokens")
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path)
    add_common(parser, model=MODEL, rounds=5)
    add_count(parser, "--passages", 2000, "in one call")


def main(arguments: argparse.Namespace) -> None:
    texts = passages(arguments.text.read_text(encoding="utf-8"), arguments.passages, arguments.model)
    names = [name for name in CONTESTANTS if arguments.model == MODEL or "onnx" not in name]
    processes, vectors = {}, {}

    def rate(name: str) -> float:
        time.sleep(0.3)  # The last contestant's threads spin for a moment.
        found, vectors[name] = processes[name].submit(timed, texts).result()
        return found

    with ExitStack() as stack:
        for name in names:
            processes[name] = process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            stack.callback(process.submit, unload)
            process.submit(load, name, arguments.model, arguments.threads).result()
        runs = {name: partial(rate, name) for name in names}
        rates = take_turns("passages a second", runs, arguments.rounds, swap=True)
    table = Table("Engine", "Format", "Passages a second:", "Our ratio", "Cosine:")
    for name, own in rates.items():
        ratio = "" if name.startswith("fleetwing") else spread(ratios(rates[OURS], own))
        cosine = (vectors[name] * vectors[REFERENCE]).sum(axis=1).min()
        table.add(*name.split(), f"{median(own):.0f}", ratio, f"{cosine:.4f}")
