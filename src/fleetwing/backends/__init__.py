"""Back ends run a model's Program and own its cache's memory. `base.py` says what one is made of."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

from fleetwing import system
from fleetwing.backends.base import Device
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.models import Model

logger = logging.getLogger("fleetwing")


def open_device(config: EngineConfig, *models: Model) -> Device:
    """The device that the config asks for. Under "auto" that is a GPU, if one can be used.

    A GPU must pass its self-check for the `models`. It refuses to open any other for which it then fails.
    """
    # PyTorch takes seconds to import, so the driver is asked first.
    if config.device != "cpu" and system.has_nvidia_gpu():
        try:
            gpu = _open_gpu(config, models)
        except ConfigError as error:
            if config.device == "cuda":
                raise
            logger.warning("Running on the CPU. %s", error)
        else:
            if config.threads is not None:
                logger.warning('threads has no effect on a GPU; to run on the CPU, use device="cpu"')
            return gpu
    elif config.device == "cuda":
        raise ConfigError(
            'device is "cuda", but no NVIDIA GPU was found. Check that nvidia-smi lists one, that '
            "CUDA_VISIBLE_DEVICES does not hide it, and that a container is given it (--gpus all); "
            'or use device="cpu"'
        )
    from fleetwing.backends.cpu.runner import CPUDevice

    # A program that gives each of its models some threads means them to run side by side.
    return CPUDevice(config.threads, is_shared=config.is_served or config.threads is None)


def _open_gpu(config: EngineConfig, models: Sequence[Model]) -> Device:
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise ConfigError(f'The GPU needs {" and ".join(missing)}: pip install "fleetwing[cuda]"')
    try:
        from fleetwing.backends.cuda.device import CUDADevice
    except (ImportError, OSError) as error:
        raise ConfigError(f'Cannot load PyTorch or Triton ({error}); reinstall "fleetwing[cuda]"') from error
    gpu = CUDADevice()
    gpu.check(config, *models)
    return gpu
