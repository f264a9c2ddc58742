"""The prompts of a run, and the digests by which a resumed run knows them again."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from fleetwing.batch.datasets import Conversation, read_prompts
from fleetwing.batch.fingerprints import digest_image
from fleetwing.batch.items import resolve_path
from fleetwing.frontend.text.messages import image_path, url_scheme


class Prompts(NamedTuple):
    """The conversations that a head is trained on."""

    conversations: list[Conversation]
    digests: dict[str, str]  # of the prompts as they are written, and of any image files that they name
    files: list[Path]  # all that they were read from


def read_prompt_files(paths: Sequence[Path]) -> Prompts:
    """Reads the prompts in these files. An image is looked for as in a request file."""
    found = [(path, conversation) for path in paths for conversation in read_prompts(path)]
    conversations = [conversation for _, conversation in found]
    digests, images, files = {"prompts": _digest(conversations)}, [], list(paths)
    for path, conversation in found:
        for part in _named_images(conversation):
            if not url_scheme(part["image"]):
                part["image"] = str(resolve_path(part["image"], path))
            images.append(digest_image(part["image"]))
            files += filter(None, [image_path(part["image"])])
    if images:
        digests["images"] = _digest(images)
    return Prompts(conversations, digests, files)


def _named_images(conversation: Conversation) -> Iterator[dict[str, Any]]:
    """A faulty part is left for the chat to report."""
    for message in conversation:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and isinstance(part.get("image"), str):
                yield part


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
