"""The three parts of a back end.

- A `Device` is the CPU's threads or a GPU. Models share it, and it opens a runner for each.
- A `ModelRunner` holds one model's weights and adapters, and runs its steps and its encoder.
- A `BlockStore` is the memory of that model's cache. The cache decides which block holds what, and has the
  store copy, move, export and import them. The runner's kernels read and write them in place.

Only integers and opaque bytes cross these interfaces. One thread at a time calls a runner and its store, and
their calls take effect in the order made.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.sizes import ceil_div
from fleetwing.backends.step import BLOCK_TOKENS, NO_ADAPTER, Step, StepHandle
from fleetwing.config import EngineConfig
from fleetwing.errors import EngineError, format_size
from fleetwing.ir.cache_spec import CacheSpec, RecurrentSpec, widest
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput, StitchedInput
from fleetwing.sources.adapters import Adapter
from fleetwing.sources.checkpoint import Checkpoint, stored_bytes

if TYPE_CHECKING:
    from fleetwing.backends.store import PayloadStore

log = logging.getLogger("fleetwing")

Settings = dict[str, str | int]  # what a config resolves to for a model on a device, for logs and reports


@dataclass(frozen=True)
class KVGroup:
    """The layers that have one cache spec, and so share one pool and one block table."""

    spec: CacheSpec
    layers: int
    block_bytes: int
    remote_bytes: int = 0  # how much of a block lies on another machine
    remote_room: int | None = None  # the bytes that machine has for all groups, if it is known

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.spec, RecurrentSpec)

    def blocks_for(self, tokens: int) -> int:
        """The blocks that one sequence of this length takes, if it gives none back."""
        return 1 if self.is_recurrent else ceil_div(tokens, BLOCK_TOKENS)


def widest_group(groups: Sequence[KVGroup]) -> int:
    """The index of the group whose blocks stay longest."""
    return widest([group.spec for group in groups])


class BlocksLost(EngineError):
    """The loss of a store's contents, as when a machine that held a part of them has restarted.

    Only what gives results raises this: `step`, `result`, `taps` and `export_blocks`. They do so until the
    store's `allocate` is called again. If `is_final`, the open requests should wait no longer.
    """

    def __init__(self, message: str, *, is_final: bool = False) -> None:
        super().__init__(message)
        self.is_final = is_final


class BlockStore(Protocol):
    """The memory of a model's cache: a pool of equal blocks for each group.

    A block has `BLOCK_TOKENS` slots or, in a recurrent group, one state. That is only ever copied whole.
    """

    groups: Sequence[KVGroup]
    fingerprint: str  # covers all that changes a block's bytes: weights, formats, windows, kernels, release

    def allocate(self, blocks: Sequence[int]) -> None:
        """Makes a new pool of that many blocks for each group. Host memory is taken as it is written."""

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        """Copies the first `tokens` slots, bit for bit, and leaves the target's other slots alone."""

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, target) of one sequence's slots in turn, to bring a tree's path into line."""

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        """Advances a recurrent state by these nodes of its tree, which was in the last step that had any."""

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """A copy of the blocks, of shape [len(blocks), block_bytes], in a layout private to the store."""

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        """Fills the blocks with what a store of the same fingerprint exported."""

    def close(self) -> None:
        """Gives back the memory. The store's runner calls it."""


class ModelRunner(ABC):
    """A Program, or some of its layers, loaded on a device.

    One that `overlaps` returns from `step` without waiting, takes placeholder tokens, and allows two steps
    whose results have not been asked for. Results are asked for in order, and once. Any other call, to it or
    to its store, may come while steps are outstanding, and acts as if they had finished.

    If it `encodes_concurrently`, other threads may be in `encode` meanwhile: one with an input that fits the
    scratch, and one with an input that does not.

    If the Program declares a payload, `store` keeps that in its blocks, and `payload` reads it.
    """

    overlaps: bool
    encodes_concurrently: bool
    weight_bytes: int
    pageable_bytes = 0  # of those weights: experts in a mapped file, which need not all be in memory at once
    scratch_bytes: int
    cheap_rows = 6  # about as many as take as long to multiply as the weights take to read
    waited_seconds = 0.0  # how long its last step waited while other models had the device
    payload: "PayloadStore | None" = None

    def __init__(self, device: "Device", program: Graph, store: BlockStore, settings: Settings) -> None:
        self.device, self.program, self.store, self.settings = device, program, store, settings
        if program.payload:
            from fleetwing.backends.store import JoinedStore, PayloadStore  # They are built on this module.

            self.payload = PayloadStore(program.payload, store.groups, self.taps)
            self.store = JoinedStore((store, range(len(store.groups))), (self.payload, [self.payload.group]))

    def step(self, step: Step) -> StepHandle:
        """Starts a step. The caller may change its lists and arrays as soon as this returns."""
        if self.payload is None:
            return self.run(step.route())
        self.payload.collect()  # This step overwrites the taps of the one before.
        handle = self.run(step.route())
        self.payload.expect(step)
        return handle

    def encode(self, input: EncoderInput | StitchedInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        """Runs the Program's encoder, and gives its output. It touches no block."""
        if isinstance(input, StitchedInput):
            output = np.concatenate([self.encode(run(), adapter) for run in input.runs])
        else:
            output = self.run_encoder(Step.for_encoder(input, adapter))
        return output if input.order is None else output[input.order]

    def open_beside(self, model: Model, config: EngineConfig) -> "ModelRunner":
        """Loads a model that has some of this one's matrices, by name. A back end may share those."""
        return self.device.open(model, config)

    @abstractmethod
    def run(self, parts: Mapping[str, Step]) -> StepHandle:
        """Runs each named graph on its part of a step, in order. The last part has the samples."""

    @abstractmethod
    def run_encoder(self, step: Step) -> NDArray[np.float32]:
        """Runs the encoder on a step of its own, and gives its taps side by side."""

    @abstractmethod
    def encoding_bytes(self, tokens: int) -> int:
        """The memory that `encode` takes beyond the scratch, for an output of so many tokens."""

    @abstractmethod
    def taps(self, rows: int) -> NDArray[np.float32]:
        """A copy of the first rows of the Program's taps, side by side, as the last step left them."""

    @abstractmethod
    def load_adapter(self, adapter: Adapter, slot: int | None = None) -> int:
        """Gives the slot by which steps name it. Runners of one model's layers are told the same `slot`."""

    @abstractmethod
    def unload_adapter(self, slot: int) -> None:
        """Frees the slot, which no later step may name."""

    def close(self) -> None:
        """Gives back its memory and its store's, even if someone still holds this object."""
        self.store.close()


def choose_slot(wanted: int | None, taken: Collection[int]) -> int:
    """The adapter slot that was asked for, or else the lowest free one."""
    return min(set(range(len(taken) + 1)) - set(taken)) if wanted is None else wanted


class DeviceMemory(Protocol):
    """The memory of a GPU, in bytes."""

    is_shared: bool  # It is the host's own, as on a Jetson.

    def free(self) -> int:
        """What no process holds."""

    def peak(self) -> int:
        """The most that this process has held."""


class Device(ABC):
    """Where models compute. Its runners take turns, a step at a time."""

    kernels: tuple[str, str]  # their build, and the instruction set

    @property
    def memory(self) -> DeviceMemory | None:
        """The device's own memory, or None if it has only the host's."""
        return None

    def open(self, model: Model, config: EngineConfig) -> ModelRunner:
        """Loads a whole model. Its store has no blocks until it is told to `allocate`."""
        return self.open_parts(model, config, [model.program])[0]

    @abstractmethod
    def open_parts(self, model: Model, config: EngineConfig, parts: Sequence[Graph]) -> Sequence[ModelRunner]:
        """A runner for each run of the model's layers. They share one copy of the weights that they name."""


def format_settings(model: Model, config: EngineConfig, quantization: str, auto_kv_dtype: str) -> Settings:
    """The number formats that a model runs in, given those that its device chose."""
    stored = {"stored_as": method} if (method := model.checkpoint.quant_method) else {}
    kv_dtype = auto_kv_dtype if config.kv_dtype == "auto" else config.kv_dtype
    return {"quantization": quantization, **stored, "kv_dtype": kv_dtype}


def warn_of_rounded(checkpoint: Checkpoint, matrices: Mapping[tuple[str, ...], int]) -> None:
    """Says what it costs that these stacks of a GGUF file's tensors, with their bytes, were made int8."""
    if not matrices:
        return
    tensors = [checkpoint.tensors[name] for names in matrices for name in names]
    log.warning(
        "%d tensors of type %s have no kernel here as they are stored, so they are rounded to int8. They "
        "take %s of memory, and %s in the file",
        len(tensors),
        " or ".join(sorted({tensor.dtype for tensor in tensors})),
        format_size(sum(matrices.values())),
        format_size(sum(map(stored_bytes, tensors))),
    )
