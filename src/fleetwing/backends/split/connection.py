"""The edge's connection to the cloud, and the messages that cross it.

A message is a safetensors file of arrays, one of which is JSON text that names the others. Calls that need
no answer are queued, and travel with the next one that does. If the cloud dies its blocks are lost, and the
connection raises `BlocksLost` until the engine has forgotten them. The next step then reopens the cloud.
"""

import json
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import safetensors.numpy

from fleetwing.backends.base import BlocksLost
from fleetwing.backends.step import Step
from fleetwing.errors import ConfigError
from fleetwing.sources.adapters import LoRAFactors

logger = logging.getLogger("fleetwing")

Call = tuple[Any, ...]  # the name of a verb, and its arguments

_POLL_SECONDS = 0.25  # While the cloud is away, the engine gets its thread back this often.
# A step that kills the cloud would be tried for ever, so this many losses in this time end the requests.
_MOST_LOSSES, _LOSS_SECONDS = 5, 600
_SMOOTHING = 0.1
VERSION = 3


def pack(content: object) -> bytes:
    """A message of JSON values, arrays and steps."""
    arrays: dict[str, Any] = {}

    def convert(value: object) -> object:
        if isinstance(value, Step):
            return {"$step": value.to_wire()}
        if not isinstance(value, np.ndarray):
            raise TypeError(f"A message cannot hold a {type(value).__name__}")
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {"$array": name}

    text = json.dumps([VERSION, content], separators=(",", ":"), default=convert)
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(text.encode(), np.uint8)})


def unpack(message: bytes) -> Any:
    arrays = safetensors.numpy.load(message)

    def restore(value: dict[str, Any]) -> object:
        if "$step" in value:
            return Step.from_wire(value["$step"])
        return arrays[value["$array"]] if "$array" in value else value

    version, content = json.loads(arrays["json"].tobytes(), object_hook=restore)
    if version != VERSION:
        raise ConfigError("The edge and the cloud need the same release of Fleetwing")
    return content


class Transport(Protocol):
    """An ordered channel to a `CloudWorker`. Whoever runs the worker starts a new one if it dies."""

    def send(self, message: bytes) -> object:
        """Does not wait. What it gives is for `receive`."""

    def receive(self, pending: Any, timeout: float | None) -> bytes:
        """Raises `TimeoutError`, after which it may be asked again, or `ConnectionError`."""

    def is_up(self) -> bool:
        """Whether the cloud has a process, as far as is known here. Safe on any thread, and never waits."""

    def restart(self) -> None: ...

    def close(self) -> None: ...


class PendingReply(NamedTuple):
    """The receipt for a message whose answer has not been received."""

    pending: object  # the transport's own
    number: int
    sent_at: float  # 0 if it was sent behind another


class CloudConnection:
    """Calls to the cloud over a transport. They arrive in order, and replies must be received in order."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._round_trip = 0.0
        self.bytes_sent = self.bytes_received = 0
        self._transport = transport
        self._timeout = timeout
        self._outbox: list[Call] = []
        self._adapters: dict[int, dict[str, LoRAFactors]] = {}  # the cloud's parts, in case it restarts
        self._sent = self._answered = 0
        self._opening: list[Call] = []
        self._fingerprint = ""
        self._loss: BlocksLost | None = None  # until the engine has forgotten its blocks
        self._losses: deque[float] = deque(maxlen=_MOST_LOSSES)
        self._is_away = False
        self._away_since: float | None = None
        self._reopening: object = None
        self._unfitness: str | None = None  # why the cloud that came back is of no use

    def prepare(self, *call: Any) -> Any:
        """Makes a call before the first step, with no timeout, as it may take as long as a download does."""
        try:
            reply = unpack(self._transport.receive(self._transport.send(pack([call])), None))
        except ConnectionError as error:
            raise ConfigError(f"The cloud side failed while it started: {error}") from error
        if "result" not in reply:
            raise ConfigError(f"The cloud side cannot start: {reply.get('error', 'it was restarted')}")
        return reply["result"]

    def reopens_with(self, calls: list[Call], fingerprint: str) -> None:
        """Keeps the calls that open a restarted cloud, and the fingerprint that it must then have."""
        self._opening, self._fingerprint = calls, fingerprint

    def post(self, *call: Any) -> None:
        """Queues a call, which goes with the next message."""
        self._outbox.append(call)

    def add_adapter(self, slot: int, layers: dict[str, LoRAFactors]) -> None:
        self._adapters[slot] = layers
        self.post("add_adapter", slot, layers)

    def remove_adapter(self, slot: int) -> None:
        del self._adapters[slot]
        self.post("remove_adapter", slot)

    def reset(self, blocks: Sequence[int]) -> None:
        """Forgets a loss and all that was under way. The cloud gets new pools, and its adapters again."""
        self._loss, self._answered = None, self._sent
        self._outbox = [("reset", list(blocks)), *(("add_adapter", *each) for each in self._adapters.items())]

    def check(self) -> None:
        """Raises `BlocksLost` if there has been a loss since `reset`."""
        if self._loss:
            raise BlocksLost(str(self._loss), is_final=self._loss.is_final)

    def require_cloud(self) -> None:
        self.check()
        if self._is_away:
            self._reopen()

    def send(self, *call: Any) -> PendingReply:
        self.require_cloud()
        message, self._outbox = pack([*self._outbox, call]), []
        self.bytes_sent += len(message)
        self._sent += 1
        is_alone = self._sent == self._answered + 1
        sent_at = time.perf_counter() if is_alone else 0.0
        return PendingReply(self._transport.send(message), self._sent, sent_at)

    def receive(self, sent: PendingReply, *, is_typical: bool = False) -> Any:
        self.check()
        try:
            message = self._transport.receive(sent.pending, self._timeout)
        except TimeoutError:
            self._transport.restart()
            self._lose(f"it gave no answer within cloud_timeout ({self._timeout:g} s)")
        except ConnectionError as error:
            self._lose(str(error))
        reply = unpack(message)
        if "result" not in reply:
            self._lose(reply.get("error", "it was restarted"))
        self.bytes_received += len(message)
        self._answered = sent.number
        if is_typical and sent.sent_at and sent.number == self._sent:  # It never waited in line.
            seen = max(time.perf_counter() - sent.sent_at - reply["seconds"], 0.0)
            usual = self._round_trip or seen
            self._round_trip = usual + _SMOOTHING * (min(seen, 2 * usual) - usual)
        return reply["result"]

    def round_trip_seconds(self) -> float:
        """The time on the wire of recent steps, without the cloud's own work."""
        return self._round_trip

    def outage(self) -> str | None:
        """Why the cloud cannot be used, or None. Safe on any thread.

        An outage ends without a request, since a load balancer would send none meanwhile.
        """
        return self._unfitness if self._transport.is_up() else "The cloud side is away; Ray is restarting it"

    def close(self) -> None:
        self._transport.close()

    def _lose(self, why: str) -> NoReturn:
        logger.warning("Lost the cloud side, and will recompute open requests once it is back: %s", why)
        self._is_away, self._away_since = True, (now := time.monotonic())
        self._losses.append(now)
        if len(self._losses) == _MOST_LOSSES and now - self._losses[0] < _LOSS_SECONDS:
            self._losses.clear()
            self._raise(
                f"The cloud side was lost {_MOST_LOSSES} times in a short while: {why}", is_final=True
            )
        self._raise(why)

    def _reopen(self) -> None:
        """Polls the restarted cloud once, briefly, and raises `BlocksLost` unless it is ready."""
        self._away_since = self._away_since or time.monotonic()
        self._reopening = self._reopening or self._transport.send(pack(self._opening))
        try:
            reply = unpack(self._transport.receive(self._reopening, _POLL_SECONDS))
        except (TimeoutError, ConnectionError) as error:
            if isinstance(error, ConnectionError):
                self._reopening = None
                time.sleep(_POLL_SECONDS)
            self._raise(
                f"The cloud side was lost, and did not come back within cloud_timeout ({self._timeout:g} s)",
                is_final=time.monotonic() - self._away_since > self._timeout,
            )
        self._reopening = self._unfitness = None
        if "error" in reply:
            self._unfitness = f"The cloud side came back, but cannot start: {reply['error']}"
        elif reply["result"]["fingerprint"] != self._fingerprint:
            self._unfitness = "The cloud side came back with other weights or kernels than it had"
        if self._unfitness:
            self._raise(self._unfitness, is_final=True)
        self._is_away = False
        logger.info("The cloud side is back")

    def _raise(self, message: str, *, is_final: bool = False) -> NoReturn:
        if is_final:  # Later requests wait anew.
            self._away_since = None
        self._loss = BlocksLost(message, is_final=is_final)
        raise self._loss
