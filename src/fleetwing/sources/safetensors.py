"""The safetensors format: its one reader, and the conversion of pickled weights to it."""

import json
import os
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

from safetensors import SafetensorError, safe_open

from fleetwing import system
from fleetwing.errors import ModelError
from fleetwing.sources import cache
from fleetwing.sources.checkpoint import StoredTensor
from fleetwing.sources.digest import FileHeader, files_digest

_LFS_POINTER = b"version https://git-lfs"

# A tensor's file is opened again for each read, so converted copies stay in use until the process ends.
_in_use: dict[Path, BinaryIO] = {}


class SafetensorsFile(NamedTuple):
    """The header of a safetensors file."""

    tensors: dict[str, StoredTensor]  # in order of name
    metadata: dict[str, str]


def read_safetensors(file: Path) -> SafetensorsFile:
    """The library checks the header. We map the values ourselves, as it gives NumPy no 8-bit floats."""
    try:
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            header = stream.read(8)
            header += stream.read(int.from_bytes(header, "little"))
    except FileNotFoundError as error:
        raise ModelError(f"{file} is missing") from error
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error}") from error
    except SafetensorError as error:
        with file.open("rb") as stream:
            refuse_lfs_pointer(file, stream.read(len(_LFS_POINTER)))
        raise ModelError(f"{file} is truncated or damaged ({error}); download it again") from error
    return parse_safetensors(header, file)


def parse_safetensors(header: bytes, file: Path) -> SafetensorsFile:
    """Parses the start of a file: the header's length in 8 bytes, and then its JSON. It checks nothing."""
    entries = json.loads(header[8:])
    metadata = entries.pop("__metadata__", None) or {}
    tensors, shared = {}, FileHeader(header)
    for name, entry in sorted(entries.items()):
        offset, shape = len(header) + entry["data_offsets"][0], tuple(map(int, entry["shape"]))
        tensors[name] = StoredTensor(name, file, entry["dtype"], shape, offset, shared)
    return SafetensorsFile(tensors, metadata)


def refuse_lfs_pointer(file: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{file} is only a Git LFS pointer; run `git lfs pull` there")


def converted_pickle(pickle: Path, config: Path) -> Path:
    """A safetensors copy of pickled PyTorch weights. It is made once, and kept in the cache with `config`."""
    digest = files_digest([pickle, config])
    try:
        entry = cache.open_section("converted") / digest[:32]
        if not entry.exists():
            cache.make_room(pickle.stat().st_size)
            partial = entry.with_name(f"{os.urandom(8).hex()}.partial")
            with system.write_then_rename(partial, entry):
                partial.mkdir(0o700)
                _convert(pickle, partial / "model.safetensors")
                shutil.copyfile(config, partial / "config.json")
                if files_digest([pickle, config]) != digest:
                    raise ModelError(f"{pickle} changed while it was converted; try again")
        if entry not in _in_use:
            _in_use[entry] = (entry / "config.json").open("rb")
            system.mark_in_use(_in_use[entry])
    except OSError as error:
        raise ModelError(
            f"Cannot convert {pickle} to safetensors ({error.strerror}). Set FLEETWING_CACHE to a folder "
            "that you can write to"
        ) from error
    cache.mark_used(entry)
    cache.note_owner(entry, pickle.parent)
    cache.make_private()
    return entry / "model.safetensors"


def _convert(source: Path, target: Path) -> None:
    try:
        import torch
        from safetensors.torch import save_file
    except ImportError:
        raise ModelError(f"Reading {source} needs PyTorch once: pip install 'fleetwing[train]'") from None
    try:
        tensors = torch.load(source, map_location="cpu", weights_only=True)
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, target)
    except Exception as error:  # A pickle can fail in any way.
        cause = str(error).partition("\n")[0][:200]
        raise ModelError(f"{source} is damaged, or holds more than tensors: {cause}") from error
