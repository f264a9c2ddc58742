"""Weights that were published only as `pytorch_model.bin`, as some EAGLE heads are."""

import shutil
import tempfile
from pathlib import Path

import xxhash

from fleetwing.errors import ModelError
from fleetwing.system import cache_folder
from fleetwing.weights.hub import DRAFT, PICKLED_WEIGHTS


def as_safetensors(folder: Path) -> Path:
    """The folder itself if it has safetensors, else a converted copy in the cache."""
    if next((name for name in DRAFT.weights if (folder / name).exists()), None) != PICKLED_WEIGHTS:
        return folder
    source = folder / PICKLED_WEIGHTS
    try:
        status, config = source.stat(), (folder / "config.json").read_bytes()
        stamp = repr((source.resolve(), status.st_size, status.st_mtime_ns, config))
        target = cache_folder() / "converted" / xxhash.xxh3_64_hexdigest(stamp.encode())
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                draft = Path(scratch, "model")
                draft.mkdir()
                _convert(source, draft / "model.safetensors")
                shutil.copyfile(folder / "config.json", draft / "config.json")
                if not target.exists():  # Another process may have been quicker.
                    draft.rename(target)
    except OSError as error:
        raise ModelError(f"Cannot convert {source} to safetensors: {error}") from error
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
