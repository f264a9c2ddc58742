"""What the soaks share: made-up text, the server's counters, and the table that says whether it passed."""

import http.client
import random
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from prometheus_client.samples import Sample

from benchmarks.shared import report, servers

MIB = 1 << 20
WORDS = ("river", "stone", "lamp", "orbit", "maple", "quiet", "seven", "copper", "wind", "señal", "河")
# What a client meets if its request fails, or if the reply is not of its protocol's form.
FAILURES = (OSError, http.client.HTTPException, RuntimeError, ValueError, LookupError)


class Check(NamedTuple):
    """One condition for passing, and what was seen of it."""

    seen: object
    holds: bool


def none_of(found: int | float) -> Check:
    return Check(int(found), not found)


def no_failures(failures: Iterable[str | None]) -> Check:
    found = sorted(filter(None, failures))
    return Check(f"{len(found)}, such as {found[0]}" if found else 0, not found)


def words(rng: random.Random, most: int, least: int = 1) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))


def total(samples: list[Sample], name: str, **label_starts: str) -> float:
    """The sum of a metric of ours, over the labels that start so. Raises if the server has no such metric."""
    named = [sample for sample in samples if sample.name == f"fleetwing_{name}"]
    if not named:
        raise LookupError(f"The server does not report {name}")
    return sum(
        sample.value
        for sample in named
        if all(sample.labels[key].startswith(start) for key, start in label_starts.items())
    )


def open_requests(samples: list[Sample]) -> float:
    return total(samples, "requests_running") + total(samples, "requests_waiting")


def idle_metrics(port: int) -> list[Sample]:
    """The metrics once departed clients' work has stopped, or after ten seconds if it does not."""
    for _ in range(100):
        time.sleep(0.1)
        if not open_requests(samples := servers.metrics(port)):
            break
    return samples


def same_answers(answers: Iterable[tuple[Hashable, str | None]]) -> Check:
    """Of answers by their requests, where None is no answer. Some request must have had its answer twice."""
    given = defaultdict(list)
    for request, answer in answers:
        given[request] += [answer] * (answer is not None)
    repeated = [each for each in given.values() if len(each) > 1]
    changed = sum(len(set(each)) > 1 for each in repeated)
    return Check(f"{changed} of {len(repeated)}", not changed and any(each[0] for each in repeated))


def left_clean(port: int, before: list[Sample]) -> dict[str, Check]:
    """The checks after any soak. `/health` answered 503 while the server started, which is in `before`."""
    after = idle_metrics(port)
    errors = [total(samples, "http_requests_total", status="5") for samples in (before, after)]
    return {
        "Responses with a 5xx status": none_of(errors[1] - errors[0]),
        "Requests left in an engine": none_of(open_requests(after)),
        "Blocks and states left held": none_of(total(after, "cache_blocks", state="held")),
        "Bytes of responses left stored": none_of(total(after, "stored_response_bytes")),
        "Healthy at the end": Check("yes" if (is_well := servers.is_healthy(port)) else "no", is_well),
    }


def verdict(checks: Mapping[str, Check]) -> int:
    """Prints them, and gives the exit status."""
    table = report.Table("Check", "Seen", "")
    for name, (seen, holds) in checks.items():
        table.add(name, seen, "pass" if holds else "FAIL")
    return int(not all(check.holds for check in checks.values()))
