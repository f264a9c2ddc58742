"""`fleetwing run` on replicas: stands where a `Runner` would. The file and its journal stay here."""

import json
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from fleetwing import __version__
from fleetwing.batch.fingerprints import FileDigests, Setup
from fleetwing.batch.items import BatchItem, EngineSetup, ItemError, ItemResult
from fleetwing.cluster.placement import share_of_cluster, threads_for
from fleetwing.cluster.request_files.messages import pack_job, unpack_answer
from fleetwing.cluster.request_files.replica import BatchReplica
from fleetwing.cluster.session import ray_session
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.cluster.wire import VERSION, Json, dumps
from fleetwing.engine.stats import Profile
from fleetwing.errors import ConfigError, EngineError
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.models import fetch_model
from fleetwing.protocols.common.protocol import Vocabulary

log = logging.getLogger("fleetwing")


class Flow(Protocol):
    """Takes each message to some replica, and brings back exactly one reply for it."""

    def send(self, messages: Sequence[str]) -> None:
        """Never waits, so it is for the caller to limit how many are unanswered."""

    def receive(self) -> str:
        """Waits for the next reply, to whichever message."""


class ReplicaRunner:
    def __init__(
        self, flow: Flow, replicas: int, concurrency: int, model: str, vocabulary: Vocabulary
    ) -> None:
        """Waits until the replicas have loaded the model. Each takes `concurrency` jobs at a time."""
        self._flow = flow
        self._replicas = replicas
        self._window = replicas * concurrency
        self._model = model
        self._vocabulary = vocabulary
        self._files = FileDigests()
        self._heard_from: set[str] = set()
        self._hardware: set[str] = set()  # of the replicas that have answered
        self._tallies: dict[str, Json] = {}  # the latest of each replica
        flow.send([dumps({})] * replicas)
        setups = [EngineSetup(*self._receive()["setup"]) for _ in range(replicas)]
        # Any replica may get any job, so only the shortest context is sure.
        self.setup = min(setups, key=lambda setup: setup.max_model_len)

    def answer(
        self, jobs: Iterable[tuple[int, BatchItem]]
    ) -> Generator[tuple[int, ItemResult | ItemError], None, None]:
        """Gives each job's index with its outcome, in order of ending. Ray holds only a window of them."""
        waiting, unanswered = iter(jobs), 0
        while True:
            if fresh := [self._message(*entry) for entry in islice(waiting, self._window - unanswered)]:
                self._flow.send(fresh)
                unanswered += len(fresh)
            if not unanswered:
                return
            reply = self._receive()
            unanswered -= 1
            outcome = unpack_answer(reply["outcome"], self._model, self._vocabulary)
            if isinstance(outcome, ItemResult):
                self._note_hardware(outcome.origin["hardware"])
            yield reply["index"], outcome

    def profile(self) -> dict[str, Any]:
        """Counts, times and memory are added up, so a rate is that of one replica."""
        merged = Profile()
        for tally in self._tallies.values():
            merged.add_counts(tally["counts"])
        peak = sum(tally["peak_memory"] for tally in self._tallies.values())
        return {"replicas": self._replicas} | merged.report(peak)

    def _note_hardware(self, hardware: str) -> None:
        if len(self._hardware) == 1 and hardware not in self._hardware:
            log.warning(
                "replicas answer on unlike hardware (%s; %s), which may word an answer otherwise; "
                "each answer's `origin` says which gave it",
                *sorted([*self._hardware, hardware]),
            )
        self._hardware.add(hardware)

    def _message(self, index: int, job: BatchItem) -> str:
        return dumps({"index": index, "job": pack_job(job), "files": self._files.of(job)})

    def _receive(self) -> Json:
        reply: Json = json.loads(self._flow.receive())
        if "fault" in reply:
            raise (ConfigError if reply["names_settings"] else EngineError)(reply["fault"])
        name = reply["replica"]
        if name not in self._heard_from and len(self._heard_from) >= self._replicas:
            log.warning("a replica died and was restarted; the profile may lack what it had done")
        self._heard_from.add(name)
        if tally := reply.get("tally"):  # Replies can overtake each other.
            known: Json = self._tallies.get(name, {"jobs": 0})
            self._tallies[name] = tally if tally["jobs"] > known["jobs"] else known
        return reply


@contextmanager
def open_replicas(
    model: str, options: Mapping[str, Any], setup: Setup, cluster: ClusterSettings, concurrency: int
) -> Iterator[ReplicaRunner]:
    """`options` are an `EngineConfig` on the wire, and `setup` is what they must come to on every node."""
    vocabulary = Tokenizer(fetch_model(model, options.get("revision")))
    orders = {"version": [VERSION, __version__], "folder": Path.cwd(), "model": model, "options": options}
    text = json.dumps(orders | {"setup": setup}, default=os.fspath)
    with _flow_on_ray(text, options, cluster, concurrency) as flow:
        yield ReplicaRunner(flow, cluster.replicas, concurrency, model, vocabulary)


@contextmanager
def _flow_on_ray(
    orders: str, options: Mapping[str, Any], cluster: ClusterSettings, concurrency: int
) -> Iterator[Flow]:
    with ray_session(cluster.ray_address):
        share = share_of_cluster(cluster.replicas, options)
        if share.cpus < 1:
            raise ConfigError(
                f"Ray has too few free processors to give one to each of {cluster.replicas} replicas; "
                "lower --replicas"
            )
        from fleetwing.cluster.request_files.flow import open_flow

        make = partial(BatchReplica, orders, partial(threads_for, share))
        with open_flow(make, cluster.replicas, share, concurrency) as flow:
            yield flow
