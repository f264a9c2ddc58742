"""The cloud's side. It answers messages, and knows nothing of how they travel."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends import card_for
from fleetwing.backends.cpu._native import BUILD
from fleetwing.backends.split.connection import pack, unpack
from fleetwing.backends.split.cpu_side import CPUSide
from fleetwing.backends.split.side import Scales, Side, identity
from fleetwing.backends.split.slicing import LayerSlice, cut
from fleetwing.backends.stage import Stage
from fleetwing.backends.step import Step
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, FleetwingError
from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph
from fleetwing.models import Model, fetch_model, load_model
from fleetwing.sources.adapters import Adapter, LoRAFactors


def release() -> str:
    return BUILD.split()[0]


def open_side(
    name: str, model: Model, config: EngineConfig, slices: Sequence[LayerSlice], encoder: Graph | None
) -> Side:
    """A side is on a card only when asked to be, so "auto" is the CPU."""
    if config.device == "cuda" and (gpu := card_for(config)):
        from fleetwing.backends.split.card_side import CardSide

        return CardSide(gpu, model, config, slices, encoder)
    return CPUSide(name, model, config, slices, encoder)


class CloudWorker:
    """A message is a list of calls, each the name of a verb and its arguments. The last one is answered."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._is_open = False
        self._slots: set[int] = set()
        self._stage: Stage

    def answer(self, message: bytes) -> bytes:
        started, result = time.perf_counter(), None
        try:
            for verb, *arguments in unpack(message):
                if verb != "open" and not self._is_open:
                    return pack({"restarted": True})
                result = self._verb(verb)(*arguments)
        except FleetwingError as error:
            return pack({"error": str(error)})
        return pack({"result": result, "seconds": time.perf_counter() - started})

    def _verb(self, name: str) -> Callable[..., Any]:
        if name in ("copy_block", "move_slots", "export_blocks", "import_blocks"):
            verb: Callable[..., Any] = getattr(self._stage, name)
        else:
            verb = getattr(self, f"_on_{name}")
        return verb

    def _on_open(self, order: dict[str, Any]) -> dict[str, Any]:
        self._is_open = False
        vars(self).pop("_stage", None)
        if order["release"] != release():
            raise ConfigError(f"it has Fleetwing {release()}, and the edge has {order['release']}")
        config = EngineConfig.resolve(**order["config"])
        model = load_model(
            fetch_model(order["model"], config.revision), config.attention_window, config.sink_tokens
        )
        program = replace(model.program, taps=tuple(Value(*tap) for tap in order["taps"]))
        layers = cut(program, *order["edge_layers"]).middle
        if identity(model, layers) != order["identity"]:
            raise ConfigError(f"its copy of {order['model']} differs from the edge's")
        config = replace(config, threads=None if config.device == "cuda" else self._threads)
        self._side = side = open_side(
            "cloud-{}-{}".format(*order["edge_layers"]), model, config, [layers], None
        )
        self._is_open = True
        return {"kernels": side.kernels, "settings": side.settings, "needs_scales": side.needs_scales}

    def _on_start_calibration(self) -> None:
        [self._meter] = self._side.start_calibration()

    def _on_measure(self, step: Step) -> NDArray[np.float32]:
        self._meter.run(step)
        return self._meter.output()

    def _on_finish_calibration(self) -> Scales:
        del self._meter
        return self._side.finish_calibration()

    def _on_load(self, scales: Scales | None) -> dict[str, Any]:
        [self._stage] = self._side.load(scales)
        self._slots.clear()
        if self._side.device:  # This compiles the usual kernels, which could outlast a step's timeout.
            self._stage.allocate_kv([1] * len(self._stage.kv_groups))
        return {
            "fingerprint": self._side.fingerprint,
            "block_bytes": [group.block_bytes for group in self._stage.kv_groups],
            "room": self._side.room(),
        }

    def _on_reset(self, blocks: list[int]) -> None:
        self._stage.allocate_kv(blocks)
        while self._slots:
            self._stage.remove_adapter(self._slots.pop())

    def _on_add_adapter(self, slot: int, layers: dict[str, list[NDArray[np.float32]]]) -> None:
        self._slots.add(slot)
        self._stage.add_adapter(
            slot, Adapter({name: LoRAFactors(*pair) for name, pair in layers.items()}, b"")
        )

    def _on_remove_adapter(self, slot: int) -> None:
        self._slots.remove(slot)
        self._stage.remove_adapter(slot)

    def _on_step(self, sources: Step | None, answers: Step | None) -> NDArray[np.float32] | None:
        self._stage.run(sources, answers)
        return self._stage.taps(len(answers.token_ids)) if answers else None
