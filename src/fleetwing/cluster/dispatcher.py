"""Moves requests between replicas: to the first, on to a decode replica, and to another when one is lost.

A request's seed is fixed before it leaves the driver, which also keeps each token as it arrives. A later
attempt is given those tokens, computes them in one chunk with the prompt, and samples what the earlier one
would have. So the listener hears one unbroken answer, however many attempts it takes.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import count

from fleetwing.backends.step import SampleResult
from fleetwing.cache.events import RequestStats
from fleetwing.cluster.client import ReplicaClient
from fleetwing.cluster.messages import Json, ReplicaEvent, StartAttempt, unpack_outcome
from fleetwing.cluster.router import Assignment, ReplicaInfo, Router, block_hashes
from fleetwing.cluster.stats import FleetStats
from fleetwing.engine.request import EngineRequest, FinishedRequest, Listener, LogprobArrays
from fleetwing.results import FinishReason, Metrics

logger = logging.getLogger("fleetwing")

RESTART_SECONDS = 300.0  # how long a request waits while no replica is up


@dataclass
class Route:
    """What became of a request in the fleet. It is complete once the request has finished."""

    settings: list[Json] = field(default_factory=list)  # of the replicas that computed it, once a fingerprint
    is_abandoned: bool = False  # Its error is that of the replicas or their nodes, and not its own.


@dataclass(frozen=True, kw_only=True)
class PortableRequest(EngineRequest):
    """An engine request that a replica can rebuild. Grammars and images themselves cannot travel."""

    inputs: (
        str  # JSON: the method of `Runtime` that prepared it and the arguments, or a pooling request's fields
    )
    streams: bool = False  # Someone waits for each token.
    pinned_prefix: int = 0  # Its replica keeps so many leading tokens cached from then on.
    route: Route = field(default_factory=Route)


class RoutedRequest:
    """The driver's state of one open request: its current attempt, and what earlier ones gave."""

    def __init__(self, id: int, call: str, request: PortableRequest, listener: Listener) -> None:
        self.id = id
        self.request = request
        self.hashes = block_hashes(request)
        self.attempt = -1
        self.assignment: Assignment | None = None  # None between attempts
        self.pinned_at: tuple[str, int] | None = None  # the replica and attempt that hold its prompt's blocks
        self.is_prefilled = False  # so it does not go to a prefill replica again
        self.fingerprint: str | None = None  # of the replica that sampled its latest token
        self.losses = 0
        self._call = call
        self._listener = listener
        self._tokens: list[list[int]] = [[] for _ in range(request.choices)]
        self._ended: set[int] = set()
        self._prefill: FinishedRequest | None = None
        self._submitted_at = self._attempt_at = time.perf_counter()
        self._queue_seconds: float | None = None
        self._first_token_at: float | None = None
        self._is_resumed = False

    @property
    def all_choices_ended(self) -> bool:
        return len(self._ended) == self.request.choices

    def begin(self, attempt: int, assignment: Assignment) -> StartAttempt:
        request = self.request
        self.attempt, self.assignment, self._attempt_at = attempt, assignment, time.perf_counter()
        self._is_resumed = self._first_token_at is not None
        return StartAttempt(
            attempt=attempt,
            call=self._call,
            inputs=request.inputs,
            streams=request.streams,
            pinned_prefix=request.pinned_prefix,
            prompt=request.prompt,
            boundaries=list(request.boundaries),
            seed=request.seed,
            adapter=request.adapter.slot if request.adapter else None,
            prompt_logprobs=None if self._prefill else request.prompt_logprobs,
            given=[tokens.copy() for tokens in self._tokens],
            is_prefill=assignment.is_prefill,
            pull_from=self.pinned_at,
            cached_blocks=assignment.replica.cached_blocks(self.hashes),
        )

    def note_progress(self, replica: ReplicaInfo) -> None:
        """Records that this replica has computed the prompt."""
        self.is_prefilled = True
        if self.fingerprint != replica.fingerprint:
            self.fingerprint = replica.fingerprint
            self.request.route.settings.append(replica.settings)

    def add_token(self, choice: int, sampled: SampleResult) -> None:
        assert self.assignment is not None
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        self.assignment.prompt_done()
        self.note_progress(self.assignment.replica)
        self._tokens[choice].append(sampled.token)
        self._listener.on_token(choice, sampled)

    def end_choice(self, choice: int, reason: FinishReason) -> None:
        """Passes on a final end only. A prefill attempt hits its limit by design, and others are retried."""
        assert self.assignment is not None
        is_final = reason == "stop" or (reason == "length" and not self.assignment.is_prefill)
        if is_final and choice not in self._ended:
            self._ended.add(choice)
            self._listener.on_choice_end(choice, reason)

    def finish_prefill(self, outcome: FinishedRequest) -> None:
        self._note_times(outcome.metrics)
        self._prefill = outcome

    def finish(self, outcome: FinishedRequest) -> None:
        """Ends the request with the outcome of its last attempt, and the prompt's figures from its first."""
        self._note_times(outcome.metrics)
        if outcome.finish_reason in ("cancelled", "error"):
            for choice in sorted(set(range(self.request.choices)) - self._ended):
                self._listener.on_choice_end(choice, outcome.finish_reason)
        first, prefill, last = self._first_token_at, self._prefill or outcome, outcome.metrics
        blocks = {each.name: getattr(prefill.metrics, each.name) for each in fields(RequestStats)}
        metrics = replace(last, queue_seconds=self._queue_seconds or 0.0, **blocks)
        if first is not None:
            seconds = time.perf_counter() - first if self._is_resumed else last.decode_seconds
            metrics = replace(metrics, first_token_seconds=first - self._submitted_at, decode_seconds=seconds)
        scores, cached = prefill.prompt_scores, prefill.num_cached_tokens
        self._listener.on_finish(
            replace(outcome, prompt_scores=scores, num_cached_tokens=cached, metrics=metrics)
        )

    def abort(self, error: str | None) -> None:
        """Ends the request with the tokens that it has, as cancelled if there is no error."""
        self._is_resumed = True  # No replica has timed the whole of it.
        waited = (self._first_token_at or time.perf_counter()) - self._attempt_at
        self.finish(
            FinishedRequest(
                finish_reason="error" if error else "cancelled",
                error=error,
                prompt_scores=LogprobArrays(),
                num_cached_tokens=0,
                metrics=Metrics(queue_seconds=waited),
            )
        )

    def _note_times(self, times: Metrics) -> None:
        """Tokens arrive in bundles, so a replica's own times are the better ones."""
        if self._queue_seconds is None:
            self._queue_seconds = self._attempt_at - self._submitted_at + times.queue_seconds
        if self._first_token_at is not None and not self._is_resumed:
            self._first_token_at = min(self._first_token_at, self._attempt_at + times.first_token_seconds)


class Dispatcher:
    """The open requests of a fleet. Each has one attempt under way, or waits for a replica to come up.

    Only the fleet's event loop calls it. `on_remove` hears of each request as it ends. A request that has
    lost `most_losses` replicas is given up: one that brings them down must not go round them all.
    """

    def __init__(
        self,
        clients: Mapping[str, ReplicaClient],
        router: Router,
        stats: FleetStats,
        on_remove: Callable[[RoutedRequest], None],
        most_losses: int,
    ) -> None:
        self.requests: dict[int, RoutedRequest] = {}
        self._clients = clients
        self._router = router
        self._stats = stats
        self._on_remove = on_remove
        self._most_losses = most_losses
        self._by_attempt: dict[int, RoutedRequest] = {}
        self._waiting: dict[RoutedRequest, asyncio.TimerHandle] = {}
        self._attempt_ids = count()

    def add(self, routed: RoutedRequest) -> None:
        self.requests[routed.id] = routed
        self._start_attempt(routed)

    def abort(self, routed: RoutedRequest, error: str | None = None, is_abandoned: bool = False) -> None:
        """Ends a request at once, without waiting for a replica that may never answer."""
        routed.request.route.is_abandoned = is_abandoned
        self._end_attempt(routed, cancels=True)
        self._remove(routed)
        routed.abort(error)

    def on_event(self, replica: ReplicaInfo, event: ReplicaEvent) -> None:
        attempt, kind, *details = event
        if kind == "warning":
            logger.warning("%s: %s", replica.name, *details)
        elif routed := self._by_attempt.get(attempt):
            try:
                self._apply(routed, replica, event)
            except Exception as error:  # A listener's fault is its request's alone, as in an engine.
                logger.exception("A listener failed")
                if routed.id in self.requests:
                    self.abort(routed, f"{type(error).__name__}: {error}")

    def on_replica_up(self) -> None:
        for routed in list(self._waiting):
            self._waiting.pop(routed).cancel()
            self._start_attempt(routed)

    def on_replica_lost(self, replica: ReplicaInfo) -> None:
        for routed in list(self.requests.values()):
            was_there = routed.assignment is not None and routed.assignment.replica is replica
            lost_blocks = routed.pinned_at is not None and routed.pinned_at[0] == replica.name
            if lost_blocks:
                routed.pinned_at = None
                self._stats.hand_offs["recomputed"] += 1
            if routed.assignment is None or not (was_there or lost_blocks):
                continue
            self._end_attempt(routed, cancels=True)  # A pull would wait for the restart, and find nothing.
            routed.losses += was_there
            if routed.losses == self._most_losses:
                error = f"{routed.losses} replicas were lost while they ran this request"
                self.abort(routed, error, is_abandoned=True)
            else:
                self._stats.resumed += was_there
                self._start_attempt(routed)

    def _apply(self, routed: RoutedRequest, replica: ReplicaInfo, event: ReplicaEvent) -> None:
        match event[1:]:
            case ["token", choice, token, logprob, top]:
                routed.add_token(choice, SampleResult(token, logprob, list(map(tuple, top))))
            case ["end", choice, reason]:
                routed.end_choice(choice, reason)
            case ["finish", outcome]:
                self._on_attempt_finished(routed, replica, unpack_outcome(outcome))
            case ["refused", error, is_node_fault]:
                self.abort(routed, error, is_abandoned=is_node_fault)
            case ["pulled", size]:
                routed.pinned_at = None
                self._stats.hand_offs["pulled"] += 1
                self._stats.hand_off_bytes += size
            case ["recomputed", cause]:
                logger.warning("%s computes a prompt again, as %s", replica.name, cause)
                self._unpin(routed)
                self._stats.hand_offs["recomputed"] += 1

    def _on_attempt_finished(
        self, routed: RoutedRequest, replica: ReplicaInfo, outcome: FinishedRequest
    ) -> None:
        assert routed.assignment is not None
        is_prefill = routed.assignment.is_prefill
        self._end_attempt(routed)
        if is_prefill:
            routed.pinned_at = replica.name, routed.attempt
        if not outcome.error:
            routed.note_progress(replica)
        if not is_prefill or routed.all_choices_ended:
            self._remove(routed)
            routed.finish(outcome)
            return
        if outcome.error:  # It may only have found no room to pin. If not, it fails again as a whole.
            routed.is_prefilled = True
            self._unpin(routed)
        else:
            routed.finish_prefill(outcome)
        self._start_attempt(routed)

    def _start_attempt(self, routed: RoutedRequest) -> None:
        assignment = self._router.assign(
            routed.request,
            routed.hashes,
            is_prefilled=routed.is_prefilled,
            pulls=routed.pinned_at is not None,
            fingerprint=routed.fingerprint,
        )
        if assignment is None:
            error = f"No replica came back within {RESTART_SECONDS:.0f} seconds"
            self._waiting[routed] = asyncio.get_running_loop().call_later(
                RESTART_SECONDS, lambda: self.abort(routed, error, is_abandoned=True)
            )
            return
        replica, attempt = assignment.replica, next(self._attempt_ids)
        if routed.fingerprint not in (None, replica.fingerprint):
            self._stats.mixed += 1
        self._by_attempt[attempt] = routed
        self._clients[replica.name].send(("start", routed.begin(attempt, assignment)))

    def _end_attempt(self, routed: RoutedRequest, *, cancels: bool = False) -> None:
        if routed.assignment is not None:
            if cancels:
                self._clients[routed.assignment.replica.name].send(("cancel", routed.attempt))
            routed.assignment.release()
            routed.assignment = None
            del self._by_attempt[routed.attempt]

    def _unpin(self, routed: RoutedRequest) -> None:
        if routed.pinned_at:
            name, attempt = routed.pinned_at
            self._clients[name].send(("cancel", attempt))
            routed.pinned_at = None

    def _remove(self, routed: RoutedRequest) -> None:
        self._unpin(routed)
        if timer := self._waiting.pop(routed, None):
            timer.cancel()
        del self.requests[routed.id]
        self._on_remove(routed)
