"""All that needs an NVIDIA GPU, within eight minutes: the self-check, bit-identity, and speed.

    python -m benchmarks gpu > report.md

It needs the `cuda` extra, and `transformers` to compare with that. It needs no network: the weights are
random, in the shapes of real models, with as many layers as the GPU and the temporary folder (TMPDIR) hold.
The parts run in order of importance, and the report names those that the time did not reach. It holds no path
or host name. The exit status is 1 if a check or a part failed.
"""

import argparse
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from benchmarks.gpu.time_budget import Part, run_parts
from benchmarks.shared.options import positive
from benchmarks.shared.report import table_lines

SMALL, LARGE, EXPERTS, HYBRID = "Qwen3-0.6B", "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3.5-0.8B"
BANDWIDTH_TARGET, RATIO_TARGET = 0.8, 5  # at a batch of one, for the large model and for the small
FEW_LAYERS = 4  # of the models that would take minutes to write or to quantize whole
_CLOSING_SECONDS = 10  # to end the last part, and delete its files
_LONGEST_REASON = 300

Cells = tuple[object, ...]


def speed_name(name: str, quantization: str) -> str:
    return f"Speed: {name}, {'bf16' if quantization == 'none' else quantization}"


def plan(arguments: argparse.Namespace) -> tuple[Part, list[Part]]:
    """The parts, from the most important."""
    from benchmarks.gpu import parts

    names, formats = arguments.models, arguments.quantization
    rounded = [(name, each) for name in names for each in formats if each != "none"]
    cases = [(name, "none") for name in names if "none" in formats] + rounded
    planned = [Part("Self-check: first start", partial(parts.first_self_check, names[0]), 100)]
    last = []
    for name, quantization in cases:
        speed, is_plain = speed_name(name, quantization), quantization == "none"
        own = planned if is_plain or name == names[0] else last
        if own is planned:
            own.append(
                Part(
                    speed.replace("Speed", "Answers"),
                    partial(parts.answers, name, quantization, arguments),
                    130,
                )
            )
        layers = FEW_LAYERS if name == EXPERTS or (name == LARGE and not is_plain) else sys.maxsize
        seconds = 200 if (name, quantization) == (LARGE, "none") else 100
        own.append(
            Part(speed, partial(parts.our_speed, name, quantization, layers, arguments), seconds, True)
        )
        if (name, quantization) == (SMALL, "none"):
            own.append(
                Part(
                    speed_name(name, "transformers"),
                    partial(parts.transformers_speed, name, arguments),
                    60,
                    True,
                )
            )
    wider = Part("Self-check: other ops and formats", partial(parts.wider_self_check, names), 130)
    return Part("Machine", parts.machine, 60, True), [*planned, wider, *last]


def public(text: str) -> str:
    """A message on one line, without the paths and the host name that it may hold."""
    folders = {os.path.expanduser("~"), tempfile.gettempdir(), str(Path.cwd()), sys.prefix}  # noqa: PTH111
    for folder in sorted((each for each in folders if len(each) > 1), key=len, reverse=True):
        text = text.replace(folder, "/folder")  # These may have spaces, where the pattern would stop.
    text = re.sub(r"""(?<![\w/])[~.]*/[^\s'":,)]+""", "<path>", text)
    for name in filter(None, (socket.gethostname(), socket.gethostname().partition(".")[0])):
        text = re.sub(rf"\b{re.escape(name)}\b", "<host>", text)
    return " ".join(text.split()).replace("|", "/")[:_LONGEST_REASON]


def table(header: Sequence[str], rows: list[Cells]) -> str:
    return "\n".join(table_lines(header, rows)) if rows else "None ran."


def failures(part: Part) -> list[Any]:
    return [each for each in part.results if not part.is_timed and not each.has_passed]


def check_rows(parts: list[Part]) -> Iterator[Cells]:
    for part in (each for each in parts if not each.is_timed and each.results):
        passed = [each for each in part.results if each.has_passed]
        if passed and part.name.startswith("Self-check"):
            yield part.name, "passed", f"{len(passed)} probes in {part.seconds:.0f} s"
        elif passed:
            yield part.name, "passed", "; ".join(f"{each.name}: {each.detail}" for each in passed)
        for each in failures(part):
            yield part.name, "FAILED", f"{each.name}: {public(each.detail)}"


def share_of(speed: Any, bandwidth: float) -> float:
    return speed.decode / speed.batch * speed.step_bytes / bandwidth


def speed_rows(parts: list[Part], bandwidth: float) -> Iterator[Cells]:
    for part in (each for each in parts if each.is_timed):
        for each in part.results:
            share = f"{share_of(each, bandwidth):.0%}" if each.step_bytes else ""
            rates = f"{each.prefill:,.0f}", f"{each.decode:,.0f}"
            yield part.name.removeprefix("Speed: "), each.layers, each.batch, *rates, share


def target_rows(parts: list[Part], bandwidth: float) -> Iterator[Cells]:
    alone = {part.name: each for part in parts if part.is_timed for each in part.results if each.batch == 1}
    cases = (LARGE, "none"), (SMALL, "none"), (SMALL, "transformers")
    large, small, peer = (alone.get(speed_name(*case)) for case in cases)

    def judged(value: float | None, target: float, shown: str) -> tuple[str, str]:
        return (
            ("not measured", "")
            if value is None
            else (shown.format(value), "met" if value >= target else "MISSED")
        )

    share = large and share_of(large, bandwidth)
    ratio = small.decode / peer.decode if small and peer and small.layers == peer.layers else None
    layers = f", with {large.layers} layers" if large else ""
    yield (
        f"{LARGE} decodes at {BANDWIDTH_TARGET:.0%} of bandwidth{layers}",
        *judged(share, BANDWIDTH_TARGET, "{:.1%}"),
    )
    yield f"{SMALL} decodes at {RATIO_TARGET}x transformers", *judged(ratio, RATIO_TARGET, "{:.2f}x")


def report(machine: Part, parts: list[Part], arguments: argparse.Namespace, seconds: float) -> str:
    facts = {name: value for result in machine.results for name, value in result.items()}
    lines = [f"- {name}: {facts[name]}" for name in ("GPU", "Driver", "Versions", "Host") if name in facts]
    sections = {}
    if bandwidth := facts.get("bandwidth"):
        lines.append(f"- Bandwidth: {bandwidth / 1e9:,.0f} GB/s measured")
        lengths = f"prompts of {arguments.prompt_tokens} tokens and answers of {arguments.new_tokens}"
        speeds = "Model", "Layers", "Batch", "Prefill tokens/s", "Decode tokens/s", "Of bandwidth"
        sections = {
            "Checks": table(("Part", "Result", "Detail"), list(check_rows(parts))),
            "Targets, at a batch of one": table(
                ("Target", "Measured", "Result"), list(target_rows(parts, bandwidth))
            ),
            f"Speed, with {lengths}": table(speeds, list(speed_rows(parts, bandwidth))),
        }
    lines.append(f"- Time: {seconds:.0f} s, of {60 * arguments.minutes:.0f} allowed")
    if unfinished := [part for part in (machine, *parts) if part.outcome != "done"]:
        rows = [
            (part.name, part.outcome.replace("failed", "FAILED"), public(part.reason)) for part in unfinished
        ]
        sections["Not finished"] = table(("Part", "Outcome", "Why"), rows)
    texts = (f"## {title}\n\n{text}" for title, text in sections.items())
    return "\n\n".join(["# Fleetwing on a GPU", "\n".join(lines), *texts])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual, formats = [SMALL, LARGE, EXPERTS, HYBRID], ["none", "int8", "int4"]
    parser.add_argument("--models", nargs="+", choices=[*usual, "LFM2-1.2B"], default=usual)
    parser.add_argument("--quantization", nargs="+", choices=formats, default=formats)
    parser.add_argument("--minutes", type=positive, default=8, help="Each part's own limit grows with it.")
    parser.add_argument(
        "--jobs", type=positive, help="Checks that run at once. Speed is always measured alone."
    )
    parser.add_argument("--batch-sizes", nargs="+", type=positive, default=[1, 8, 64])
    parser.add_argument("--prompt-tokens", type=positive, default=256)
    parser.add_argument("--new-tokens", type=positive, default=128)
    parser.add_argument("--rounds", type=positive, default=3)


def main(arguments: argparse.Namespace) -> int:
    started = monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Then too, there is a report and no litter.
    try:
        machine, parts = plan(arguments)
    except ModuleNotFoundError as error:
        sys.exit(f'{error}. This needs: pip install ".[cuda]"')
    for part in parts:
        part.most_seconds *= max(arguments.minutes / 8, 1)
    deadline = started + 60 * arguments.minutes - _CLOSING_SECONDS
    why = "it was interrupted"
    with suppress(KeyboardInterrupt):
        run_parts([machine], deadline)
        if machine.outcome == "done":
            run_parts(parts, deadline, arguments.jobs or max(machine.results[-1]["jobs"], 1))
        why = ""
    for part in parts:
        if why and not part.seconds:
            part.reason = why
    print(report(machine, parts if machine.outcome == "done" else [], arguments, monotonic() - started))
    return int(
        bool(why)
        or machine.outcome != "done"
        or any(part.outcome == "failed" or failures(part) for part in parts)
    )
