"""The parts of `gpu`. Each runs in a process of its own, and yields its results as it gets them."""

import os
import platform
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from benchmarks.gpu.time_budget import LeftOut
from benchmarks.shared.random_models import SHAPES, save_random, traced, weight_bytes
from fleetwing import LLM, Result, SamplingParams, system
from fleetwing.backends import open_device
from fleetwing.backends.cuda import self_check
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.profiling import bandwidth
from fleetwing.backends.cuda.runner import CUDARunner
from fleetwing.backends.cuda.self_check import probes, selection
from fleetwing.backends.cuda.self_check.checkpoint import STORED_KINDS, Storage
from fleetwing.backends.cuda.self_check.trial import try_probes
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest, Step
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import Embed, Experts
from fleetwing.models import Model, load_model

TOLERANCE = 0.25  # in a log-probability; docs/gpu.md
CHECKED_LAYERS, CHECKED_HYBRID_LAYERS = 2, 4  # Qwen3.5's first attention is in its fourth.
CHECKED_ROWS = 8
NEIGHBOURS = 16  # With so many more, a batch that decodes takes other tiles than one row.
ENOUGH_SECONDS = 3  # of repeats of one measurement


class Check(NamedTuple):
    name: str
    has_passed: bool
    detail: str


class Speed(NamedTuple):
    layers: str
    batch: int
    prefill: float  # tokens a second
    decode: float
    step_bytes: float = 0  # that one step of decoding must read


def open_gpu() -> CUDADevice:
    os.environ["FLEETWING_GPU_CHECK"] = "off"  # A GPU that fails it is still measured.
    return open_device(EngineConfig(device="cuda"))


def machine(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the versions first, which are wanted most when the GPU does not open."""
    try:
        peer = version("transformers")
    except PackageNotFoundError:
        peer = "none"
    yield {
        "Host": f"{platform.system()} {platform.machine()}, {system.usable_cpus()} cores, "
        f"{system.available_memory() / 1e9:.0f} GB free, Python {platform.python_version()}",
        "Versions": f"Fleetwing {version('fleetwing')} (kernels {self_check.source_digest()[:8]}), "
        f"PyTorch {torch.__version__}, Triton {triton.__version__}, transformers {peer}",
        "Driver": system.nvidia_driver(),
    }
    gpu = open_gpu()
    free, shared = gpu.free(), ", shared with the host" * gpu.is_shared
    yield {
        "GPU": f"{gpu.name}, {gpu.kernels[1]}, {gpu.processors} processors, {free / 1e9:.1f} GB free{shared}"
    }
    # A check of answers takes up to 5 GB of the GPU, and 8 GB of the host for the reference's weights.
    jobs = min(
        system.usable_cpus() // 2, free // 6e9, system.available_memory() // (9e9 + 6e9 * gpu.is_shared)
    )
    yield {"jobs": int(min(jobs, shutil.disk_usage(folder).free // 5e9)), "bandwidth": bandwidth(gpu)}


def _as_checks(wanted: list[probes.OpProbe], verdicts: Iterable[tuple[str, str]]) -> Iterator[Check]:
    left = len(wanted)
    for probe, (outcome, detail) in zip(wanted, verdicts, strict=False):
        left -= 1
        yield Check(str(probe), outcome == "passed", detail)
    if left:
        raise LeftOut(f"{left} probes came after an error")


def first_self_check(name: str, folder: Path) -> Iterator[Check]:
    """What a first start with this model runs, whatever is remembered. It renews those verdicts."""
    wanted = selection.probes_for(traced(name, folder, CHECKED_HYBRID_LAYERS), "none", "fp16")
    yield from _as_checks(wanted, self_check.check_afresh(open_gpu(), wanted).values())


def other_probes(names: list[str], folder: Path) -> list[probes.OpProbe]:
    """The probes of these models, and of every format."""
    models = [traced(name, folder, CHECKED_HYBRID_LAYERS) for name in names]
    found = [probe for model in models for probe in selection.probes_for(model, "none", "fp16")]
    stored = [Storage("F16"), Storage("F32"), *STORED_KINDS]
    found += [probes.ProductProbe(quantization=each) for each in ("int8", "int4")]
    found += [probes.AttentionProbe(128, 4, each, 64) for each in ("int8", "fp8", "int4")]
    found += [probes.ExpertsProbe(quantization="int4"), probes.ExpertsProbe(Storage("BF16", "MXFP4"))]
    found += [probes.RecurrenceProbe("Mamba2", 128, 64), probes.ProductProbe(adapter=True)]
    return list(dict.fromkeys([*found, *map(probes.ProductProbe, stored)]))


def wider_self_check(names: list[str], folder: Path) -> Iterator[Check]:
    wanted = other_probes(names, folder)
    yield from _as_checks(wanted, try_probes(open_gpu(), wanted))


def saved_to_fit(name: str, folder: Path, most_layers: int, *, is_checked: bool = False) -> tuple[Path, str]:
    """Saves as many layers as the GPU and the disk hold. Gives the model's folder, and says how many."""
    gpu, least = open_gpu(), min(checked_layers(name), SHAPES[name]["num_hidden_layers"])
    os.environ["FLEETWING_CACHE"] = str(folder / "cache")
    # The rest is for the KV cache and scratch. In shared memory, the file and the fp32 pieces take room too.
    room = min(gpu.free() * (0.4 if gpu.is_shared else 0.75), shutil.disk_usage(folder).free * 0.8)
    if is_checked:  # The reference holds the weights in fp32.
        room = min(room, system.available_memory() / (4 if gpu.is_shared else 2.5))
    whole = SHAPES[name]["num_hidden_layers"]
    for layers in range(min(whole, max(most_layers, least)), least - 1, -1):
        if (size := weight_bytes(model := traced(name, folder / "model", layers))) <= room:
            save_random(model)
            return folder / "model", f"{layers} of {whole}"
    raise LeftOut(
        f"{least} layers take {size / 1e9:.1f} GB, and memory or the disk has room for {room / 1e9:.1f}"
    )


def checked_layers(name: str) -> int:
    return (
        CHECKED_HYBRID_LAYERS
        if SHAPES[name]["model_type"].startswith(("qwen3_5", "lfm2"))
        else CHECKED_LAYERS
    )


def answers(name: str, quantization: str, sizes: Namespace, folder: Path) -> Iterator[Check]:
    """A few layers of the model, against themselves and, if they are not rounded, against the reference."""
    saved, _ = saved_to_fit(name, folder, 0, is_checked=quantization == "none")
    yield from _same_bits(saved, quantization, sizes)
    if quantization == "none":
        difference = _difference_from_reference(load_model(saved), sizes.prompt_tokens)
        detail = f"log-probabilities within {difference:.3f}, of {TOLERANCE} allowed"
        yield Check("reference", difference < TOLERANCE, detail)


def _same_bits(saved: Path, quantization: str, sizes: Namespace) -> Iterator[Check]:
    random, long, vocab_size = np.random.default_rng(0), sizes.prompt_tokens, load_model(saved).vocab_size
    lengths = [long + long // 6, long // 3 + 1, *[3] * min(NEIGHBOURS, max(sizes.batch_sizes) - 1)]
    prompts = [random.integers(0, vocab_size, length).tolist() for length in lengths]
    new = min(sizes.new_tokens, 16)
    params = SamplingParams(max_tokens=new, temperature=1.0, seed=1, logprobs=1, ignore_eos=True)
    formats = {"quantization": quantization, "kv_dtype": "fp16" if quantization == "none" else quantization}
    options = {"device": "cuda", "speculation": "off", "max_model_len": max(lengths) + 2 * new + 2, **formats}
    options["max_batch_size"] = len(prompts)

    def bits(results: list[Result]) -> list[Any]:
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])
        return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results[:2]]

    def same(name: str, results: list[Result], expected: list[Any]) -> Check:
        is_same = bits(results) == expected
        return Check(name, is_same, "bit-identical" if is_same else "an answer differs from itself alone")

    with LLM(saved, prefix_caching=False, **options) as llm:
        alone = bits([llm.generate([prompt], params)[0] for prompt in prompts[:2]])
        yield same("batch", llm.generate(prompts, params), alone)
        next_turn = [[*prompts[0], *alone[0][0], 1]]  # It finds a recurrent state too.
        cold = bits(llm.generate(next_turn, params))
    with LLM(saved, max_step_tokens=max(long // 5, len(prompts)), **options) as llm:
        yield same("chunks", llm.generate(prompts[:2], params), alone)
        warm = llm.generate(next_turn, params)
        is_hit = warm[0].num_cached_tokens > 0
        yield same("cache hit", warm, cold) if is_hit else Check("cache hit", False, "nothing was reused")


def _difference_from_reference(model: Model, tokens: int) -> float:
    """The largest in any log-probability, over a prompt and then single tokens, which graphs replay."""
    lone_rows = min(tokens, CHECKED_ROWS) - 1
    ids = np.random.default_rng(0).integers(0, model.vocab_size, tokens + lone_rows).tolist()
    table, results = list(range(len(ids) // BLOCK_TOKENS + 1)), []
    spans = [(0, tokens), *((at, at + 1) for at in range(tokens, len(ids)))]
    tables = [[table]] * len(model.program.cache_groups)
    steps = [Step(ids[a:b], [0, b - a], [b], tables, [SampleRequest(b - a - 1)]) for a, b in spans]
    for runner in open_gpu().open(model, EngineConfig(max_step_tokens=tokens)), ReferenceRunner(model):
        with closing(runner):
            runner.store.allocate([len(table)] * len(tables))
            results.append(torch.tensor(np.concatenate([*map(runner.logits, steps)])).log_softmax(-1))
    by_row = (results[0] - results[1]).abs().amax(1)
    # In bf16 a few rows may choose another of two experts that are nearly tied.
    return (by_row.median() if model.program.ops_of(Experts) else by_row.max()).item()


def _seconds(work: Callable[[], object], rounds: int) -> float:
    """The median, after a round that compiles and records whatever the work needs."""
    times = []
    while len(times) < 2 or (len(times) <= rounds and sum(times[1:]) < ENOUGH_SECONDS):
        started = perf_counter()
        work()
        times.append(perf_counter() - started)
    return median(times[1:])


def _rates(
    generate: Callable[[list[list[int]], int], None], vocab_size: int, batch: int, sizes: Namespace
) -> tuple[float, float]:
    """Tokens a second in prefill, and in decoding. That is an answer's time less that of its first token."""
    random, rounds, new = np.random.default_rng(batch), sizes.rounds, sizes.new_tokens

    def prompts() -> list[list[int]]:
        return random.integers(0, vocab_size, (batch, sizes.prompt_tokens)).tolist()

    prefill, same = _seconds(lambda: generate(prompts(), 1), rounds), prompts()
    first, whole = (_seconds(lambda count=count: generate(same, count), rounds) for count in (1, 1 + new))
    return batch * sizes.prompt_tokens / prefill, batch * new / (whole - first)


def our_speed(
    name: str, quantization: str, most_layers: int, sizes: Namespace, folder: Path
) -> Iterator[Speed]:
    saved, layers = saved_to_fit(name, folder, most_layers)
    limits = {
        "max_model_len": sizes.prompt_tokens + sizes.new_tokens + 2,
        "max_batch_size": max(sizes.batch_sizes),
    }
    with LLM(saved, device="cuda", quantization=quantization, speculation="off", **limits) as llm:

        def generate(prompts: list[list[int]], count: int) -> None:
            results = llm.generate(prompts, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
            if short := [each for each in results if each.error or len(each.outputs[0].token_ids) < count]:
                raise RuntimeError(short[0].error or "an answer ended early")

        for batch in sizes.batch_sizes:
            read = _step_bytes(llm._runtime.engine.runner, batch, sizes.prompt_tokens + sizes.new_tokens / 2)
            yield Speed(layers, batch, *_rates(generate, SHAPES[name]["vocab_size"], batch, sizes), read)


def _step_bytes(runner: CUDARunner, batch: int, context: float) -> float:
    """The weights that a step reads, and its cache. A state is read, and written again."""
    program, matrices = runner.program, runner.resources.weights.matrices
    unread = sum(
        matrices[op.table,].nbytes for op in program.ops_of(Embed) if (op.table,) != program.head.weights
    )
    for op in program.ops_of(Experts):
        unread += (matrices[op.ups].nbytes + matrices[op.downs].nbytes) * (1 - op.share_read(batch))
    groups = runner.store.groups
    cached = sum(each.block_bytes * (2 if each.is_recurrent else context / BLOCK_TOKENS) for each in groups)
    return runner.weight_bytes - unread + batch * cached


def transformers_speed(name: str, sizes: Namespace, folder: Path) -> Iterator[Speed]:
    if not find_spec("transformers"):
        raise LeftOut("it is not installed")
    import transformers

    place = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(max_position_embeddings=32768, **SHAPES[name])
    with torch.device(place):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], count: int) -> None:
        ids, lengths = torch.tensor(prompts, device=place), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        ).cpu()

    for batch in sizes.batch_sizes:
        layers = f"{config.num_hidden_layers} of {config.num_hidden_layers}"
        yield Speed(layers, batch, *_rates(generate, config.vocab_size, batch, sizes))
