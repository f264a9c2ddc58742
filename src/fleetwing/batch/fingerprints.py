"""Fingerprints: names for "this request, under this model and these settings".

A stored answer can stand for a request only if their fingerprints are equal.
"""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from hashlib import blake2b, sha256
from pathlib import Path
from typing import Any

from fleetwing.batch.items import BatchItem, ChatPrompt, ItemError
from fleetwing.config import EngineConfig
from fleetwing.errors import ModelError
from fleetwing.frontend.pooling import PoolingRequest
from fleetwing.frontend.text.messages import image_parts, image_path
from fleetwing.models import takes_long_factors
from fleetwing.models.layers.rope import short_context
from fleetwing.params import SamplingParams
from fleetwing.sources.adapters import adapter_files
from fleetwing.sources.base import ModelSource
from fleetwing.sources.digest import file_digest, files_digest
from fleetwing.sources.vocab_map import vocab_map_file
from fleetwing.system import expand_home

Setup = dict[str, Any]
"""The model and the engine settings that change answers."""

_PARAMS_WITHOUT_EFFECT = ("retention", "cache_salt", "cache_user", "priority", "speculate")


def describe_setup(source: ModelSource, config: EngineConfig) -> Setup:
    """Describes files by content, so a model that was moved is the same and an overwritten one is not.

    A format may still be "auto" here. Only a loaded engine knows what that comes to.
    """
    vocab_map = vocab_map_file(source, config.vocab_map)
    setup = {"model": source.digest(), **config.answer_settings()} | {
        "chat_template": _digest_template(config.chat_template),
        "vocab_map": vocab_map and file_digest(vocab_map),
        "thinking_tags": ",".join(config.thinking_tags or ()) or None,
        "max_model_len": _length_by_rope(source, config),
    }
    # What is unset leaves no trace, so that a setting added in a later release changes no fingerprint.
    return {name: value for name, value in setup.items() if value is not None}


def fingerprint_entries(
    entries: Iterable[BatchItem | ItemError],
    setup: Setup,
    digest_files: Callable[[list[Path]], str] = files_digest,
) -> list[str]:
    """One fingerprint for each entry. Position plays no part, but equal requests are numbered, as samples."""
    setup_digest = digest_json(setup)
    seen: Counter[str] = Counter()
    adapters, images = cache(partial(_digest_adapter, digest_files=digest_files)), cache(digest_image)
    fingerprints = []
    for entry in entries:
        content = digest_json(_content(entry, adapters, images))
        fingerprints.append(digest_json([setup_digest, content, seen[content]]))
        seen[content] += 1
    return fingerprints


def image_files(item: BatchItem) -> dict[str, Path]:
    """The files of an item's images, by the names that it gives them."""
    parts = image_parts(item.prompt.messages) if isinstance(item.prompt, ChatPrompt) else []
    named = (str(part.source) for part in parts if not part.is_url)
    return {name: path for name in named if (path := image_path(name))}


def digest_image(named: str) -> str:
    """The digest of an image file, whose path plays no part. A URL stands for itself."""
    if (path := image_path(named)) is None:
        return named
    with suppress(OSError, ValueError, ModelError):
        if path.is_file():
            return file_digest(path)
    return "unreadable"


def params_in_effect(params: SamplingParams) -> dict[str, Any]:
    """Those that change answers. Defaults are left out, so that a new parameter changes no fingerprint."""
    return {
        field.name: value
        for field in dataclasses.fields(params)
        if (value := getattr(params, field.name)) != field.default
        and field.name not in _PARAMS_WITHOUT_EFFECT
    }


def digest_json(value: Any) -> str:
    return blake2b(json.dumps(value, sort_keys=True, default=vars).encode(), digest_size=12).hexdigest()


def _content(
    entry: BatchItem | ItemError, digest_adapter: Callable[[Path], str], digest_of_image: Callable[[str], str]
) -> Any:
    if isinstance(entry, ItemError):
        return entry.error
    params = params_in_effect(entry.params)
    if entry.adapter_path is not None:
        params["adapter"] = digest_adapter(entry.adapter_path)  # Its name plays no part.
    if isinstance(entry.prompt, PoolingRequest):
        unread = (*_PARAMS_WITHOUT_EFFECT, "adapter", "field")
        asked = {name: value for name, value in vars(entry.prompt).items() if name not in unread}
        return [
            {name: value for name, value in asked.items() if value not in (None, False)},
            params,
            *entry.layout,
        ]
    if not isinstance(entry.prompt, ChatPrompt):
        return [entry.prompt, params, *entry.layout]
    messages = [_by_content(message, digest_of_image) for message in entry.prompt.messages]
    return [dataclasses.replace(entry.prompt, messages=messages), params, *entry.layout]


def _by_content(message: dict[str, Any], digest_of_image: Callable[[str], str]) -> dict[str, Any]:
    if isinstance(parts := message["content"], str):
        return message
    return message | {
        "content": [digest_of_image(part["image"]) if "image" in part else part for part in parts]
    }


def _length_by_rope(source: ModelSource, config: EngineConfig) -> str | None:
    """With LongRoPE, the lengths that have the same factors, and so the same answers."""
    if (short := short_context(source.config.text())) is None:
        return None
    is_long = takes_long_factors(source.config, config.max_model_len, config.attention_window)
    return f"above {short}" if is_long else f"at most {short}"


def _digest_template(template: str | Path | None) -> str | None:
    """A template's digest, which is the same for a file as for its text."""
    if template is None:
        return None
    if os.path.isfile(path := expand_home(template)):  # noqa: PTH113 - it never raises
        return file_digest(path)
    return sha256(os.fsencode(template)).hexdigest()


def _digest_adapter(path: Path, digest_files: Callable[[list[Path]], str]) -> str:
    try:
        return digest_files(adapter_files(path))
    except (OSError, ModelError):
        return "unreadable"  # Its requests will fail, and no failure is kept.
