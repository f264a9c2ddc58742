"""Weights that were published only as `pytorch_model.bin`, as some EAGLE heads are."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

from fleetwing import system
from fleetwing.errors import ModelError
from fleetwing.sources import cache
from fleetwing.sources.digest import files_digest
from fleetwing.sources.hub import DRAFT, PICKLED_WEIGHTS

# A checkpoint opens its files again for each tensor, so these copies stay in use until the process ends.
_in_use: dict[Path, BinaryIO] = {}


def as_safetensors(folder: Path) -> Path:
    """The folder itself if it has safetensors, else a converted copy in the cache."""
    if next((name for name in DRAFT.weights if (folder / name).exists()), None) != PICKLED_WEIGHTS:
        return folder
    sources = folder / PICKLED_WEIGHTS, folder / "config.json"
    digest = files_digest(sources)
    try:
        target = cache.open_section("converted") / digest[:32]
        if not target.exists():
            cache.make_room(sources[0].stat().st_size)
            (partial := target.with_name(f"{os.urandom(8).hex()}.partial")).mkdir(0o700)
            try:
                _convert(sources[0], partial / "model.safetensors")
                shutil.copyfile(sources[1], partial / "config.json")
                if files_digest(sources) != digest:
                    raise ModelError(f"{sources[0]} changed while it was converted; try again")
                if not target.exists():  # Another process may have been quicker.
                    partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        if target not in _in_use:
            _in_use[target] = (target / "config.json").open("rb")
            system.mark_in_use(_in_use[target])
    except OSError as error:
        raise ModelError(
            f"Cannot convert {sources[0]} to safetensors ({error.strerror}). Set FLEETWING_CACHE to a folder "
            "that you can write to"
        ) from error
    cache.mark_used(target)
    cache.make_private()
    return target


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
