"""`fleetwing fit`"""

import dataclasses
import textwrap
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from fleetwing import system
from fleetwing.cli import display
from fleetwing.cli.flags import MEASURED_DEVICE, Debug, JsonPath, Overwrite, with_engine_flags_for
from fleetwing.cli.launch import log
from fleetwing.cli.wording import as_flags
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, ModelError

if TYPE_CHECKING:
    from fleetwing.measure.fit import FitReport, FormatFit

_FORMAT, _VERSION = "fleetwing-fit", 1
_USES = {"chat": "chats", "complete": "completes text", "images": "reads images"}
_USES |= {"embed": "embeds text", "rerank": "reranks documents"}


@with_engine_flags_for(
    *("quantization", "threads", "memory", "max_model_len", "revision", "max_image_tokens"),
    *("max_step_tokens", "kv_dtype", "kv_cache_tokens", "attention_window", "sink_tokens"),
    device=MEASURED_DEVICE,
)
def fit(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="Hugging Face id, ID:QUANT, folder, GGUF file, or a name that list shows."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="ID|PATH", help="The same as MODEL.")
    ] = None,
    json_path: JsonPath = None,
    overwrite: Overwrite = False,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Say whether a model runs here, and how fast, before you download it."""
    if (name is None) == (model is None):
        raise ConfigError("Name one model, as in: fleetwing fit HuggingFaceTB/SmolLM2-1.7B-Instruct")
    name, config = name or model or "", EngineConfig.resolve(**engine)
    if config.device == "auto":
        config = dataclasses.replace(config, device="cpu")
        if system.has_nvidia_gpu():
            log.warning("These figures are for the CPU. For the GPU, add --device cuda")
    output = None if json_path is None else display.JsonReport(json_path, _FORMAT, _VERSION, overwrite)

    from fleetwing.measure.fit import estimate_fit

    try:
        report = estimate_fit(name, config)
    except ModelError as error:
        if output:
            output.save({"model": name, "runs": False, "problem": str(error), "formats": []})
        raise
    runs = not all(each.problem for each in report.formats)
    _print(name, runs, report, display.console_beside(output))
    if output:
        problem = None if runs else "No format fits this machine"
        output.save({"model": name, "runs": runs, "problem": problem, **dataclasses.asdict(report)})
    return int(not runs)


def _print(name: str, runs: bool, report: "FitReport", out: TextIO) -> None:
    def say(text: str, indent: str = "") -> None:
        lines = textwrap.wrap(
            text, 79, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        print(*lines, sep="\n", file=out)

    on_gpu, writes = report.settings["device"] == "cuda", bool({"chat", "complete"} & {*report.uses})
    does = " and ".join(_USES[use] for use in report.uses)
    verdict = "is supported" if on_gpu else "runs here"
    if runs and any(each.problem for each in report.formats if each.is_default):
        verdict += ", but not in its default format"
    say(f"{name} {verdict if runs else 'is supported, but no format of it fits here'}. It {does}.")
    settings = ", ".join(f"{key}={value}" for key, value in report.settings.items())
    say(f"{_size(report.available_memory_bytes)} of memory available; {settings}")

    heading = ["Format", "Download", "Packed", "Memory", "Context"]
    heading += ["Reply/s", "Prompt/s"] if writes else ["Tokens/s"]
    heading = ["Format", "Download", "Weights, at least"] if on_gpu else heading
    rows = [_row(each, writes)[: len(heading)] for each in report.formats]
    display.print_table(
        [[*heading, ""], *([*row, _mark(each)] for row, each in zip(rows, report.formats, strict=True))], out
    )
    print(file=out)
    for note in _legend(report, on_gpu, writes):
        say(note)
    remarks: dict[str, list[str]] = {}
    for each in report.formats:
        for remark in _remarks(each):
            remarks.setdefault(remark, []).append(each.name)
    for remark, names in remarks.items():
        say(f"{', '.join(names)}: {as_flags(remark).rstrip('.')}.", "  ")


def _row(each: "FormatFit", writes: bool) -> list[str]:
    speeds = [each.decode_tokens_per_second] * writes + [each.prefill_tokens_per_second]
    return [
        each.name + " *" * each.is_default,
        *map(_size, (each.download_bytes, each.weight_bytes, each.memory_bytes)),
        f"{each.longest_context:,}" if each.longest_context else "-",
        *map(_speed, speeds),
    ]


def _mark(each: "FormatFit") -> str:
    return "" if not each.problem else "no room" if each.weight_bytes else "cannot run"


def _legend(report: "FitReport", on_gpu: bool, writes: bool) -> list[str]:
    notes = ["* is the default."] if any(each.is_default for each in report.formats) else []
    if on_gpu:
        return [
            *notes,
            "A GPU's context and speed show only once it has the weights: use bench --device cuda.",
        ]
    tokens = max(each.memory_tokens or 0 for each in report.formats)
    held = f"with {tokens:,} tokens cached" if writes else f"for texts of {tokens:,} tokens"
    notes.append(f"Packed weights are kept on disk beside the download. Memory is the process's peak {held}.")
    notes.append("Context is the longest that fits.")
    notes.append("Speeds are tokens a second" + ", for one stream with no speculation" * writes + ".")
    return [" ".join(notes)]


def _remarks(each: "FormatFit") -> list[str]:
    remarks = [each.problem, *each.warnings] if each.problem else [*each.warnings]
    if each.default_context != each.longest_context:
        remarks.append(f"The context is {each.default_context:,} unless max_model_len asks for more")
    return remarks


def _size(count: int | None) -> str:
    return display.short_size(count) if count else "-"


def _speed(rate: float | None) -> str:
    """Two digits are all that an estimate has."""
    return "-" if rate is None else f"{float(f'{rate:.2g}'):,.{1 if rate < 10 else 0}f}"
