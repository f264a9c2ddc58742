"""The JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.unicode import EncodingError, decode_text


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from error
    except (EncodingError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def is_superseded(file: Path) -> bool:
    """Whether it is an `added_tokens.json` that nothing reads, as `tokenizer_config.json` has that list."""
    config = file.with_name("tokenizer_config.json")
    return (
        file.name == "added_tokens.json" and config.exists() and "added_tokens_decoder" in read_json(config)
    )


def shard_names(index: Path) -> list[str]:
    """The files among which a safetensors index divides the tensors."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map from tensor names to files")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file in its folder")
    return sorted(set(shards.values()))
