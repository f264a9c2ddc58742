"""Every call that needs a GPU: memory, copies, launches, streams, events and graphs.

Work goes to the default stream, so it stays in order whichever thread asks for it. Engines in one process
share that stream and the two beside it. Each has its own memory, so their work may interleave in any way,
and replays, copies and waits take no lock. All else is done under `exclusive`.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch.cuda import CUDAGraph, Event
from triton.runtime import OutOfResources, driver

from fleetwing import system
from fleetwing.backends.base import Device, DeviceMemory, Settings, format_settings
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.sizes import power_of_two
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.ir.program import Graph
from fleetwing.models import Model

if TYPE_CHECKING:
    from fleetwing.backends.cpu.loading import Balancing
    from fleetwing.backends.cuda.runner import CUDARunner
    from fleetwing.backends.cuda.weights import CUDAWeights

_LEAST_WORDS = 1 << 16  # of a staging buffer
_OLDEST = (8, 0)  # Ampere: the first with bf16 tensor cores and asynchronous copies
# During a capture PyTorch allows no other, and cannot free its cache. Nor may two threads have Triton load
# one kernel: the second would launch it before it is there.
exclusive = threading.RLock()
# PyTorch hands out 32 streams in turn. With two for each engine, a transfer could land in another's capture.
_side_streams = WeakKeyDictionary[Any, tuple[Any, Any]]()
# What is made in a caller's inference mode could not be written to by the engine's thread.
_for_any_thread = torch.inference_mode(False)


class CUDADevice(Device):
    """The first GPU that CUDA_VISIBLE_DEVICES leaves."""

    is_on_trial = False  # It runs a probe of the self-check, which needs neither a check nor a warm-up.

    def __init__(self, cuda: Any = torch.cuda, triton_driver: Any = driver) -> None:
        if not cuda.is_available():
            reason = "cannot use its driver" if torch.version.cuda else "was built without CUDA"
            raise ConfigError(
                f"There is an NVIDIA GPU, but PyTorch {torch.__version__} {reason}. Install a build that "
                "matches the driver: see https://pytorch.org/get-started, or on a Jetson the one for JetPack"
            )
        if current := cuda.current_device():  # It is set for one thread, and the engine has its own.
            raise ConfigError(
                f"PyTorch's current GPU is {current}, and an engine uses the first. "
                "Choose the card with CUDA_VISIBLE_DEVICES, not with torch.cuda.set_device"
            )
        self._cuda = cuda
        gpu = cuda.get_device_properties(0)
        self.name: str = gpu.name
        self.capability: tuple[int, int] = gpu.major, gpu.minor
        if self.capability < _OLDEST:
            raise ConfigError(
                f"The {gpu.name} has compute capability {gpu.major}.{gpu.minor}, and the kernels need "
                '8.0 (Ampere, Jetson Orin) or later. Use device="cpu"'
            )
        try:
            with exclusive:
                triton_driver.active.get_current_target()  # The first use builds a small C module.
        except Exception as error:
            raise ConfigError(
                f"Triton cannot start ({error}). It needs a C compiler and Python's headers: "
                "on Debian, Ubuntu or a Jetson, install gcc and python3-dev"
            ) from error
        self.processors: int = gpu.multi_processor_count
        # From Hopper on, four warps can share a product whose left operand has 64 rows. Triton then orders
        # the terms of unpacked levels differently, so tiles of levels must not qualify, or bits would differ.
        # Blackwell's 12.x, in the RTX 50 and DGX Spark, has only the older instruction.
        self.has_warp_groups = gpu.major >= 9 and gpu.major != 12
        self.is_shared = bool(gpu.is_integrated)
        self.identity = self.name, self.capability, self.processors, str(getattr(gpu, "uuid", ""))
        self.kernels = f"Triton {triton.__version__}", "sm_{}{}".format(*self.capability)
        with exclusive:
            if cuda not in _side_streams:
                _side_streams[cuda] = cuda.Stream(), cuda.Stream()
        self._transfers, self._captures = _side_streams[cuda]

    def settings(self, model: Model, config: EngineConfig) -> Settings:
        quantization = "none" if config.quantization == "auto" else config.quantization
        if quantization == "int5":
            raise ConfigError('Only a CPU has quantization="int5". Use "int8" or "int4", or device="cpu"')
        if config.kv_dtype == "int16":
            raise ConfigError('Only a CPU has kv_dtype="int16". Use "fp16", or device="cpu"')
        own: Settings = {"device": "cuda", "card": self.name}
        if quantization != "none":  # The CPU rounds the weights, and each instruction set in its own way.
            own["instruction_set"] = CPUDevice().instruction_set
        return {**own, **format_settings(model, config, quantization, "fp16")}

    def check(self, config: EngineConfig, *models: Model, has_adapters: bool = False) -> None:
        """Raises a ConfigError unless it passes the self-check for these models' ops, or the basic ones."""
        setting = os.environ.get("FLEETWING_GPU_CHECK") or "on"
        if setting not in ("on", "off"):
            raise ConfigError(f'FLEETWING_GPU_CHECK must be "on" or "off", not "{setting}"')
        if setting == "off" or self.is_on_trial:
            return
        from fleetwing.backends.cuda.self_check import require_passed, selection  # built on this module

        wanted = [] if models else list(selection.BASIC_PROBES)
        has_adapters = has_adapters or bool(config.adapters)
        for model in models:
            with suppress(ConfigError):  # Opening the model refuses a format that no GPU has.
                formats = (str(self.settings(model, config)[name]) for name in ("quantization", "kv_dtype"))
                wanted += selection.probes_for(model, *formats, has_adapters=has_adapters)
        require_passed(self, list(dict.fromkeys(wanted)))

    def open_parts(
        self,
        model: Model,
        config: EngineConfig,
        parts: Sequence[Graph],
        weights: "CUDAWeights | None" = None,
        lender: "CUDAWeights | None" = None,
        balancing: "Balancing | None" = None,
    ) -> "list[CUDARunner]":
        """`weights` are those of earlier runners of the same layers. A `lender` has only some of them."""
        from fleetwing.backends.cuda.lowering import LOWERINGS  # These are built on this module.
        from fleetwing.backends.cuda.runner import CUDARunner
        from fleetwing.backends.cuda.weights import CUDAWeights

        model.program.require_ops(LOWERINGS, "cuda")
        self.check(config, model)
        smaller = "" if config.quantization == "int4" else ', a smaller quantization such as "int4"'
        with room_for("The model", f'Use a card with more free memory{smaller}, or device="cpu"'):
            quantization = str(self.settings(model, config)["quantization"])
            weights = weights or CUDAWeights(self, model, quantization, parts, lender, balancing)
            return [CUDARunner(self, model, part, config, weights) for part in parts]

    @property
    def memory(self) -> DeviceMemory:
        return self

    def free(self) -> int:
        self.give_back()
        # A Jetson's driver counts the system's file cache as taken, though it is given up on demand.
        return system.available_memory() if self.is_shared else int(self._cuda.mem_get_info()[0])

    def peak(self) -> int:
        return int(self._cuda.max_memory_reserved())

    @_for_any_thread
    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        with exclusive:
            return torch.empty(shape, dtype=dtype, device="cuda")

    @_for_any_thread
    def pinned(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the GPU can read and write by itself. PyTorch rounds it up to a power of two."""
        with exclusive:
            return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queues a copy between the GPU and pinned memory. Leave both alone until an event says so."""
        target.copy_(source, non_blocking=True)

    def upload(self, values: NDArray[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
        source = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        return self.empty(*source.shape, dtype=dtype or source.dtype).copy_(source)

    def download(self, tensor: torch.Tensor) -> NDArray[Any]:
        self.finish()
        return tensor.to("cpu", copy=True).numpy()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        try:
            with exclusive:
                # A compiler that fuses as it likes would round the same sum differently in different tiles.
                kernel[grid](*arguments, **constants, enable_fp_fusion=False)
        except OutOfResources:
            if constants.get("num_stages", 1) == 1:
                raise
            # Fewer loads in flight take less shared memory, and change no result.
            self.launch(kernel, grid, *arguments, **constants | {"num_stages": constants["num_stages"] - 1})

    def mark(self, timed: bool = False) -> Event:
        """An event that is reached once the current stream has done all that it holds now."""
        event: Event = self._cuda.Event(enable_timing=timed)
        event.record()
        return event

    def transferring(self) -> AbstractContextManager[object]:
        """A context whose current stream is one that runs beside the steps."""
        return self._cuda.stream(self._transfers)  # type: ignore[no-any-return]

    def finish(self) -> None:
        # Waiting for the whole GPU would spoil a capture on another thread.
        self._cuda.current_stream().synchronize()
        self._transfers.synchronize()

    @_for_any_thread
    def capture(self, launches: Callable[[], None]) -> CUDAGraph:
        """Records launches without running them. They may not allocate or wait, and must have run before."""
        # `torch.cuda.graph` would wait for the GPU and empty every cache, in the middle of serving.
        with exclusive, self._cuda.stream(self._captures):
            graph: CUDAGraph = self._cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launches()
            finally:
                graph.capture_end()
        return graph

    def give_back(self) -> None:
        """Returns what no tensor holds any more to the driver, and pinned memory to the system."""
        with exclusive:
            self._cuda.empty_cache()
            if self._cuda.is_initialized():
                # Older PyTorches have no public name for it.
                (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


@contextmanager
def room_for(what: str, advice: str) -> Iterator[None]:
    """Turns a lack of GPU memory into an error that says what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{what} does not fit the GPU's free memory. {advice}") from error


class StagingBuffer:
    """One use of a pinned buffer."""

    def __init__(self, pinned: torch.Tensor) -> None:
        self.pinned = pinned
        self.words: NDArray[np.int32] = pinned.numpy()
        self.done: Event | None = None
        self.answer_at = slice(0)
        self._answer: NDArray[np.int32] | None = None

    def answer(self) -> NDArray[np.int32]:
        """Waits, and keeps a copy, after which the buffer can be used again."""
        if self._answer is None:
            if self.done:
                self.done.synchronize()
            self._answer = self.words[self.answer_at].copy()
        return self._answer


class StagingRing:
    """Pinned buffers that take turns to carry 32-bit words to the GPU in one copy, and answers back.

    The GPU has a single buffer, `words`, as its stream reads each load before the next arrives.
    """

    def __init__(self, device: CUDADevice, outstanding: int) -> None:
        self._device = device
        self.words = device.empty(_LEAST_WORDS, dtype=torch.int32)  # replaced when it is outgrown
        self._buffers = deque(
            StagingBuffer(device.pinned(_LEAST_WORDS, torch.int32)) for _ in range(outstanding)
        )

    def blank(self, size: int) -> StagingBuffer:
        """The next buffer, with room for so many words, its answer included."""
        oldest = self._buffers[0]
        oldest.answer()
        if size > len(self.words):
            self.words = self._device.empty(power_of_two(size), dtype=torch.int32)
        fits = size <= len(oldest.words)
        self._buffers[0] = StagingBuffer(
            oldest.pinned if fits else self._device.pinned(len(self.words), torch.int32)
        )
        self._buffers.rotate(-1)
        return self._buffers[-1]

    def send(self, buffer: StagingBuffer, size: int) -> None:
        self._device.copy(self.words[:size], buffer.pinned[:size])

    def seal(self, buffer: StagingBuffer, answer_at: slice = slice(0)) -> Event:
        """Queues the copy of the answer, after the work that reads the buffer. Gives the event of its end."""
        if answer_at.stop > (answer_at.start or 0):
            self._device.copy(buffer.pinned[answer_at], self.words[answer_at])
        buffer.answer_at, buffer.done = answer_at, self._device.mark(timed=True)
        return buffer.done
