"""The error of our weight formats and of llama.cpp's, as KL from `transformers` in fp32.

The text is scored as by `fleetwing eval`. Each short prompt goes into the model's template, and the
reference's own answer is scored, from its first token on. The reference's predictions are kept in $PEER_DIR.

With --same-file, both engines run each GGUF format's file, and the reference has that file's own weights,
dequantized by `transformers`. What is left is the error that an engine's arithmetic adds.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from benchmarks.shared.options import add_common
from benchmarks.shared.peers import PEER_DIR, gguf, llama_api, our_model, quantized, size_of
from benchmarks.shared.prompts import add_prompts, as_chat, read_prompts
from benchmarks.shared.report import Table
from fleetwing.backends import open_device
from fleetwing.backends.cpu.lowering import LOGIT_ROWS
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest
from fleetwing.config import EngineConfig
from fleetwing.engine.media import prompt_steps
from fleetwing.models import load_model
from fleetwing.quantization import RECIPES

CHUNKS, CHUNK_TOKENS = 8, 512
LONGEST_PROMPT, ANSWER_TOKENS = 300, 48  # in characters, and in tokens
GGUF_FORMATS = ("Q8_0", "Q4_K_M", "Q4_0")


class Passage(NamedTuple):
    """Some tokens, of which the predictions from position `first` on are scored."""

    kind: str
    ids: list[int]
    first: int


Predict = Callable[[Passage], np.ndarray]  # gives a row of logits for each scored position


def reference(name: str, text: str, prompts: list[str]) -> tuple[list[Passage], np.ndarray]:
    """The passages, and the reference's log-probabilities for them all, end to end."""
    stem = f"{size_of(name)}-{xxhash.xxh3_64_hexdigest(json.dumps([text, prompts]).encode())}"
    passages_file, logprobs_file = PEER_DIR / f"{stem}.json", PEER_DIR / f"{stem}.npy"
    if not passages_file.exists():
        passages, logprobs = zip(*_run_transformers(name, None, text, prompts), strict=True)
        np.save(logprobs_file, np.concatenate(logprobs))
        passages_file.write_text(json.dumps(passages))
    return [Passage(*each) for each in json.loads(passages_file.read_text())], np.load(logprobs_file, "r")


def _run_transformers(
    name: str, file: Path | None, text: str, prompts: list[str]
) -> Iterator[tuple[Passage, np.ndarray]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    folder, options = (file.parent, {"gguf_file": file.name}) if file else (name, {})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    ids = tokenizer.encode(text)
    for start in range(0, CHUNKS * CHUNK_TOKENS, CHUNK_TOKENS):
        passage = Passage("text", ids[start : start + CHUNK_TOKENS - 1], CHUNK_TOKENS // 2)
        logits = model(torch.tensor([passage.ids]), logits_to_keep=len(passage.ids) - passage.first).logits
        yield passage, logits[0].log_softmax(1).numpy()

    chats = [as_chat(prompt) for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    done = model.generate(
        **batch,
        do_sample=False,
        max_new_tokens=ANSWER_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for row, logits in enumerate(torch.stack(done.logits, dim=1)):
        prompt = batch["input_ids"][row][batch["attention_mask"][row] == 1].tolist()
        answer = [*done.sequences[row, -len(logits) : -1].tolist(), tokenizer.eos_token_id]
        answer = answer[: answer.index(tokenizer.eos_token_id)]
        passage = Passage("chats", prompt + answer, len(prompt) - 1)
        yield passage, logits[: len(answer) + 1].log_softmax(1).numpy()


def fleetwing(name: str, format: str, threads: int) -> tuple[int, Predict]:
    model, quantization = our_model(name, format)
    config = EngineConfig(device="cpu", threads=threads, quantization=quantization)
    runner = open_device(config).open(load_model(model), config)
    runner.store.allocate([CHUNK_TOKENS // BLOCK_TOKENS])

    def predict(passage: Passage) -> np.ndarray:
        cuts = [0, *range(passage.first, len(passage.ids), LOGIT_ROWS), len(passage.ids)]
        steps, logits = iter(prompt_steps(runner, passage.ids, (), cuts)), []
        runner.step(next(steps))
        for (start, end), step in zip(pairwise(cuts[1:]), steps, strict=True):
            step.samples = [SampleRequest(row) for row in range(end - start)]
            logits.append(runner.logits(step))
        return np.concatenate(logits)

    return runner.weight_bytes, predict


def llama_cpp(name: str, format: str, threads: int) -> tuple[int, Predict]:
    api = llama_api()
    model = api.llama_model_load_from_file(bytes(gguf(name, format)), api.llama_model_default_params())
    params = api.llama_context_default_params()
    params.n_ctx, params.n_threads_batch = CHUNK_TOKENS, threads
    context, batch = api.llama_init_from_model(model, params), api.llama_batch_init(CHUNK_TOKENS, 0, 1)
    vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def predict(passage: Passage) -> np.ndarray:
        api.llama_memory_clear(api.llama_get_memory(context), False)
        batch.n_tokens = len(passage.ids)
        for at, token in enumerate(passage.ids):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, at, 1, 0
            batch.logits[at] = at >= passage.first
        assert api.llama_decode(context, batch) == 0
        shape = len(passage.ids) - passage.first, vocab_size
        return np.ctypeslib.as_array(api.llama_get_logits(context), shape)

    return api.llama_model_size(model), predict


def score(predict: Predict, passages: Sequence[Passage], expected: np.ndarray) -> Iterator[str]:
    """For each kind of passage, the mean KL and how often the top token is the reference's."""
    from scipy.special import log_softmax

    kinds: dict[str, list[np.ndarray]] = {}
    for passage in passages:
        own = log_softmax(predict(passage), axis=1)
        theirs, expected = expected[: len(own)], expected[len(own) :]
        divergences = (np.exp(theirs) * (theirs - own)).sum(axis=1, dtype=np.float64)
        kinds.setdefault(passage.kind, []).append(np.c_[divergences, own.argmax(1) == theirs.argmax(1)])
    for rows in kinds.values():
        divergences, agreements = np.concatenate(rows).T
        error = divergences.std() / np.sqrt(len(divergences))
        yield from (f"{divergences.mean():.4f} ± {error:.4f}", f"{agreements.mean():.1%}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path)
    add_prompts(parser)
    add_common(parser, model="360M")
    parser.add_argument("--formats", nargs="+", help="ours, such as int8, and llama-quantize's, such as Q8_0")
    parser.add_argument("--same-file", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    name, text = arguments.model, arguments.text.read_text(encoding="utf-8")
    prompts = [each["prompt"] for each in read_prompts(arguments) if len(each["prompt"]) <= LONGEST_PROMPT]
    table = Table("Weights", "MB:", "Text:", "Same top token:", "Chats:", "Same top token:")
    for format in arguments.formats or (GGUF_FORMATS if arguments.same_file else [*RECIPES, *GGUF_FORMATS]):
        file = None if format in RECIPES else quantized(name, format)
        engines = {f"llama.cpp {format}": llama_cpp} if file else {format: fleetwing}
        if file and arguments.same_file:
            passages, logprobs = zip(*_run_transformers(name, file, text, prompts), strict=True)
            engines, expected = {f"Fleetwing {format}": fleetwing} | engines, np.concatenate(logprobs)
        else:
            passages, expected = reference(name, text, prompts)
        for title, engine in engines.items():
            weight_bytes, predict = engine(name, format, arguments.threads)
            table.add(title, f"{weight_bytes / 1e6:,.0f}", *score(predict, passages, expected))
