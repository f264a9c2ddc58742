"""One request on its way through the cluster. Its listener hears one unbroken answer, whatever the legs."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from fleetwing.backends.step import SampleResult
from fleetwing.cache.events import RequestStats
from fleetwing.cluster.client import ReplicaClient
from fleetwing.cluster.events import Event
from fleetwing.cluster.messages import unpack_drawn, unpack_outcome
from fleetwing.cluster.router import Assignment, ReplicaInfo, Router, block_hashes
from fleetwing.cluster.stats import FleetStats
from fleetwing.cluster.wire import Json
from fleetwing.engine.request import EngineRequest, FinishedRequest, FinishReason, Listener, LogprobArrays


@dataclass(frozen=True, kw_only=True)
class PortableRequest(EngineRequest):
    origin: str  # in JSON, the arguments that `Runtime` made it from, with which a replica makes it again
    streams: bool = False  # someone waits for each token


class PinnedPrompt(NamedTuple):
    replica: str
    leg: int


class RoutedRequest:
    def __init__(self, id: int, call: str, request: PortableRequest, listener: Listener) -> None:
        self.id = id
        self.request = request
        self.hashes = block_hashes(request)
        self.leg = -1
        self.load: Assignment | None = None  # None between legs
        self.pinned: PinnedPrompt | None = None  # where its prompt's blocks wait
        self.is_begun = False  # its prompt is not to go to a prefill replica again
        self.fingerprint: str | None = None  # of the replica that drew its latest token
        self.losses = 0
        self._call = call  # Its legs on one replica have one fair share of it.
        self._listener = listener
        self._tokens: list[list[int]] = [[] for _ in range(request.choices)]
        self._ended: set[int] = set()
        self._prefill: FinishedRequest | None = None
        self._submitted_at = self._leg_at = time.perf_counter()
        self._queue_seconds: float | None = None
        self._first_token_at: float | None = None
        self._is_resumed = False

    @property
    def is_answered(self) -> bool:
        return len(self._ended) == self.request.choices

    def begin(self, leg: int, load: Assignment, skip: int) -> Json:
        """Gives the order for a leg. The receiver has the first `skip` blocks of the prompt."""
        request = self.request
        self.leg, self.load, self._leg_at = leg, load, time.perf_counter()
        self._is_resumed = self._first_token_at is not None
        return {
            "kind": "start",
            "leg": leg,
            "call": self._call,
            "origin": request.origin,
            "prompt": request.prompt,
            "seed": request.seed,
            "adapter": request.adapter.slot if request.adapter else None,
            "prompt_logprobs": None if self._prefill else request.prompt_logprobs,
            "given": [tokens.copy() for tokens in self._tokens],
            "streams": request.streams,
            "prefills": load.prefills,
            "source": self.pinned and self.pinned._asdict() | {"skip": skip},
        }

    def add_token(self, choice: int, sampled: SampleResult) -> None:
        assert self.load is not None
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        self.load.prompt_done()
        self.is_begun, self.fingerprint = True, self.load.member.fingerprint
        self._tokens[choice].append(sampled.token)
        self._listener.on_token(choice, sampled)

    def end_choice(self, choice: int, reason: FinishReason) -> None:
        """A prefill leg runs out of tokens by design, and a leg that is cut short may yet be made up for."""
        assert self.load is not None
        is_final = reason == "stop" or (reason == "length" and not self.load.prefills)
        if is_final and choice not in self._ended:
            self._ended.add(choice)
            self._listener.on_choice_end(choice, reason)

    def note_prefill(self, outcome: FinishedRequest) -> None:
        assert self.load is not None
        self._note_times(outcome)
        self._prefill, self.is_begun, self.fingerprint = outcome, True, self.load.member.fingerprint

    def finish(self, outcome: FinishedRequest) -> None:
        """Takes the outcome of the last leg."""
        self._note_times(outcome)
        if outcome.finish_reason in ("cancelled", "error"):
            for choice in sorted(set(range(self.request.choices)) - self._ended):
                self._listener.on_choice_end(choice, outcome.finish_reason)
        first, prefill = self._first_token_at, self._prefill or outcome
        if first is not None:
            seconds = time.perf_counter() - first if self._is_resumed else outcome.decode_seconds
            outcome = replace(outcome, first_token_seconds=first - self._submitted_at, decode_seconds=seconds)
        self._listener.on_finish(
            replace(
                outcome,
                queue_seconds=self._queue_seconds or 0.0,
                prompt_scores=prefill.prompt_scores,
                num_cached_tokens=prefill.num_cached_tokens,
                blocks=prefill.blocks,
            )
        )

    def cut_short(self, error: str | None) -> None:
        """Ends it here with what has come, as cancelled if there is no error."""
        self._is_resumed = True  # No replica's clock has the whole of it.
        self.finish(
            FinishedRequest(
                finish_reason="error" if error else "cancelled",
                error=error,
                prompt_scores=LogprobArrays(),
                num_cached_tokens=0,
                blocks=RequestStats(),
                queue_seconds=(self._first_token_at or time.perf_counter()) - self._leg_at,
                first_token_seconds=0.0,
                decode_seconds=0.0,
                mean_batch_size=0.0,
                tokens_per_step=0.0,
            )
        )

    def _note_times(self, outcome: FinishedRequest) -> None:
        """Tokens arrive in bundles, so a replica's own times are the better ones."""
        if self._queue_seconds is None:
            self._queue_seconds = self._leg_at - self._submitted_at + outcome.queue_seconds
        if self._first_token_at is not None and not self._is_resumed:
            self._first_token_at = min(self._first_token_at, self._leg_at + outcome.first_token_seconds)


# MERGED: Moves requests between replicas: to the first, on to a decoder, and to another when one is lost.


logger = logging.getLogger("fleetwing")

RESTART_SECONDS = 300.0  # how long a request waits while no replica is up
_MOST_LOSSES = 3  # A request that brings replicas down must not go round them all.


class Dispatcher:
    """Only the fleet's event loop calls it. `on_leave` hears of each request as it ends."""

    def __init__(
        self,
        lines: Mapping[str, ReplicaClient],
        router: Router,
        totals: FleetStats,
        on_leave: Callable[[RoutedRequest], None],
    ) -> None:
        self.flights: dict[int, RoutedRequest] = {}
        self._lines = lines
        self._router = router
        self._totals = totals
        self._on_leave = on_leave
        self._by_leg: dict[int, RoutedRequest] = {}
        self._stranded: dict[RoutedRequest, asyncio.TimerHandle] = {}
        self._legs = count()

    def add(self, flight: RoutedRequest) -> None:
        self.flights[flight.id] = flight
        self._place(flight)

    def cut_short(self, flight: RoutedRequest, error: str | None = None) -> None:
        """It ends at once, without waiting for a replica that may never answer."""
        self._end_leg(flight, cancels=True)
        self._leave(flight)
        flight.cut_short(error)

    def on_event(self, member: ReplicaInfo, event: Event) -> None:
        leg, kind, *details = event
        if kind == "warning":
            logger.warning("%s: %s", member.name, *details)
        elif flight := self._by_leg.get(leg):
            try:
                self._take(flight, member, event)
            except Exception as error:  # A listener's fault is its request's alone, as in an engine.
                logger.exception("A listener failed")
                if flight.id in self.flights:
                    self.cut_short(flight, f"{type(error).__name__}: {error}")

    def on_up(self) -> None:
        for flight in list(self._stranded):
            self._stranded.pop(flight).cancel()
            self._place(flight)

    def on_lost(self, member: ReplicaInfo) -> None:
        for flight in list(self.flights.values()):
            was_there = flight.load is not None and flight.load.member is member
            lost_blocks = flight.pinned is not None and flight.pinned.replica == member.name
            if lost_blocks:
                flight.pinned = None
                self._totals.hand_offs["recomputed"] += 1
            if flight.load is None or not (was_there or lost_blocks):
                continue
            self._end_leg(flight, cancels=True)  # A pull would wait for the restart, and then find nothing.
            flight.losses += was_there
            if flight.losses == _MOST_LOSSES:
                self.cut_short(flight, f"{_MOST_LOSSES} replicas were lost while they ran this request")
            else:
                self._totals.resumed += was_there
                self._place(flight)

    def _take(self, flight: RoutedRequest, member: ReplicaInfo, event: Event) -> None:
        match event[1:]:
            case ["token", choice, *sampled]:
                flight.add_token(choice, unpack_drawn(*sampled))
            case ["end", choice, reason]:
                flight.end_choice(choice, reason)
            case ["finish", outcome]:
                self._finish_leg(flight, member, unpack_outcome(outcome))
            case ["refused", error]:
                self.cut_short(flight, error)
            case ["pulled", size]:
                flight.pinned = None
                self._totals.hand_offs["pulled"] += 1
                self._totals.hand_off_bytes += size
            case ["recomputed", cause]:
                logger.warning("%s computes a prompt again, as %s", member.name, cause)
                self._unpin(flight)
                self._totals.hand_offs["recomputed"] += 1

    def _finish_leg(self, flight: RoutedRequest, member: ReplicaInfo, outcome: FinishedRequest) -> None:
        assert flight.load is not None
        prefills = flight.load.prefills
        if prefills:
            flight.pinned = PinnedPrompt(member.name, flight.leg)
        if not prefills or flight.is_answered:
            self._end_leg(flight)
            self._leave(flight)
            flight.finish(outcome)
            return
        if outcome.error:  # It may only have found no room to pin. If not, it fails again as a whole.
            flight.is_begun = True
            self._unpin(flight)
        else:
            flight.note_prefill(outcome)
        self._end_leg(flight)
        self._place(flight)

    def _place(self, flight: RoutedRequest) -> None:
        load = self._router.place(
            flight.request,
            flight.hashes,
            is_begun=flight.is_begun,
            pulls=flight.pinned is not None,
            fingerprint=flight.fingerprint,
        )
        if load is None:
            error = f"No replica came back within {RESTART_SECONDS:.0f} seconds"
            loop = asyncio.get_running_loop()
            self._stranded[flight] = loop.call_later(RESTART_SECONDS, self.cut_short, flight, error)
            return
        member, leg = load.member, next(self._legs)
        if flight.fingerprint not in (None, member.fingerprint):
            self._totals.mixed += 1
        self._by_leg[leg] = flight
        self._lines[member.name].send(flight.begin(leg, load, member.blocks_of(flight.hashes, surely=True)))

    def _end_leg(self, flight: RoutedRequest, *, cancels: bool = False) -> None:
        if flight.load is not None:
            if cancels:
                self._lines[flight.load.member.name].send({"kind": "cancel", "leg": flight.leg})
            flight.load.remove()
            flight.load = None
            del self._by_leg[flight.leg]

    def _unpin(self, flight: RoutedRequest) -> None:
        if flight.pinned:
            self._lines[flight.pinned.replica].send({"kind": "cancel", "leg": flight.pinned.leg})
            flight.pinned = None

    def _leave(self, flight: RoutedRequest) -> None:
        self._unpin(flight)
        if timer := self._stranded.pop(flight, None):
            timer.cancel()
        del self.flights[flight.id]
        self._on_leave(flight)
