"""A Ray Data pipeline that takes messages to a pool of replicas, and brings back one reply for each.

Each message is a block of its own, and a replica works on many blocks at once. So its batch never drains
between blocks, no reply waits for another, and a task that Ray repeats after a death has one output.
"""

import json
import logging
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import pyarrow  # type: ignore[import-untyped]
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset, Datasource, ReadTask
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data.block import BlockMetadata
from ray.util.queue import Queue

from fleetwing.cluster.placement import START_SECONDS, ResourceShare, not_started
from fleetwing.errors import EngineError
from fleetwing.system import tune_for_serving

log = logging.getLogger("fleetwing")

Replica = Callable[[str], str]

# Without a limit, a message that kills its replica would do so for ever. One death can use up several.
_RETRIES = 8
_SECONDS_BETWEEN_COUNTS = 5


class RayFlow:
    def __init__(self, inbox: Queue, replies: Iterator[str]) -> None:
        self._inbox = inbox
        self._replies = replies

    def send(self, messages: Sequence[str]) -> None:
        with _in_one_line():
            self._inbox.put_nowait(list(messages))

    def receive(self) -> str:
        with _in_one_line():
            return next(self._replies)


@contextmanager
def open_flow(
    make: Callable[[], Replica], replicas: int, share: ResourceShare, concurrency: int
) -> Iterator[RayFlow]:
    """Each replica is made in a process of its own, and called from `concurrency` threads."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    pool = ActorPoolStrategy(
        size=replicas,
        max_concurrent_calls_per_actor=concurrency,
        max_tasks_in_flight_per_actor=concurrency,
        enable_true_multi_threading=True,
    )
    with ExitStack() as stack:
        stack.enter_context(_hushed())
        inbox = Queue(actor_options={"num_cpus": 0, "label_selector": here})
        # What the reader has taken is gone from the inbox, so it cannot be run again.
        reader = {"num_cpus": 0, "label_selector": here, "max_retries": 0}
        messages = ray.data.read_datasource(_Inbox(inbox), override_num_blocks=1, ray_remote_args=reader)
        _configure(messages.context, replicas * share.cpus)
        replies = messages.map_batches(
            _Worker,
            fn_constructor_args=(make, log.getEffectiveLevel()),
            batch_size=1,
            batch_format="pyarrow",
            compute=pool,
            num_cpus=share.cpus,
            num_gpus=share.gpus,
            max_task_retries=_RETRIES,
        )
        yield RayFlow(inbox, stack.enter_context(closing(_replies(replies))))


def _configure(context: DataContext, cpus: float) -> None:
    context.target_max_block_size = 1  # byte, so that no two rows are joined
    # The sender limits what is under way, so Ray need not work out limits of its own at every turn.
    context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
    context.set_config("backpressure_policies.enabled", [])
    context.op_resource_reservation_enabled = False
    # Otherwise the replica that starts first, or is nearest, would take all of a short file.
    context.wait_for_min_actors_s = int(START_SECONDS)
    context.execution_options.actor_locality_enabled = False
    context.execution_no_progress_timeout_s = -1  # A batch of long answers is silent for a long time.
    context.memory_usage_poll_interval_s = None  # or a thread for each message
    context.enable_progress_bars = False
    context.custom_execution_callback_classes = [partial(_CpuCount, cpus), _Forgetting]  # type: ignore[list-item]


class _Inbox(Datasource):
    def __init__(self, queue: Queue) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._queue = queue

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        queue = self._queue

        def read() -> Iterator[pyarrow.Table]:
            while True:
                for message in queue.get():
                    yield pyarrow.table({"message": [message]})

        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(read, unknown)]


class _Worker:
    """A replica in its own process. What it logs travels with its replies."""

    def __init__(self, make: Callable[[], Replica], log_level: int) -> None:
        self._logged: SimpleQueue[logging.LogRecord] = SimpleQueue()
        log.setLevel(log_level)
        log.addHandler(QueueHandler(self._logged))
        self._replica = make()
        tune_for_serving()

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        [message] = block["message"].to_pylist()
        reply = self._replica(message)
        lines = []
        with suppress(Empty):
            while record := self._logged.get_nowait():
                lines.append((record.levelno, record.getMessage()))
        return pyarrow.table({"reply": [reply], "logged": [json.dumps(lines)]})


class _CpuCount(ExecutionCallback):
    """Ray would wait without end to restart the replicas of a node that has gone."""

    def __init__(self, needed: float) -> None:
        self._needed = needed
        self._counted_at = time.monotonic()

    def on_execution_step(self, executor: object) -> None:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._counted_at = time.monotonic()
            if (left := ray.cluster_resources().get("CPU", 0)) < self._needed:
                raise EngineError(
                    f"A node has gone, leaving {left:g} of the {self._needed:g} processors that the replicas "
                    "need; pass --resume, with fewer --replicas"
                )


class _Forgetting(ExecutionCallback):
    """Ray Data would keep the statistics of every block to the end, and nobody reads them."""

    def on_execution_step(self, executor: Any) -> None:
        for operator in executor._topology:
            if isinstance(operator, MapOperator):
                del operator._output_blocks_stats[1:]


def _replies(dataset: Dataset) -> Generator[str, None, None]:
    """Closing this ends the execution. `iter_rows` would hold replies back, to fetch them in bulk."""
    with _native_stderr_muted():
        bundles = dataset.iter_internal_ref_bundles()  # starts the pool, and waits for its first reply
    for bundle in bundles:
        for block in ray.get(bundle.block_refs):
            for row in block.to_pylist():
                for level, line in json.loads(row["logged"]):
                    log.log(level, "%s", line)
                yield row["reply"]


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.GetTimeoutError as error:
        raise not_started("the replicas") from error
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise EngineError(f"Ray gave up, and --resume goes on from here. It says: {cause}") from error


@contextmanager
def _hushed() -> Iterator[None]:
    """Ray Data would print its plans, its advice and a traceback for each fault that we report."""
    talkers = [logging.getLogger(name) for name in ("ray", "ray.data")]
    with ExitStack() as stack, warnings.catch_warnings():
        if not log.isEnabledFor(logging.DEBUG):
            warnings.simplefilter("ignore")
            for talker in talkers:
                stack.callback(talker.setLevel, talker.level)
                talker.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _native_stderr_muted() -> Iterator[None]:
    """Ray's C++ logs an error, which is none, about the first actor that Ray Data makes."""
    with ExitStack() as stack:
        if not log.isEnabledFor(logging.DEBUG):
            kept = os.dup(2)
            stack.callback(os.close, kept)
            stack.callback(os.dup2, kept, 2)
            os.dup2(stack.enter_context(Path(os.devnull).open("w")).fileno(), 2)
        yield
