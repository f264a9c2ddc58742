"""The cloud's side. It answers messages, and knows nothing of how they travel."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing import system
from fleetwing.backends.base import ModelRunner
from fleetwing.backends.cpu._native import BUILD
from fleetwing.backends.split.connection import pack, unpack
from fleetwing.backends.split.side import Scales, Side, identity
from fleetwing.backends.split.slicing import cut
from fleetwing.backends.step import BODY, Step
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, FleetwingError
from fleetwing.ir.ops import Value
from fleetwing.models import fetch_model, trace_model
from fleetwing.sources.adapters import Adapter, LoRAFactors

RELEASE = BUILD.split()[0]
# These are passed straight to the store.
_STORE_VERBS = ("copy_block", "move_slots", "replay", "export_blocks", "import_blocks")


class CloudWorker:
    """The middle layers, behind messages.

    A message is a list of calls, each the name of a verb and its arguments. The last one is answered.
    """

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._is_open = False
        self._slots: set[int] = set()
        self._runner: ModelRunner

    def answer(self, message: bytes) -> bytes:
        started, result = time.perf_counter(), None
        try:
            for verb, *arguments in unpack(message):
                if verb != "open" and not self._is_open:
                    return pack({"restarted": True})
                on_store = verb in _STORE_VERBS
                call = getattr(self._runner.store, verb) if on_store else getattr(self, f"_on_{verb}")
                result = call(*arguments)
        except FleetwingError as error:
            return pack({"error": str(error)})
        return pack({"result": result, "seconds": time.perf_counter() - started})

    def _on_open(self, order: dict[str, Any]) -> dict[str, Any]:
        self._is_open = False
        vars(self).pop("_runner", None)
        if order["release"] != RELEASE:
            raise ConfigError(f"it has Fleetwing {RELEASE}, and the edge has {order['release']}")
        config = EngineConfig.resolve(**order["config"])
        model = trace_model(
            fetch_model(order["model"], config.revision),
            config.attention_window,
            config.sink_tokens,
            max_model_len=config.max_model_len,
        )
        program = replace(model.program, taps=tuple(Value(*tap) for tap in order["taps"]))
        layers = cut(program, *order["edge_layers"]).middle
        if identity(model, layers) != order["identity"]:
            raise ConfigError(f"its copy of {order['model']} differs from the edge's")
        config = replace(config, threads=None if config.device == "cuda" else self._threads)
        self._side = side = Side("cloud-{}-{}".format(*order["edge_layers"]), model, config, [layers])
        self._is_open = True
        return {"kernels": side.device.kernels, "settings": side.settings, "scale_count": side.scale_count}

    def _on_start_calibration(self) -> None:
        [self._meter] = self._side.start_calibration()

    def _on_measure(self, step: Step) -> NDArray[np.float32]:
        self._meter.run(step)
        return self._meter.output()

    def _on_finish_calibration(self) -> Scales:
        del self._meter
        return self._side.finish_calibration()

    def _on_load(self, scales: Scales) -> dict[str, Any]:
        [self._runner] = self._side.load(scales)
        self._slots.clear()
        store = self._runner.store
        if self._runner.device.memory:
            # This compiles a GPU's usual kernels, which could outlast a step's timeout.
            store.allocate([1] * len(store.groups))
        sizes = [group.block_bytes for group in store.groups]
        return {"fingerprint": store.fingerprint, "block_bytes": sizes, "room": self._room()}

    def _room(self) -> int | None:
        """The bytes that are left for a cache, if the system tells."""
        if gpu := self._runner.device.memory:
            return max(gpu.free() * 9 // 10, 1)
        free = (system.available_memory() - system.mapped_memory()) * 9 // 10 - self._runner.scratch_bytes
        return max(free, 1) if system.available_memory() else None

    def _on_reset(self, blocks: list[int]) -> None:
        self._runner.store.allocate(blocks)
        while self._slots:
            self._runner.unload_adapter(self._slots.pop())

    def _on_add_adapter(self, slot: int, layers: dict[str, list[NDArray[np.float32]]]) -> None:
        self._slots.add(slot)
        factors = {name: LoRAFactors(*pair) for name, pair in layers.items()}
        self._runner.load_adapter(Adapter(factors, b""), slot)

    def _on_remove_adapter(self, slot: int) -> None:
        self._slots.remove(slot)
        self._runner.unload_adapter(slot)

    def _on_step(self, parts: dict[str, Step]) -> NDArray[np.float32] | None:
        self._runner.run(parts).result()
        return self._runner.taps(len(parts[BODY].token_ids)) if BODY in parts else None
