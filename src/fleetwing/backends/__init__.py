"""Back ends run a model's Program and own its KV memory."""

import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fleetwing import system
from fleetwing.backends.step import ModelRunner
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.models import Model

if TYPE_CHECKING:
    from fleetwing.backends.cuda.device import CUDADevice

logger = logging.getLogger("fleetwing")


def open_backend(model: Model, config: EngineConfig, beside: ModelRunner | None = None) -> ModelRunner:
    """Back ends that take turns, as a draft and its base model do, share their threads or their card."""
    if gpu := getattr(beside, "device", None) if beside else card_for(config):
        from fleetwing.backends.cuda.runner import CUDARunner

        return CUDARunner(model, config, gpu)
    from fleetwing.backends.cpu.runner import CPURunner

    return CPURunner(model, config, getattr(beside, "machine", None))


def card_for(config: EngineConfig) -> "CUDADevice | None":
    """None stands for the CPU. PyTorch takes seconds to import, so the driver is asked first."""
    if config.device == "cpu":
        return None
    if not system.has_nvidia_gpu():
        if config.device == "auto":
            return None
        raise ConfigError(
            'device is "cuda", but no NVIDIA GPU was found. Check that nvidia-smi lists one, that '
            "CUDA_VISIBLE_DEVICES does not hide it, and that a container is given it (--gpus all); "
            'or use device="cpu"'
        )
    try:
        gpu = _open_card()
    except ConfigError as error:
        if config.device == "cuda":
            raise
        logger.warning("Running on the CPU. %s", error)
        return None
    if config.threads is not None:
        logger.warning('threads has no effect on a GPU; to run on the CPU, use device="cpu"')
    return gpu


def _open_card() -> "CUDADevice":
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise ConfigError(f'The GPU needs {" and ".join(missing)}: pip install "fleetwing[cuda]"')
    try:
        from fleetwing.backends.cuda.device import CUDADevice
    except (ImportError, OSError) as error:
        raise ConfigError(f'Cannot load PyTorch or Triton ({error}); reinstall "fleetwing[cuda]"') from error
    return CUDADevice()
