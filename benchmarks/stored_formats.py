"""Size and speed of quantized checkpoints with their stored values, against the first format.

The checkpoints are the model rounded to the nearest level, which is enough for timing.
"""

import argparse
import itertools
import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from support.quantized_models import awq, fp8_blocks, gptq, int8_channels, nvfp4, save_quantized, smoothed

from benchmarks.shared.decoding import against_first, decode_rate
from benchmarks.shared.options import add_common
from benchmarks.shared.report import Table, note
from benchmarks.shared.turns import take_turns
from benchmarks.shared.workloads import ROWS
from fleetwing import LLM, SamplingParams
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.models import load_model
from fleetwing.sources import open_source

TOOLS = {"awq": awq(), "gptq-32-reordered": gptq(32, desc_act=True), "fp8": fp8_blocks()}
TOOLS |= {"nvfp4": nvfp4(), "smoothquant": smoothed(int8_channels())}
CHAT = [{"role": "user", "content": "Why do bridges have expansion joints?"}]
seeds = itertools.count(1)


def prefill_rate(llm: LLM) -> float:
    [prompt] = ROWS["prefill"].prompts(next(seeds))
    started = perf_counter()
    llm.generate([prompt], SamplingParams(max_tokens=1))
    return len(prompt) / (perf_counter() - started)


def largest_difference(llm: LLM, source: Path, values: dict[str, np.ndarray]) -> float:
    """From `transformers` in fp32 on the same values, over the log-probabilities of a chat's tokens."""
    import torch
    import transformers

    [result] = llm.chat([CHAT], SamplingParams(max_tokens=200, seed=0, logprobs=0, prompt_logprobs=0))
    ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    oracle.load_state_dict(
        {k: torch.from_numpy(v.astype(np.float32)) for k, v in values.items()}, strict=False
    )
    with torch.inference_mode():
        expected = oracle(ids[:, :-1]).logits[0].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()
    return float(np.abs(expected - (result.prompt_logprobs[1:] + result.outputs[0].logprobs)).max())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=3)
    usual = ["none", "int8", "awq", "nvfp4", "smoothquant", "fp8"]
    parser.add_argument("--formats", nargs="+", choices=["none", "int8", "int4", *TOOLS], default=usual)
    parser.add_argument("--check", action="store_true", help="also compare with transformers")


def main(arguments: argparse.Namespace) -> None:
    source, engines, sizes = open_source(arguments.model).path, {}, {}
    options = {"threads": arguments.threads, "kv_cache_tokens": 4096, "speculation": "off"}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["FLEETWING_CACHE"] = str(scratch / "cache")
        for name in arguments.formats:
            folder, quantization = (scratch / name, "none") if name in TOOLS else (source, name)
            values = save_quantized(source, folder, TOOLS[name]) if name in TOOLS else None
            engines[name] = llm = stack.enter_context(LLM(folder, quantization=quantization, **options))
            sizes[name] = WeightLayout(load_model(folder), quantization, CPUDevice().instruction_set).size
            if values and arguments.check:
                note(f"{name}: within {largest_difference(llm, source, values):.4f} of transformers")
        measures = {
            "One stream": partial(decode_rate, row=ROWS["decode"]),
            "16 streams": partial(decode_rate, row=ROWS["streams"]),
            "Prefill": prefill_rate,
        }
        columns = []
        for title, measure in measures.items():
            runs = {name: partial(measure, llm) for name, llm in engines.items()}
            columns.append(against_first(take_turns(title, runs, arguments.rounds, warm_up=True)))
    table = Table("Format", "Size, MB:", *(f"{title}:" for title in measures))
    for name, size in sizes.items():
        table.add(name, f"{size / 1e6:.0f}", *(column[name] for column in columns))
