"""The heaviest requests that a server takes, and what each does to another client. Linux only.

Each goes to a new server. It passes if another client's short requests get their first token within five
times their time alone or two seconds, /health answers within a second, and peak resident memory stays within
the server's --memory.
"""

import argparse
import base64
import http.client
import io
import itertools
import json
import random
import socket
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from benchmarks.shared import options, report, servers
from benchmarks.shared.servers import CHAT, TEXT
from benchmarks.shared.soaking import MIB, open_requests, total

TIMES_ALONE, LEAST_SECONDS, HEALTH_SECONDS = 5, 2.0, 1.0
PATIENCE = 15  # seconds, after which a short request or /health counts as unanswered
START_SECONDS = 30  # in which a heavy request must reach the engine, or be refused
CUT_OFF = 0  # in place of a status: it was still running when its time was up

Body = dict[str, Any]


@dataclass(frozen=True)
class Case:
    bodies: Callable[[int], list[Body]]  # sent at once, for a size
    sizes: Sequence[int] = (0,)  # The first that is not refused counts.
    flags: Sequence[object] = ()
    may_be_refused: bool = False
    has_pictures: bool = False
    seconds: float = 5  # for which it may run, once it has reached the engine


def tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 250), k=count)


def completion(prompt: object, max_tokens: int, **fields: Any) -> list[Body]:
    return [{"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True} | fields]


def chat(content: object, **fields: Any) -> list[Body]:
    return [{"messages": [{"role": "user", "content": content}], "max_tokens": 2000} | fields]


def answers(count: int, **fields: Any) -> list[Body]:
    return completion([tokens(10, seed) for seed in range(count)], 2000, **fields)


def pictures(count: int, width: int, height: int, mode: str, format: str) -> list[Body]:
    from PIL import Image

    bodies = []
    for seed in range(count):
        small = Image.frombytes(mode, (40, 30), random.Random(seed).randbytes(1200 * len(mode)))
        file = io.BytesIO()
        small.resize((width, height), Image.Resampling.NEAREST).save(file, format, compress_level=1)
        url = f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
        bodies += chat([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}])
    return bodies


def schema(fields: int) -> list[Body]:
    kinds = [
        {"type": "string", "pattern": "^[a-z]{2,30}$"},
        {"type": "integer", "minimum": 0, "maximum": 999},
    ]
    properties = {f"field_{index}": kinds[index % 2] for index in range(fields)}
    return chat("Fill it in.", json_schema={"type": "object", "properties": properties})


def messages(count: int, words: int) -> list[Body]:
    turns = [{"role": ("user", "assistant")[n % 2], "content": "stone " * words} for n in range(count - 1)]
    return [{"messages": [*turns, {"role": "user", "content": "Go on."}], "max_tokens": 1}]


def downwards(size: int) -> list[int]:
    return list(dict.fromkeys(round(size * 0.9**power) for power in range(40)))


LONG_CONTEXT = ("--max-model-len", 131_072, "--attention-window", 1024)
ONE_CONTEXT = ("--kv-cache-tokens", 4096, "--max-model-len", 4096)
CASES = {
    "choices": Case(lambda _: completion(tokens(10), 2000, n=128)),
    "best-of": Case(lambda _: completion(tokens(10), 2000, best_of=64)),
    "beams": Case(lambda _: completion(tokens(10), 2000, beam_width=32), flags=("--max-batch-size", 32)),
    "many-answers": Case(lambda _: answers(256, priority=1000), flags=("--max-queue", 64)),
    "many-prompts": Case(lambda _: completion([tokens(1000, seed) for seed in range(256)], 1)),
    "long-prompt": Case(
        lambda _: completion(tokens(6000), 1, prompt_logprobs=1), flags=("--max-model-len", 6144), seconds=15
    ),
    "full-cache": Case(lambda _: completion(tokens(4080), 16), flags=ONE_CONTEXT),
    "reserve": Case(lambda _: completion(tokens(10), 4086), flags=(*ONE_CONTEXT, "--admission", "reserve")),
    "throughput-first": Case(lambda _: answers(60), flags=("--stage-policy", "throughput-first")),
    "latency-first": Case(lambda _: answers(256), flags=("--tpot-target", 0.05)),
    "prompt-logprobs": Case(
        lambda n: completion(tokens(1000), 1, n=n, prompt_logprobs=20), downwards(128), seconds=20
    ),
    "logprobs": Case(lambda most: completion(tokens(10), most, n=128, logprobs=20), downwards(4000)),
    "huge-prompt": Case(
        lambda _: completion("river " * 1_250_000, 1), flags=LONG_CONTEXT, may_be_refused=True
    ),
    "most-characters": Case(lambda _: completion(" " * 1_000_000, 1), flags=LONG_CONTEXT),
    "widest-body": Case(lambda _: chat("\N{OTTER}" + "a " * 4_100_000), may_be_refused=True),
    "most-messages": Case(lambda _: messages(16_384, 1), flags=LONG_CONTEXT),
    "largest-messages": Case(lambda _: messages(16_384, 75), flags=LONG_CONTEXT, may_be_refused=True),
    "ambiguous-grammar": Case(
        lambda _: chat("Go.", grammar="start: e\ne: e e | /[a-z ]/"), may_be_refused=True
    ),
    "large-schema": Case(schema, downwards(4000)),
    "jpegs": Case(lambda _: pictures(4, 8000, 6000, "RGB", "jpeg"), has_pictures=True),
    "pngs": Case(lambda _: pictures(4, 8000, 6000, "RGBA", "png"), has_pictures=True),
    "text-beside-pictures": Case(
        lambda _: chat("\N{OTTER}" + "a " * 8_000_000), may_be_refused=True, has_pictures=True
    ),
    "108-megapixels": Case(lambda _: pictures(1, 12_000, 9000, "RGB", "jpeg"), has_pictures=True),
}


class HeavyClient:
    """Sends a case's bodies and reads the replies, until it is told to leave."""

    def __init__(self, port: int, case: Case) -> None:
        self.size = case.sizes[0]
        self._port, self._case = port, case
        self._encoded = self._encode()  # beforehand, so that it takes no time from the server
        self._connections: list[http.client.HTTPConnection] = []
        self._has_left = False

    def run(self) -> list[int]:
        """The status of each body."""
        for size in self._case.sizes:
            if size != self.size:
                self.size = size
                self._encoded = self._encode()
            with ThreadPoolExecutor(len(self._encoded)) as pool:
                statuses = list(pool.map(self._send, *zip(*self._encoded, strict=True)))
            if not {400, 413} & set(statuses):
                break
        return statuses

    def has_started(self) -> bool:
        """Whether the engine has all of its bodies. Call it while no other request is open."""
        return open_requests(servers.metrics(self._port)) >= len(self._encoded)

    def leave(self) -> None:
        self._has_left = True
        for connection in self._connections:
            with suppress(OSError):
                if connection.sock:
                    connection.sock.shutdown(socket.SHUT_RDWR)

    def _encode(self) -> list[tuple[str, bytes]]:
        bodies = self._case.bodies(self.size)
        return [(CHAT if "messages" in body else TEXT, json.dumps(body).encode()) for body in bodies]

    def _send(self, path: str, data: bytes) -> int:
        with closing(servers.connect(self._port)) as connection:
            connection.connect()
            self._connections.append(connection)
            try:
                if not self._has_left:
                    servers.post(connection, path, data)
                    response = connection.getresponse()
                    while response.read(MIB):
                        pass
                    return response.status
            except (OSError, http.client.HTTPException):
                if not self._has_left:
                    return 500
        return CUT_OFF


def timed(port: int, method: str, path: str, body: Body | None = None) -> float:
    """Seconds until a good reply has come, or infinity."""
    started = time.perf_counter()
    with closing(servers.connect(port, PATIENCE)) as connection, suppress(OSError, http.client.HTTPException):
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status == 200 and response.read():
            return time.perf_counter() - started
    return float("inf")


def short_request(port: int, rng: random.Random) -> float:
    """It asks for one token, and finds nothing in the cache."""
    [body] = chat("Name a river in Spain.", max_tokens=1, cache_salt=str(rng.random()))
    return timed(port, "POST", CHAT, body)


def fill_cache(port: int) -> None:
    """A server that has run for a while has touched every block, and that leaves the least memory."""
    for seed in itertools.count(1000):
        if not total(servers.metrics(port), "cache_blocks", state="blank"):
            return
        [body] = completion(tokens(511, seed), 1)
        assert timed(port, "POST", TEXT, body) < float("inf"), "a plain request failed"


def slowest_health(port: int, done: threading.Event) -> float:
    slowest = timed(port, "GET", "/health")
    while not done.wait(0.05):
        slowest = max(slowest, timed(port, "GET", "/health"))
    return slowest


def measure(case: Case, command: list[object], memory: int, stretch: float) -> tuple[list[str], bool]:
    """Gives the case's cells of the table, and whether it passed."""
    rng, done = random.Random(0), threading.Event()
    with servers.process_and_port([*command, "--memory", memory, *case.flags]) as (process, port):
        fill_cache(port)
        alone = statistics.median(short_request(port, rng) for _ in range(5))
        heavy, waits = HeavyClient(port, case), []
        with ThreadPoolExecutor(2) as pool:
            health, statuses = pool.submit(slowest_health, port, done), pool.submit(heavy.run)
            try:
                deadline, has_started = time.monotonic() + START_SECONDS * stretch, False
                while not waits or (time.monotonic() < deadline and not statuses.done()):
                    time.sleep(rng.uniform(0.02, 0.6))
                    if not has_started and (has_started := heavy.has_started()):
                        deadline = time.monotonic() + case.seconds * stretch
                    waits.append(short_request(port, rng))
                heavy.leave()
                waits.append(short_request(port, rng))  # while the server clears up
            finally:
                heavy.leave()
                done.set()
        peak = servers.memory_of(process.pid) if process.poll() is None else memory + 1
    allowed = max(TIMES_ALONE * alone, LEAST_SECONDS)
    fine = {200, CUT_OFF if has_started else 200, 400 if case.may_be_refused else 200}
    checks = {
        "status": fine.issuperset(statuses.result()),
        "first token": max(waits) <= allowed < float("inf"),
        "/health": health.result() <= HEALTH_SECONDS,
        "memory": peak <= memory,
    }
    failed = [name for name, holds in checks.items() if not holds]
    ending = ", ".join(str(status or "cut off") for status in sorted(set(statuses.result())))
    return [
        ending + (f" at {heavy.size}" if heavy.size else ""),
        f"{alone:.2f} s",
        f"{max(waits):.2f} s of {len(waits)}",
        f"{health.result():.2f} s",
        f"{peak / MIB:,.0f} of {memory / MIB:,.0f} MiB",
        f"FAIL: {', '.join(failed)}" if failed else "pass",
    ], not failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser, model="135M")
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=[*CASES], metavar="CASE", help=", ".join(CASES)
    )
    options.add_count(parser, "--memory-mib", 768, "the budget for --model")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    options.add_count(parser, "--vision-memory-mib", 1536, "the budget for --vision-model")
    parser.add_argument("--stretch", type=float, default=1, help="lets each run so many times as long")


def main(arguments: argparse.Namespace) -> int:
    times = "First token alone:", "Slowest beside it:", "/health:"
    table, failed = report.Table("Heavy request", "Its status", *times, "Peak memory:", ""), False
    for name in arguments.cases:
        model, mib = arguments.model, arguments.memory_mib
        if CASES[name].has_pictures:
            model, mib = arguments.vision_model, arguments.vision_memory_mib
        command = servers.fleetwing_command(model, "--threads", arguments.threads)
        cells, passed = measure(CASES[name], command, mib * MIB, arguments.stretch)
        table.add(name, *cells)
        failed |= not passed
    return int(failed)
