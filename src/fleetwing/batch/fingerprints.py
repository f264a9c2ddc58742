"""Names for "this request, under this model and these settings", which say when an answer can be kept."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import blake2b, file_digest
from pathlib import Path
from typing import Any

from fleetwing.batch.jobs import Chat, Job, Rejected
from fleetwing.batch.journal import Setup
from fleetwing.errors import ModelError
from fleetwing.system import expand_home
from fleetwing.text.messages import image_parts, image_path
from fleetwing.weights.schemes import SCHEME_FILES
from fleetwing.weights.vocab_map import VOCAB_MAP_FILE

# Threads, budgets, batch sizes and cache tiers are absent because they never change an answer.
_SETTINGS = (
    "quantization",
    "kv_dtype",
    "max_model_len",
    "attention_window",
    "sink_tokens",
    "thinking_closing",
)
# Unset, these leave no trace, so that answers stored by a release without them still match.
_SETTINGS_IF_SET = ("max_image_tokens",)
_PARAMS_WITHOUT_EFFECT = ("retention", "cache_salt", "cache_user", "priority", "speculate")

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "*processor_config.json",
    "additional_chat_templates/*.jinja",
    "model*.safetensors",
    *SCHEME_FILES,
)
# Reading gigabytes would delay every start. Training changes weights all over, so samples are enough.
_SAMPLES = 512
_SAMPLE_BYTES = 8192


def describe_setup(model_folder: Path, options: Mapping[str, Any]) -> Setup:
    """Goes by content, so a model that was moved is the same and one that was overwritten is not."""
    model_files = [path for pattern in _MODEL_FILES for path in sorted(model_folder.glob(pattern))]
    template = options["chat_template"]
    if template is not None:
        path = expand_home(template)
        template = _digest_files([path]) if os.path.isfile(path) else _digest(template)  # noqa: PTH113
    return {
        "model": _digest_files(model_files),
        "chat_template": template,
        "vocab_map": _digest_vocab_map(model_folder, options["vocab_map"]),
        "thinking_tags": ",".join(options["thinking_tags"] or ()) or None,
        **{name: options[name] for name in _SETTINGS},
        **{name: options[name] for name in _SETTINGS_IF_SET if options[name] is not None},
    }


def fingerprint_entries(entries: Iterable[Job | Rejected], setup: Setup) -> list[str]:
    """Equal requests are numbered, since each is a sample of its own. Position plays no other part."""
    setup_digest = _digest(setup)
    seen: Counter[str] = Counter()
    digest_adapter, digest_image = cache(_digest_adapter), cache(_digest_image)
    fingerprints = []
    for entry in entries:
        content = _digest(_content(entry, digest_adapter, digest_image))
        fingerprints.append(_digest([setup_digest, content, seen[content]]))
        seen[content] += 1
    return fingerprints


class FileDigests:
    """What is in the files that jobs name, so that two machines can tell whether they see the same."""

    def __init__(self) -> None:
        self._digest_adapter = cache(_digest_adapter)

    @staticmethod
    def of_image(named: str) -> str:
        return _digest_image(named)

    def of(self, job: Job) -> dict[str, str]:
        parts = image_parts(job.prompt.messages) if isinstance(job.prompt, Chat) else []
        named = [str(part.source) for part in parts if not part.is_url]
        digests = {name: _digest_image(name) for name in named if image_path(name)}
        if job.adapter_path is not None:
            digests[str(job.adapter_path)] = self._digest_adapter(job.adapter_path)
        return digests


def _content(
    entry: Job | Rejected, digest_adapter: Callable[[Path], str], digest_image: Callable[[str], str]
) -> Any:
    if isinstance(entry, Rejected):
        return entry.error
    # Defaults are left out, so that a parameter added in a later release changes no fingerprint.
    params = {
        field.name: value
        for field in dataclasses.fields(entry.params)
        if (value := getattr(entry.params, field.name)) != field.default
        and field.name not in _PARAMS_WITHOUT_EFFECT
    }
    if entry.adapter_path is not None:
        params["adapter"] = digest_adapter(entry.adapter_path)  # Its name plays no part.
    if not isinstance(entry.prompt, Chat):
        return [entry.prompt, params, *entry.layout]
    messages = [_by_content(message, digest_image) for message in entry.prompt.messages]
    return [dataclasses.replace(entry.prompt, messages=messages), params]


def _by_content(message: dict[str, Any], digest_image: Callable[[str], str]) -> dict[str, Any]:
    if isinstance(parts := message["content"], str):
        return message
    return message | {"content": [digest_image(part["image"]) if "image" in part else part for part in parts]}


def _digest_image(named: str) -> str:
    """Of every byte, since an edit to a picture can be anywhere. Its path plays no part."""
    if (path := image_path(named)) is None:
        return named
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file_digest(file, "sha256").hexdigest()
    return "unreadable"


def _digest_vocab_map(model_folder: Path, given: Path | None) -> str | None:
    path = given or model_folder
    if os.path.isdir(path):  # noqa: PTH112 - it never raises
        path /= VOCAB_MAP_FILE
    return _digest_files([path]) if given or path.exists() else None


def _digest_adapter(path: Path) -> str:
    try:
        folder = path if path.is_dir() else path.parent
        weights = sorted(path.glob("*adapter_model.safetensors")) if path.is_dir() else [path]
        return _digest_files([*weights, *folder.glob("adapter_config.json")])
    except (OSError, ModelError):
        return "unreadable"  # Its requests will fail, and no failure is kept.


def _digest(value: Any) -> str:
    return blake2b(json.dumps(value, sort_keys=True, default=vars).encode(), digest_size=12).hexdigest()


def _digest_files(paths: Iterable[Path]) -> str:
    hasher = blake2b(digest_size=12)
    for path in paths:
        try:
            size = path.stat().st_size
            hasher.update(size.to_bytes(8))
            with path.open("rb", buffering=0) as file:
                for offset in [*range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)), size - _SAMPLE_BYTES]:
                    file.seek(max(offset, 0))
                    hasher.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
    return hasher.hexdigest()
