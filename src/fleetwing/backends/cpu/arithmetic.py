"""What the options come to on this CPU."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import KVType, Machine, instruction_sets
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.system import usable_cpus


class Arithmetic(NamedTuple):
    instruction_set: str
    threads: int
    quantization: str
    stored_as: str | None
    kv_type: KVType
    max_rows: int

    @classmethod
    def of(cls, model: Model, config: EngineConfig) -> Self:
        quantization, stored_as = config.quantization, model.checkpoint.quant_method
        if quantization == "auto":
            quantization = "none" if stored_as else "int8"
        kv_type = KVType["fp16" if config.kv_dtype == "auto" else config.kv_dtype]
        threads = config.threads or usable_cpus()
        return cls(_instruction_set(), threads, quantization, stored_as, kv_type, config.max_step_tokens)

    @property
    def settings(self) -> dict[str, str | int]:
        return {
            "device": "cpu",
            "instruction_set": self.instruction_set,
            "threads": self.threads,
            "quantization": self.quantization,
            **({"stored_as": self.stored_as} if self.stored_as else {}),
            "kv_dtype": self.kv_type.name,
        }

    def lowering(
        self, machine: Machine, layout: WeightLayout, weights: NDArray[np.uint8]
    ) -> Callable[..., LoweredProgram]:
        """Takes any graph whose weights are among these. With `own_threads` it can run beside the others."""

        def lower(graph: Graph, *, own_threads: bool = False, **settings: Any) -> LoweredProgram:
            threads = Machine(self.instruction_set, self.threads) if own_threads else machine
            settings = {"max_rows": self.max_rows, "kv_type": self.kv_type, **settings}
            return LoweredProgram(threads, graph, layout, weights, **settings)

        return lower


def _instruction_set() -> str:
    usable = instruction_sets()
    chosen = os.environ.get("FLEETWING_ISA") or usable[0]
    if chosen not in usable:
        raise ConfigError(f"FLEETWING_ISA is {chosen!r}, but this CPU can run only {', '.join(usable)}")
    return chosen
