"""One engine that answers jobs of a request file, a message for each. It knows nothing of Ray."""

import json
import os
import platform
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from fleetwing import __version__, system
from fleetwing.batch.fingerprints import FileDigests, describe_setup
from fleetwing.batch.runner import BatchRunner
from fleetwing.cluster.request_files.messages import pack_answer, unpack_job
from fleetwing.cluster.wire import VERSION, Json, dumps
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, FleetwingError
from fleetwing.frontend.runtime import Runtime
from fleetwing.models import fetch_model

_SAME_FILES = "every node needs the same files at the same paths"


class BatchReplica:
    """Called from many threads, each of which waits for its own job. One with no job waits for the model."""

    def __init__(self, orders: str, usual_threads: Callable[[], int]) -> None:
        self._name = secrets.token_hex(8)  # A replica that is restarted counts its work from nothing.
        self._files = FileDigests()
        self._lock = threading.Lock()
        self._begun = self._ended = 0
        # The process is up without waiting for this, and a fault in it reaches every caller.
        self._loading = ThreadPoolExecutor(1).submit(self._load, json.loads(orders), usual_threads)

    def __call__(self, message: str) -> str:
        try:
            runtime, runner = self._loading.result()
            fields = json.loads(message)
            reply = self._answer(runtime, runner, fields) if fields else {"setup": runner.setup}
            return dumps({"replica": self._name} | reply)
        except (FleetwingError, MemoryError) as error:
            fault = f"{str(error) or 'out of memory'} (in a replica on {platform.node()})"
            return dumps({"fault": fault, "names_settings": isinstance(error, ConfigError)})

    def close(self) -> None:
        if self._loading.exception() is None:
            self._loading.result()[0].close()

    def _load(self, orders: Json, usual_threads: Callable[[], int]) -> tuple[Runtime, BatchRunner]:
        if orders["version"] != [VERSION, __version__]:
            raise FleetwingError(f"this is Fleetwing {orders['version'][1]}, but a node has {__version__}")
        with suppress(OSError):  # Without this folder, only relative paths fail.
            os.chdir(orders["folder"])
        model, options = orders["model"], orders["options"]
        config = EngineConfig.resolve(**options)
        setup = describe_setup(fetch_model(model, config.revision), config)
        setup = json.loads(dumps(setup))
        for name in setup | orders["setup"]:
            if setup.get(name) != orders["setup"].get(name):
                raise FleetwingError(f"the {name.replace('_', ' ')} is missing or different; {_SAME_FILES}")
        runtime = Runtime(model, replace(config, threads=config.threads or usual_threads()))
        return runtime, BatchRunner(runtime, model, 1)

    def _answer(self, runtime: Runtime, runner: BatchRunner, fields: Json) -> Json:
        job = unpack_job(fields["job"])
        for path, digest in self._files.of(job).items():
            if digest != fields["files"][path]:
                raise FleetwingError(f"{path} is missing or different; {_SAME_FILES}")
        with self._lock:
            self._begun += 1
        [(index, outcome)] = runner.answer([(fields["index"], job)])
        reply = {"index": index, "outcome": pack_answer(outcome)}
        with self._lock:
            self._ended += 1
            if self._ended == self._begun:  # Nobody can say which job is a replica's last, but this may be.
                reply["tally"] = {
                    "jobs": self._ended,
                    "counts": runtime.engine.profile_counts(),
                    "peak_memory": system.peak_memory(),
                }
        return reply
