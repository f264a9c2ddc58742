"""Ollama's store: `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, which are files in `blobs/`.

Newer releases write to `manifests-v2`, which wins. There a manifest may be a list of others, one for each of
Ollama's runners, of which only some were downloaded.

A model's system prompt and sampling parameters become its defaults. Its template is in Go, which we do not
run: the Jinja template in the GGUF file serves, and the stop words that went with the other are left out.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.sources.config import read_json, read_template
from fleetwing.sources.local.listed import ListedSource
from fleetwing.sources.local.model import PARTIAL, LocalModel, is_file, names_in, small_json
from fleetwing.system import expand_home

logger = logging.getLogger("fleetwing")

# Where the Linux service keeps them: by Ollama's installer, by distributions' packages, and as a snap.
SERVICE_STORES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
MANIFEST_FOLDERS = ("manifests", "manifests-v2")
_RUNNERS = ("llamacpp", "ggml", "mlx")  # from the one whose files suit us best
_COPY = re.compile(r"llamacpp:[0-9a-f]{64}")  # a second name for a converted model, for older releases' sake
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_KNOWN = {"model", "projector", "template", "prompt", "system", "params", "messages", "license", "embed"}
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_SAMPLING |= {"repeat_penalty": "repetition_penalty"}
_REPEAT_LAST_N = 64  # Ollama's default
# The system prompt takes the form of the first message, as some templates take only text and some only parts.
_DEFAULT_SYSTEM = (
    "{% if messages and messages[0].role not in ('system', 'developer') %}"
    "{% set default_system = TEXT %}"
    "{% set messages = [{'role': 'system', 'content': default_system if messages[0].content is string "
    "else [{'type': 'text', 'text': default_system}]}] + messages %}{% endif %}"
)


def stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [expand_home(place) for place in (chosen, "~/.ollama/models", *SERVICE_STORES) if place]


def models_in(store: Path) -> Iterator[LocalModel]:
    folders = [store / name for name in MANIFEST_FOLDERS]
    for _ in ("host", "namespace", "model"):
        folders = [folder / name for folder in folders for name in names_in(folder)]
    manifests: dict[str, dict[str, Path]] = {}  # by name and tag
    for folder in folders:
        name = "/".join(folder.parts[-3:]).replace("%3A", ":")
        name = re.sub(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?", "", name)
        tags = manifests.setdefault(name, {})
        for tag in names_in(folder):
            is_hidden = tag.startswith(".") or _COPY.fullmatch(f"{name}:{tag}")
            if not is_hidden and (tag not in tags or is_file(folder / tag)):
                tags[tag] = folder / tag
    for name, tags in manifests.items():
        for tag, manifest in tags.items():
            aliases = (name,) if tag == "latest" or "latest" not in tags else ()
            yield _with_layers(LocalModel(f"{name}:{tag}", manifest, "ollama", store, (), aliases))


def _with_layers(model: LocalModel) -> LocalModel:
    """`model.path` is still its manifest."""
    try:
        if not (manifests := _manifests(model)):
            return replace(model, problem=PARTIAL)
        layers, *others = (_layers(model.store, each) for each in manifests)
        config = manifests[0].get("config")
        is_remote = bool(config) and bool(small_json(_blob(model.store, config)).get("remote_host"))
    except (AttributeError, KeyError, TypeError, ValueError):
        return replace(model, problem="damaged manifest")
    parts = tuple(path for kind, path in layers if kind == "model")
    kinds = {kind for kind, _ in layers}
    problem = None
    if is_remote:
        problem = "a cloud model"
    elif "adapter" in kinds:
        problem = "has an adapter layer"
    elif not parts or "tensor" in kinds:
        problem = "not GGUF"
    elif unknown := sorted(kinds - _KNOWN - {"draft"}):  # A draft changes no answer.
        problem = f"unknown layer {unknown[0]}"
    elif not all(is_file(path) for kind, path in layers if kind != "license"):
        problem = "missing or unreadable blob" if names_in(model.store / "blobs") else PARTIAL
    return replace(
        model,
        path=parts[0] if parts else model.path,
        files=tuple(path for each in (layers, *others) for _, path in each),
        problem=problem,
        parts=parts,
        tower=next((path for kind, path in layers if kind == "projector"), None),
        layers=tuple(layers),
    )


def _manifests(model: LocalModel) -> list[Any]:
    """The model's manifest, or those of its list that are here, with the one to run first."""
    manifest = small_json(model.path)
    if "manifests" not in manifest:
        return [manifest]
    listed = [each for runner in _RUNNERS for each in manifest["manifests"] if each.get("runner") == runner]
    found = (each if each.get("layers") else small_json(_blob(model.store, each)) for each in listed)
    return [each for each in found if each]


def _layers(store: Path, manifest: Any) -> list[tuple[str, Path]]:
    """Each one's kind and file. A manifest among them is there only so that older releases keep it."""
    own = (layer for layer in manifest["layers"] or () if ".manifest." not in layer["mediaType"])
    return [(layer["mediaType"].removeprefix(_LAYER), _blob(store, layer)) for layer in own]


def _blob(store: Path, layer: Any) -> Path:
    """Only a digest is taken, so no manifest can name a file elsewhere. Old stores have a colon."""
    if not (match := _DIGEST.fullmatch(layer["digest"])):
        raise ValueError("not a digest")
    path, older = (store / "blobs" / f"sha256{mark}{match[1]}" for mark in "-:")
    return older if not is_file(path) and is_file(older) else path


class OllamaSource(ListedSource):
    """A GGUF model with the defaults that its manifest adds."""

    def __init__(self, model: LocalModel, is_draft: bool) -> None:
        super().__init__(model, is_draft)
        self._layers = dict(model.layers)
        if "messages" in self._layers and not is_draft:
            logger.warning("The example messages in the Modelfile of %s are not used", model.name)

    def chat_templates(self) -> dict[str, str]:
        templates = super().chat_templates()
        if "system" not in self._layers or not (text := read_template(self._layers["system"], ModelError)):
            return templates
        start = _DEFAULT_SYSTEM.replace("TEXT", json.dumps(text, ensure_ascii=False))
        return {name: start + template for name, template in templates.items()}

    def generation_settings(self) -> list[tuple[Path, dict[str, Any]]]:
        found = super().generation_settings()
        if file := self._layers.get("params"):
            params = read_json(file)
            stated = {_SAMPLING[key]: value for key, value in params.items() if key in _SAMPLING}
            settings = found[-1][1] | stated
            if "repeat_penalty" in params:  # It was chosen for a window, and would hurt over a whole context.
                settings["repeat_last_n"] = params.get("repeat_last_n", _REPEAT_LAST_N)
            if stated.keys() - {"repetition_penalty"}:
                settings["do_sample"] = settings.get("temperature") != 0
            found.append((file, settings))
        return found

    def processor_files(self) -> list[Path]:
        own = [self._layers[kind] for kind in ("system", "params") if kind in self._layers]
        return [*super().processor_files(), *own]
