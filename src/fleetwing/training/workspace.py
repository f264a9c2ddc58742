"""The files of a training run. Each appears whole or not at all, so a run can stop anywhere and go on."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from fleetwing.batch.files import FileError, OutputFile, explained
from fleetwing.sources.config import read_json

RUN_VERSION = 2  # of run.json
VERSION = 1  # of the head, and of the files of tensors
Tensors = dict[str, torch.Tensor]


class Workspace:
    """A run's state: the folder `training` beside the head. Its files are as private as the `sources`."""

    def __init__(self, output: Path, sources: Sequence[Path]) -> None:
        self.folder = output / "training"
        self._output = output
        self._record = self.folder / "run.json"
        self._sources = sources

    def open(
        self,
        setup: Mapping[str, Any],
        as_version_1: Callable[[], Mapping[str, Any]],
        *,
        resume: bool,
        restart: bool,
    ) -> None:
        """`setup` is all that the stored work depends on, and `as_version_1` gives it in the older form."""
        output = self._output
        found = read_json(self._record) if self._record.exists() else {}
        if not {"version", "prompts", "model"} <= found.keys():
            for name in ("training", "config.json", "model.safetensors"):
                if (taken := output / name).is_file() or (taken.is_dir() and any(taken.iterdir())):
                    raise FileError(f"{taken} exists and is not from a training run; choose another folder")
        elif restart:
            self._remove_tensors()
        elif not resume:
            raise FileError(f"{output} holds an earlier run; add --resume to go on, or --restart")
        else:
            is_old = found["version"] == 1
            wanted = {"version": 1, **as_version_1()} if is_old else {"version": RUN_VERSION, **setup}
            if changed := [_as_typed(key) for key in wanted | found if found.get(key) != wanted.get(key)]:
                raise FileError(
                    f"the run in {output} differs in {', '.join(changed)}; undo that, or --restart"
                )
        with explained(f"cannot prepare {self.folder}", "fix that or choose another folder"):
            self.folder.mkdir(exist_ok=True)
        OutputFile(str(self._record), self._sources).write_json({"version": RUN_VERSION, **setup})

    def discard(self) -> None:
        """Removes the run's own files, and the folder unless someone has put others there."""
        self._remove_tensors()
        with suppress(OSError):
            self._record.unlink()
            self.folder.rmdir()

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, tensors: Tensors) -> None:
        save_tensors(self._path(name), tensors, self._sources)

    def load(self, name: str) -> Tensors:
        """Maps the tensors stored under this name."""
        try:
            return safetensors.torch.load_file(self._path(name))
        except (OSError, SafetensorError) as error:
            raise FileError(f"{self._path(name)} is damaged ({error}); delete it and --resume") from error

    def _remove_tensors(self) -> None:
        with explained(f"cannot clear {self.folder}", "fix that or choose another folder"):
            for path in [self._path("state"), *self.folder.glob("answers-[0-9]*.safetensors")]:
                path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _as_typed(key: str) -> str:
    return key if key in ("version", "prompts", "images") else "--" + key.replace("_", "-")


def save_tensors(path: Path, tensors: Tensors, sources: Sequence[Path] = ()) -> None:
    whole = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    OutputFile(str(path), sources).write_bytes(
        [safetensors.torch.save(whole, {"format": "pt", "version": str(VERSION)})]
    )
