"""`fleetwing bench`"""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from fleetwing import system
from fleetwing.cli import display
from fleetwing.cli.flags import (
    MEASURED_DEVICE,
    Debug,
    JsonPath,
    ModelName,
    Overwrite,
    listed,
    with_engine_flags_for,
)
from fleetwing.cli.launch import log
from fleetwing.config import DEFAULT_MODEL, EngineConfig
from fleetwing.errors import ConfigError

if TYPE_CHECKING:
    from fleetwing.measure.speed import OpSpeed, Speed, SpeedReport

_FORMAT, _VERSION = "fleetwing-bench", 1
_MOST_STREAMS = 256


@with_engine_flags_for("revision", "vocab_map", "quantization", "kv_dtype", "threads", device=MEASURED_DEVICE)
def bench(
    model: ModelName = DEFAULT_MODEL,
    seconds: Annotated[
        int, typer.Option(min=0, metavar="N", help="About how long to measure; always one round at least.")
    ] = 20,
    prompt_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Length of the prefill.")] = 512,
    context_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Context of the long decode.", show_default="4096")
    ] = None,
    batch_sizes: Annotated[
        list[str] | None,
        typer.Option(metavar="N[,N...]", help="Streams to decode at once.", show_default="2,4,8,16"),
    ] = None,
    json_path: JsonPath = None,
    overwrite: Overwrite = False,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Measure speed on this machine's CPU, or with --device cuda its GPU, against the best that it allows."""
    if EngineConfig.resolve(**engine).device == "auto":
        engine["device"] = "cpu"
        if system.has_nvidia_gpu():
            log.warning("This times the CPU. For the GPU, add --device cuda")
    sizes = [_batch_size(text) for text in listed(batch_sizes or ["2,4,8,16"])]
    output = None if json_path is None else display.JsonReport(json_path, _FORMAT, _VERSION, overwrite)

    from fleetwing.measure.speed import benchmark

    result = benchmark(
        model,
        engine,
        prompt_tokens=prompt_tokens,
        context_tokens=context_tokens,
        batch_sizes=sizes,
        seconds=seconds,
    )
    _print(model, result, display.console_beside(output))
    if output:
        output.save({"model": model, **dataclasses.asdict(result)})
    return 0


def _batch_size(text: str) -> int:
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= _MOST_STREAMS):
        raise ConfigError(f"--batch-sizes must list integers from 1 to {_MOST_STREAMS}, not {text[:20]!r}")
    return int(text)


def _print(model: str, result: "SpeedReport", out: TextIO) -> None:
    settings = ", ".join(f"{name}={value}" for name, value in result.settings.items())
    print(f"{model}: {result.weight_bytes / 1e6:,.0f} MB, {settings}", file=out)
    rates = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in result.multiply_adds_per_second.items())
    print(f"Ceilings: memory {result.memory_bytes_per_second / 1e9:,.1f} GB/s; GMAC/s {rates}", file=out)

    rounds = len(result.workloads[0].rounds_tokens_per_second)
    heading = [f"Median of {rounds}", "Tokens/s", "Range", "Ceiling", "Share", "Bound by", "In Python"]
    display.print_table([heading, *map(_row, result.workloads)], out)

    shown = [*result.workloads[:3], *result.workloads[3:][-1:]]  # Of the batches, only the largest.
    by_op = zip(*(speed.ops for speed in shown), strict=True)
    rows = [[ops[0].op, *map(_op_cell, ops)] for ops in by_op]
    if rows:  # A GPU runs a step as one graph, whose ops have no times of their own.
        display.print_table([["ms, share of ceiling", *map(_label, shown)], *rows], out)


def _label(speed: "Speed") -> str:
    if speed.name == "prefill":
        return f"Prefill {speed.context_tokens}"
    return f"Decode {speed.streams} x {speed.context_tokens}"


def _row(speed: "Speed") -> list[str]:
    return [
        _label(speed),
        f"{speed.tokens_per_second:,.1f}",
        f"{min(speed.rounds_tokens_per_second):,.0f}-{max(speed.rounds_tokens_per_second):,.0f}",
        f"{speed.ceiling_tokens_per_second:,.1f}",
        f"{speed.share_of_ceiling:.0%}",
        speed.bound_by,
        f"{speed.python_share:.1%}",
    ]


def _op_cell(op: "OpSpeed") -> str:
    share = "" if op.share_of_ceiling is None else f"{op.share_of_ceiling:.0%}"
    return f"{1000 * op.seconds:,.2f} {share:>4}"
