"""Migrates the answers and training runs of format version 1, and is needed for nothing else.

That version knew a model, template, map or adapter by samples of its files, and took settings as typed. So
its fingerprints are worked out again here. An answer that matches one is given the current one, and from then
on goes by every byte.
"""

import os
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from pathlib import Path

from fleetwing.batch.fingerprints import Setup, digest_json, fingerprint_entries
from fleetwing.batch.items import ORIGIN, BatchItem, ItemError, Record, StoredAnswer
from fleetwing.batch.openai_batch import ID_PREFIX
from fleetwing.config import EngineConfig
from fleetwing.errors import ModelError
from fleetwing.sources.base import ModelSource
from fleetwing.sources.vocab_map import vocab_map_file
from fleetwing.system import expand_home

_SETTINGS = (
    "quantization",
    "kv_dtype",
    "max_model_len",
    "attention_window",
    "sink_tokens",
    "thinking_closing",
)
_SAMPLES, _SAMPLE_BYTES = 512, 8192


def describe_setup(source: ModelSource, config: EngineConfig) -> Setup:
    """What version 1 would have stored for this run."""
    template = config.chat_template
    if template is not None:
        path = expand_home(template)
        template = _sample([path]) if os.path.isfile(path) else digest_json(template)  # noqa: PTH113
    vocab_map = vocab_map_file(source, config.vocab_map)
    return {
        "model": _sample(source.version_1_files()),
        "chat_template": template,
        "vocab_map": vocab_map and _sample([vocab_map]),
        "thinking_tags": ",".join(config.thinking_tags or ()) or None,
        **{name: getattr(config, name) for name in _SETTINGS},
        **({"max_image_tokens": limit} if (limit := config.max_image_tokens) else {}),
    }


def is_version_1(answer: StoredAnswer) -> bool:
    return ORIGIN not in answer.record


class AnswerMigration:
    """Gives answers of version 1 the current fingerprints of their requests. `setup` is version 1's."""

    def __init__(
        self, entries: Sequence[BatchItem | ItemError], fingerprints: Sequence[str], setup: Setup
    ) -> None:
        old = fingerprint_entries(entries, setup, _sample)
        self._current = dict(zip(old, zip(fingerprints, entries, strict=True), strict=True))
        self._max_model_len = setup["max_model_len"]

    def __call__(self, answer: StoredAnswer) -> StoredAnswer:
        """Returns the answer in the current format, or as it is if it answers no request of this file."""
        fingerprint, item = self._current.get(answer.fingerprint, ("", None))
        if not isinstance(item, BatchItem):
            return answer
        record: Record = answer.record | {ORIGIN: {"release": None, "hardware": None}}
        if cut_at := self._cut_at(record, item):
            record[ORIGIN]["cut_at"] = cut_at
        if "response" in record:
            record["id"] = ID_PREFIX + fingerprint
        else:
            record["fingerprint"] = fingerprint
        return StoredAnswer(fingerprint, record)

    def _cut_at(self, record: Record, item: BatchItem) -> int | None:
        """The length of the context that may have cut the reply, as far as its record tells."""
        if "response" in record:
            body = record["response"]["body"]
            cut = sum(choice["finish_reason"] == "length" for choice in body["choices"])
            limit, usage = item.params.max_tokens, body["usage"]
            if cut and (limit is None or 0 < usage["completion_tokens"] < cut * limit):
                return int(usage["prompt_tokens"] + usage["completion_tokens"] // cut)
            return None
        # A response file counts no tokens, so only a length that was typed is known.
        is_cut = any(each["finish_reason"] == "max-length" for each in record.get("choices", [record]))
        return self._max_model_len if is_cut else None


def _sample(paths: Iterable[Path]) -> str:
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
