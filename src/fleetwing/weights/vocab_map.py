"""The file that lists the only token ids a reduced output head computes."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from fleetwing.errors import ModelError
from fleetwing.system import expand_home
from fleetwing.weights.checkpoint import open_tensors

VOCAB_MAP_FILE = "vocab_map.safetensors"
FORMAT_VERSION = "1"
_TENSOR = "vocab_map"
_VERSION_KEY = "fleetwing_format_version"


def write_vocab_map(ids: Sequence[int]) -> bytes:
    from safetensors.numpy import save

    return save({_TENSOR: np.array(sorted(ids), np.int32)}, metadata={_VERSION_KEY: FORMAT_VERSION})


def find_vocab_map(folder: Path, path: str | PathLike[str] | None, vocab_size: int) -> tuple[int, ...] | None:
    """Reads the file given, or the one in the folder given, else the model's own if it has one."""
    file = folder if path is None else expand_home(path)
    if file.is_dir():
        file /= VOCAB_MAP_FILE
    if path is None and not file.exists():
        return None
    with open_tensors(file) as tensors:
        # Edge-LLM's files carry no version, and are laid out as ours.
        version = (tensors.metadata() or {}).get(_VERSION_KEY, FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ModelError(f"{file} has format version {version}; upgrade Fleetwing to read it")
        if _TENSOR not in tensors.keys():  # noqa: SIM118 - not a dict
            raise ModelError(f"{file} has no tensor named {_TENSOR}; make one with `fleetwing reduce-vocab`")
        view = tensors.get_slice(_TENSOR)
        if view.get_dtype() not in ("I32", "I64") or len(view.get_shape()) != 1 or not view.get_shape()[0]:
            raise ModelError(f"{_TENSOR} in {file} must be a vector of integers, and not empty")
        ids = tensors.get_tensor(_TENSOR)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ModelError(f"{file} has ids outside this model's vocabulary of {vocab_size} tokens")
    if (np.diff(ids) <= 0).any():
        raise ModelError(f"The ids in {file} must be ascending, with none repeated")
    return tuple(ids.tolist())
