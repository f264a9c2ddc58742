"""The self-check: before a card and build first run a kind of op, it is compared with the reference back end.

`probes.py` says what can be tried, `selection.py` what a model needs, and `oracle.py` what is right.
`trial.py` tries it, and `child.py` gives that a process. This file remembers each verdict, under a digest
of the probe and of all that could change it.
"""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache as once
from pathlib import Path

import torch
import triton
from xxhash import xxh3_128_hexdigest

from fleetwing import system
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.self_check import child
from fleetwing.backends.cuda.self_check.probes import OpProbe
from fleetwing.backends.cuda.self_check.trial import Verdict, try_probes
from fleetwing.errors import ConfigError
from fleetwing.sources import cache

logger = logging.getLogger("fleetwing")

_FORMAT_VERSION = 1
_SECTION: cache.CacheSection = "gpu-checks"
_passed: set[str] = set()  # by the record's name, for when the cache cannot be written


def require_passed(device: CUDADevice, probes: Sequence[OpProbe]) -> None:
    """Tries those that have no verdict yet. Raises a ConfigError unless all have passed."""
    records = _record_names(device, probes)
    verdicts = {probe: verdict for probe in probes if (verdict := _recall(records[probe]))}
    new = [probe for probe in probes if probe not in verdicts]
    if new and all(verdict.outcome == "passed" for verdict in verdicts.values()):
        logger.info("Checking the GPU's kernels against the reference; later starts remember the result")
        verdicts |= check_afresh(device, new)
    for probe, (outcome, detail) in verdicts.items():
        if outcome == "failed":
            with suppress(OSError):
                detail += f". To check again, delete {system.cache_folder() / _SECTION}"
            raise ConfigError(
                f"The {device.name} failed its self-check, in {probe}: {detail}. Try another driver or "
                'PyTorch, or use device="cpu". Please report it, with the output of '
                "`python -m benchmarks gpu`"
            )
    for probe, (outcome, detail) in verdicts.items():
        if outcome == "undecided":
            raise ConfigError(
                f"The self-check of the {device.name} could not finish, in {probe}: {detail}. "
                "The next attempt tries again"
            )


def check_afresh(device: CUDADevice, probes: Sequence[OpProbe]) -> dict[OpProbe, Verdict]:
    """Tries the probes, and remembers what is decided. Those after an error or a crash are left out."""
    # A GPU that takes one process at a time, or has no room for another, is checked in this one.
    verdicts = dict(zip(probes, child.try_in_child(probes) or try_probes(device, probes), strict=False))
    for probe, record in _record_names(device, list(verdicts)).items():
        verdict = verdicts[probe]
        (_passed.add if verdict.outcome == "passed" else _passed.discard)(record)
        if verdict.outcome != "undecided":
            content = {"version": _FORMAT_VERSION, "card": device.name, "probe": str(probe)}
            cache.keep_record(_SECTION, record, json.dumps(content | verdict._asdict()).encode())
    return verdicts


def _record_names(device: CUDADevice, probes: Sequence[OpProbe]) -> dict[OpProbe, str]:
    # Triton's settings can choose another assembler, which is a usual cure on the newest cards.
    settings = sorted(
        each for each in os.environ.items() if each[0].startswith("TRITON_") and "CACHE" not in each[0]
    )
    versions = system.nvidia_driver(), triton.__version__, torch.__version__, torch.version.cuda
    build = repr((_FORMAT_VERSION, device.identity, versions, settings, source_digest()))
    return {probe: xxh3_128_hexdigest(f"{build} {probe!r}".encode()) for probe in probes}


@once
def source_digest() -> str:
    """A digest of the kernels, of all that launches them, and of the check."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files))


def _recall(record: str) -> Verdict | None:
    if record in _passed:
        return Verdict("passed")
    with suppress(ValueError, RecursionError):
        match json.loads(cache.read_record(_SECTION, record)):
            case {"version": 1, "outcome": "passed" | "failed" as outcome, "detail": str(detail)}:
                return Verdict(outcome, detail)
    return None
