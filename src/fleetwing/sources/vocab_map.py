"""The vocabulary map: a file that lists the only token ids that a reduced output head computes."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

import numpy as np

from fleetwing.errors import ModelError
from fleetwing.sources.base import ModelSource
from fleetwing.sources.safetensors import read_safetensors
from fleetwing.system import expand_home

logger = logging.getLogger("fleetwing")

VOCAB_MAP_FILE = "vocab_map.safetensors"
FORMAT_VERSION = "1"
_TENSOR = "vocab_map"
_SIZE_KEY = "reduced_vocab_size"  # in config.json, as in Edge-LLM's
_VERSION_KEY = "fleetwing_format_version"


def write_vocab_map(ids: Sequence[int]) -> bytes:
    from safetensors.numpy import save

    return save({_TENSOR: np.array(sorted(ids), np.int32)}, metadata={_VERSION_KEY: FORMAT_VERSION})


def is_own_vocab_map(file: Path) -> bool:
    """Whether `write_vocab_map` wrote it."""
    with suppress(ModelError):
        tensors, metadata = read_safetensors(file)
        return [*tensors] == [_TENSOR] and metadata == {_VERSION_KEY: FORMAT_VERSION}
    return False


def vocab_map_file(source: ModelSource, path: str | PathLike[str] | None) -> Path | None:
    """The file given, or the one in the folder given, else the model's own if its config asks for it."""
    if path is None:
        return source.sidecar(VOCAB_MAP_FILE) if _size_in_config(source) else None
    file = expand_home(path)
    return file / VOCAB_MAP_FILE if os.path.isdir(file) else file  # noqa: PTH112 - it never raises


def find_vocab_map(
    source: ModelSource, path: str | PathLike[str] | None, vocab_size: int
) -> tuple[int, ...] | None:
    """The ids in the `vocab_map_file`, if there is one."""
    file = vocab_map_file(source, path)
    if file is None:
        if (unused := source.sidecar(VOCAB_MAP_FILE)).exists():
            logger.info("%s is not used, since no setting or config asks for it", unused)
        return None
    asked = _size_in_config(source) if path is None else 0
    if asked and not file.exists():
        raise ModelError(f"{source.config.file} has {_SIZE_KEY} = {asked}, but {file} is missing")
    ids = _read_ids(file, vocab_size)
    if asked and len(ids) != asked:
        raise ModelError(f"{source.config.file} has {_SIZE_KEY} = {asked}, but {file} holds {len(ids)} ids")
    logger.info("Answers use only the %d of %d tokens in the vocabulary map %s", len(ids), vocab_size, file)
    return ids


def _size_in_config(source: ModelSource) -> int:
    size = source.config.as_dict().get(_SIZE_KEY) or 0
    if type(size) is not int or size < 0:
        raise ModelError(
            f"{source.config.file} has {_SIZE_KEY} = {size!r}; it must be a whole number, 0 or above"
        )
    return size


def _read_ids(file: Path, vocab_size: int) -> tuple[int, ...]:
    tensors, metadata = read_safetensors(file)
    # Edge-LLM's files carry no version, and are laid out as ours.
    if (version := metadata.get(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise ModelError(f"{file} has format version {version}; upgrade Fleetwing to read it")
    if (tensor := tensors.get(_TENSOR)) is None:
        raise ModelError(f"{file} has no tensor named {_TENSOR}; make one with `fleetwing reduce-vocab`")
    if tensor.dtype not in ("I32", "I64") or len(tensor.shape) != 1 or not tensor.shape[0]:
        raise ModelError(f"{_TENSOR} in {file} must be a vector of integers, and not empty")
    ids = tensor.map()
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ModelError(f"{file} has ids outside this model's vocabulary of {vocab_size} tokens")
    if (np.diff(ids) <= 0).any():
        raise ModelError(f"The ids in {file} must be ascending, with none repeated")
    return tuple(ids.tolist())
