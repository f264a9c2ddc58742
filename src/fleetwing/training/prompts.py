"""The prompts of a run, and the digests by which a resumed run knows them again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from fleetwing.batch.datasets import RawConversation, read_prompts
from fleetwing.batch.fingerprints import digest_image
from fleetwing.batch.items import resolve_images
from fleetwing.frontend.text.messages import image_path


class Prompts(NamedTuple):
    """The conversations that a head is trained on."""

    conversations: list[RawConversation]
    digests: dict[str, str]  # of the prompts as they are written, and of any image files that they name
    files: list[Path]  # all that they were read from


def read_prompt_files(paths: Sequence[Path]) -> Prompts:
    """Reads the prompts in these files. An image is looked for as in a request file."""
    found = [(path, conversation) for path in paths for conversation in read_prompts(path)]
    conversations = [conversation for _, conversation in found]
    digests = {"prompts": _digest(conversations)}
    images = [image for path, conversation in found for image in resolve_images(conversation, path)]
    if images:
        digests["images"] = _digest(list(map(digest_image, images)))
    return Prompts(conversations, digests, [*paths, *filter(None, map(image_path, images))])


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
