"""Whether Fleetwing runs a model, and for what. Only headers and small files are read for that."""

import functools
import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from fleetwing.errors import FleetwingError
from fleetwing.models import Model, trace_model
from fleetwing.models.vision.tower import has_tower
from fleetwing.sources import cache, open_local
from fleetwing.sources.base import ModelSource
from fleetwing.sources.digest import file_stamp, known_model_digest
from fleetwing.sources.local.model import LocalModel, printable

Use = Literal["chat", "complete", "embed", "rerank", "images"]
_MOST_REASON_CHARS = 70


class Support(NamedTuple):
    """What a model is good for here. A generator with no chat template can only `complete` a text."""

    uses: tuple[Use, ...]  # empty if we do not run it,
    error: str | None = None  # and then the message that loading it would give
    weights_key: str | None = None  # what its packed weights are named after, if known without hashing

    @property
    def reason(self) -> str | None:
        """The error in a few words, without paths or advice."""
        if self.error is None:
            return None
        if found := re.search(r" has (\S+) = (.{1,40}?), which is not supported", self.error):
            key = "family" if found[1] in ("model_type", "general.architecture") else found[1]
            return f"unsupported {key} " + found[2].strip('["]')
        text = re.sub(r"(?<!\S)(?:[A-Z]:)?[/\\]\S*[^\s:,.]", _file_name, self.error)
        text = re.split(r"[.;] ", text)[0].rstrip(".")
        return text if len(text) <= _MOST_REASON_CHARS else text[: _MOST_REASON_CHARS - 3] + "..."


def uses_of(model: Model) -> tuple[Use, ...]:
    program = model.program
    uses: list[Use] = [program.pooling.task] if program.pooling else []
    if program.head:
        uses.append("chat" if model.source.chat_templates() else "complete")
    return (*uses, "images") if program.head and has_tower(program) else tuple(uses)


def check_support(source: ModelSource) -> Support:
    """Traces the model under default settings."""
    try:
        return Support(uses_of(trace_model(source)))
    except (FleetwingError, OSError) as error:
        return Support((), printable(error))


def local_support(model: LocalModel) -> Support:
    """As `check_support`, but it never raises or logs. The answer is kept until a file changes."""
    if model.problem:
        return Support((), model.problem)
    record = _record_name(model)
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        kept = json.loads(cache.read_record("checks", record))
        return Support(tuple(kept["uses"]), kept["error"], kept["weights_key"])
    try:
        with _quietly():
            source = open_local(model)
            support = check_support(source)._replace(weights_key=weights_key(source))
    except FleetwingError as error:
        support = Support((), printable(error))
    except Exception as error:  # One odd file must not hide the other models.
        return Support((), printable(f"{type(error).__name__}: {error}"))
    if "Cannot read" not in (support.error or ""):  # That may pass.
        cache.keep_record("checks", record, json.dumps(support._asdict()).encode())
    return support


def weights_key(source: ModelSource) -> str | None:
    """The key of its packed weights, if known without hashing. This finds those with no owner's note."""
    with suppress(FleetwingError, OSError):
        digest = known_model_digest(source.config_files(), source.weight_files())
        return digest and digest[:32]
    return None


def _record_name(model: LocalModel) -> str:
    return _name_for_files(model.files, _release(), model.path)


@functools.cache
def _release() -> str:
    """Names the code that decides. A version would not do, as the source can change under one."""
    root = Path(__file__).parents[1]
    files = (file for package in ("models", "ir", "sources") for file in (root / package).rglob("*.py"))
    return _name_for_files(sorted(files))


def _name_for_files(files: Iterable[Path], *others: object) -> str:
    """A name that changes when any of the files does."""
    stamps = [*others]
    for file in files:
        with suppress(OSError):
            stamps.append((file, *file_stamp(file.stat())))
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]


def _file_name(path: re.Match[str]) -> str:
    name = os.path.basename(path[0])  # noqa: PTH119
    return name if name.endswith(".json") else "the file" if "." in name or "-" in name else "it"


@contextmanager
def _quietly() -> Iterator[None]:
    """Drops what this thread logs. A server's other threads log on."""
    logger, thread = logging.getLogger("fleetwing"), threading.get_ident()

    def is_of_another(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_of_another)
    try:
        yield
    finally:
        logger.removeFilter(is_of_another)
