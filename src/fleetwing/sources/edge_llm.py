"""TensorRT Edge-LLM's engine and ONNX folders. We run neither, so this finds the model to pass instead.

The evidence, best first: the source that an export records, a checkpoint of the same sizes where that tool's
guides put one, and the family and sizes in its config. The advice always says which of these it rests on.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.sources import hub
from fleetwing.sources.config import read_optional_json
from fleetwing.sources.vocab_map import VOCAB_MAP_FILE

KINDS = {".engine": "a TensorRT engine", ".plan": "a TensorRT engine", ".onnx": "an ONNX export"}
_CONFIGS = ("config.json", "config_world*.json", "base_config.json", "draft_config.json")
_TEMPLATE = "processed_chat_template.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_SIZES = {"num_hidden_layers": "layers", "hidden_size": "hidden size", "vocab_size": "vocabulary"}
_TOWER_SIZES = ("depth", "num_hidden_layers", "hidden_size", "out_hidden_size")
# Where its guides keep checkpoints. NAME is that of the export's folder, as in `engines/NAME`.
_CHECKPOINTS = ("quantized", "quantized-*", "quantized/NAME", "merged", "hf", "checkpoints/*", ".")
_IN_HUB_CACHE = re.compile(r"models--([^/\\]+)--([^/\\]+)[/\\]snapshots[/\\]")
# A folder of any size may be passed by mistake, so the search is bounded.
_DEPTH, _MOST_FOLDERS, _MOST_LISTED = 3, 200, 4


@dataclass(frozen=True)
class Export:
    """One exported or built part of a model: its language model, its vision tower or a draft."""

    folder: Path
    kind: str
    config: dict[str, Any]
    config_name: str

    @property
    def is_draft(self) -> bool:
        roles = self.config.get("engine_role"), self.config.get("model_type")
        return self.config_name == "draft_config.json" or any(str(each).endswith("draft") for each in roles)

    @property
    def is_tower(self) -> bool:
        return "vision_config" in self.config or "embd_layer" in self.config

    @property
    def vocab_map(self) -> Path | None:
        return self.folder / VOCAB_MAP_FILE if self.config.get("reduced_vocab_size") else None

    @property
    def draft_method(self) -> str | None:
        """Edge-LLM's name for the speculation that it was exported for, such as `eagle3` or `mtp`."""
        method = self.config.get("spec_decode_type")
        if isinstance(method, str) and method != "none":
            return method
        method, _, role = str(self.config.get("model_type")).rpartition("_")
        return method if role in ("base", "draft") else None

    def fits(self, checkpoint: Path) -> bool:
        """Whether a folder is a checkpoint that has all the sizes which this records, and it records some."""
        weights = (*_WEIGHTS, "pytorch_model.bin") if self.is_draft else _WEIGHTS
        if not any(os.path.exists(checkpoint / name) for name in weights):  # noqa: PTH110 - it never raises
            return False
        own, other = _sizes(self.config), _sizes(_read(checkpoint / "config.json"))
        return bool(own) and all(other.get(key) == size for key, size in own.items())

    def advice(self) -> str:
        """Sentences that say which checkpoint to pass for it."""
        name, file = self.recorded_source()
        places = self._places_of(name) if name else []
        recorded = f"which its {file} records as its source."
        if usable := [each for each in places if self.fits(each)]:
            return f"Pass {usable[0]}, {recorded}"
        if cached := _IN_HUB_CACHE.search(name):
            return f"Pass {cached[1]}/{cached[2]}, {recorded}"
        if not places and hub.REPO_ID.fullmatch(name) and "/" in name and "quantized" not in name.split("/"):
            return f"Pass {name}, {recorded} If that is a folder on another machine, copy it here."
        known = f"Its {file} records the source {name}, which is no usable checkpoint here. " if name else ""
        if beside := self._checkpoints_beside():
            return (
                f"{known}Pass the checkpoint that it was made from. That may be "
                f"{' or '.join(map(str, beside))}, going by its place and sizes alone."
            )
        what = "head" if self.is_draft else "model"
        return (
            f"{known}Pass the Hugging Face {what} that it was made from, as a hub id or a folder of "
            f"safetensors.{self._description()}"
        )

    def recorded_source(self) -> tuple[str, str]:
        """What the exporter or the builder was given as its model, and the file that says so."""
        template = {} if self.is_draft else _read(self.folder / _TEMPLATE)
        records = (
            (self.config.get("checkpoint_dir"), self.config_name),
            (template.get("model_path"), _TEMPLATE),
            (self.config.get("_name_or_path"), self.config_name),
        )
        for name, file in records:
            # A template that comes with the exporter has its family there.
            if isinstance(name, str) and name.isprintable() and name not in ("", self.config.get("model")):
                return name[:512], file
        return "", ""

    def _places_of(self, name: str) -> list[Path]:
        """A recorded path may be relative to any folder above, in which the exporter was run."""
        places = (base / name for base in (Path(), *islice(self.folder.absolute().parents, _DEPTH + 1)))
        return list(filter(os.path.isdir, places))

    def _checkpoints_beside(self) -> list[Path]:
        """Those in the nearest folder above that has any."""
        folder = Path(os.path.abspath(self.folder))  # noqa: PTH100 - it keeps links, and drops `..`
        for inner in islice((folder, *folder.parents), _DEPTH):
            for root in inner.parents[:2]:
                names = _CHECKPOINTS if root == inner.parent else ("quantized/NAME",)
                if found := [each for each in _matching(root, names, inner) if self.fits(each)]:
                    return found[:_MOST_LISTED]
        return []

    def _description(self) -> str:
        family = self.config.get("model") or self.config.get("model_type")
        sizes = _sizes(self.config)
        facts = [f"family {family[:64]!r}"] if isinstance(family, str) else []
        facts += [f"{word} {sizes[key]:,}" for key, word in _SIZES.items() if key in sizes]
        return f" Its {self.config_name} gives only: {', '.join(facts)}." if facts else ""


def exports_in(folder: Path) -> list[Export]:
    """The exports in the folder itself. A base model and a draft that were built together are two."""
    suffixes = {Path(name).suffix for name in _names_in(folder)}
    kind = next((kind for suffix, kind in KINDS.items() if suffix in suffixes), None)
    if kind is None:
        return []
    files = [file for pattern in _CONFIGS for file in sorted(folder.glob(pattern))]
    return [Export(folder, kind, _read(file), file.name) for file in files or [folder / "config.json"]]


def exports_under(folder: Path) -> list[Export]:
    """The exports in the folder, or else Edge-LLM's exports in the folders below it."""
    if own := exports_in(folder):
        return own
    below = (export for each in islice(_folders_below(folder), _MOST_FOLDERS) for export in exports_in(each))
    return [each for each in below if "edgellm_version" in each.config or "builder_config" in each.config]


def describe_exports(folder: Path, *, wants_draft: bool = False) -> str | None:
    """What the folder holds and what to pass in its place, if it has exports."""
    exports = exports_under(folder)
    if not exports:
        return None
    kinds = " and ".join(dict.fromkeys(each.kind for each in exports))
    opening = f"{kinds}, which Fleetwing does not run."
    drafts = [each for each in exports if each.is_draft]
    if wants_draft and drafts:
        return f"{opening} {_draft_advice(drafts[0])}"
    models = [each for each in exports if not each.is_draft]
    # A tower is part of its model's checkpoint, so it matters only alone, or if it alone knows the source.
    if any(not each.is_tower for each in models):
        models = [each for each in models if not each.is_tower or each.recorded_source()[0]]
    places: dict[str, Path] = {}
    for each in models:
        extra = (
            f" To keep its reduced vocabulary, add vocab_map={str(each.vocab_map)!r}."
            if each.vocab_map
            else ""
        )
        places.setdefault(each.advice() + extra, each.folder)
    sentences = [text if place == folder else f"For {place}: {text}" for text, place in places.items()]
    if len(sentences) > _MOST_LISTED:
        sentences[_MOST_LISTED:] = ["It holds more: pass one's folder to learn its model."]
    if not models:
        sentences.append("It is a draft, so pass its base model as the model.")
    if drafts and len(places) < 2:
        sentences.append(f"For the draft: {_draft_advice(drafts[0])}")
    return " ".join([opening, *sentences])


def _draft_advice(draft: Export) -> str:
    match draft.draft_method:
        case "mtp":
            return (
                'Pass nothing, as an MTP head is in its model\'s checkpoint. speculation="mtp" asks for it.'
            )
        case "eagle3" | None:
            return f"{draft.advice()} A head goes in draft_model=PATH."
        case method:
            return f"Leave it out, as Fleetwing has no drafts of the kind {method[:64]!r}."


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    """The sizes that an export copies from its checkpoint's config."""
    text: dict[str, Any] = next(
        (config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict)), {}
    )
    tower = config["vision_config"] if isinstance(config.get("vision_config"), dict) else {}
    sizes = {
        key: text.get(key, config.get(key)) for key in (*_SIZES, "num_attention_heads", "draft_vocab_size")
    }
    sizes |= {f"vision_config.{key}": tower.get(key) for key in _TOWER_SIZES}
    return {key: size for key, size in sizes.items() if type(size) is int}


def _matching(root: Path, patterns: tuple[str, ...], inner: Path) -> Iterator[Path]:
    for pattern in patterns:
        yield from (
            sorted(root.glob(pattern)) if "*" in pattern else [root / pattern.replace("NAME", inner.name)]
        )


def _folders_below(folder: Path) -> Iterator[Path]:
    """The nearest come first."""
    waiting = [(folder, 0)]
    for parent, depth in waiting:
        for name in _names_in(parent) if depth <= _DEPTH else ():
            if not name.startswith(".") and os.path.isdir(child := parent / name):  # noqa: PTH112
                waiting.append((child, depth + 1))
                yield child


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(entry.name for entry in folder.iterdir())
    return []


def _read(file: Path) -> dict[str, Any]:
    """A broken file only makes the advice less exact."""
    with suppress(ModelError, OSError):
        return read_optional_json(file)
    return {}
