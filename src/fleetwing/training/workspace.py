"""The files of a training run. Each appears whole or not at all, so a run can stop anywhere and go on."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from fleetwing.batch.destination import Destination
from fleetwing.batch.errors import FileError, explained
from fleetwing.weights.json_files import read_json

logger = logging.getLogger("fleetwing")

VERSION = 1
Tensors = dict[str, torch.Tensor]


class Workspace:
    """The folder `training`, inside that of the head. `setup` is all that the stored work depends on."""

    def __init__(self, output: Path, setup: Mapping[str, Any], *, resume: bool, restart: bool) -> None:
        self.folder = output / "training"
        record, wanted = self.folder / "run.json", {"version": VERSION, **setup}
        if record.exists() and not restart:
            if not resume:
                raise FileError(f"{output} holds an earlier run; add --resume to go on, or --restart")
            found = read_json(record)
            # A release that trained on text alone kept no digest of images.
            if wanted.keys() - found.keys() == {"images"} and found.items() <= wanted.items():
                logger.warning(
                    "The answers stored in %s leave out prompts with images; --restart adds them", output
                )
                _write_record(record, found := wanted)
            if changed := [_as_typed(key) for key in wanted | found if found.get(key) != wanted.get(key)]:
                raise FileError(
                    f"the run in {output} differs in {', '.join(changed)}; undo that, or --restart"
                )
            return
        if not record.exists():
            for name in ("training", "config.json", "model.safetensors"):
                if (taken := output / name).is_file() or (taken.is_dir() and any(taken.iterdir())):
                    raise FileError(f"{taken} exists and is not from a training run; choose another folder")
        with explained(f"cannot prepare {self.folder}", "fix that or choose another folder"):
            if record.exists():
                shutil.rmtree(self.folder)
            self.folder.mkdir(exist_ok=True)
        _write_record(record, wanted)

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, tensors: Tensors) -> None:
        save_tensors(self._path(name), tensors)

    def load(self, name: str) -> Tensors:
        """They are mapped, not read."""
        try:
            return safetensors.torch.load_file(self._path(name))
        except (OSError, SafetensorError) as error:
            raise FileError(f"{self._path(name)} is damaged ({error}); delete it and --resume") from error

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _write_record(path: Path, record: Mapping[str, Any]) -> None:
    Destination(str(path)).write([json.dumps(record, indent=2), "\n"])


def _as_typed(key: str) -> str:
    return key if key in ("version", "prompts", "images") else "--" + key.replace("_", "-")


def save_tensors(path: Path, tensors: Tensors) -> None:
    whole = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    Destination(str(path)).write_bytes(
        [safetensors.torch.save(whole, {"format": "pt", "version": str(VERSION)})]
    )
