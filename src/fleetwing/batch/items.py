"""What the runner needs of a request file, whatever its format."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Protocol, Self

from fleetwing.frontend.inputs import ChatOptions
from fleetwing.params import SamplingParams
from fleetwing.protocols.common.protocol import Vocabulary
from fleetwing.results import Result
from fleetwing.system import expand_home

MAX_REQUESTS = 1_000_000

Record = dict[str, Any]
"""A response as JSON, less whatever depends on the request's place in its file."""

ORIGIN = "origin"
"""An answered record's key for its `release` and `hardware`, and `cut_at` if the context cut the reply."""


class StoredAnswer(NamedTuple):
    fingerprint: str
    record: Record

    @property
    def is_intact(self) -> bool:
        """Whether the record has what resuming reads. An edit may have spoilt that."""
        origin = self.record.get(ORIGIN, {})
        if not (isinstance(origin, dict) and isinstance(origin.get("cut_at", 0), int)):
            return False
        match self.record:
            case {"response": {"body": {"usage": {"prompt_tokens": int(), "completion_tokens": int()}}}}:
                choices, keys = self.record["response"]["body"].get("choices"), {"finish_reason"}
            case {"output_text": str()} if "response" not in self.record:
                choices, keys = self.record.get("choices", [self.record]), {"finish_reason", "output_text"}
            case _:
                return False
        return isinstance(choices, list) and all(isinstance(c, dict) and keys <= c.keys() for c in choices)


class EngineSetup(NamedTuple):
    """What the settings came to in a loaded engine."""

    formats: dict[str, str]  # of the weights and the KV cache, by their settings' names
    hardware: str
    max_model_len: int

    @classmethod
    def of(cls, runner_settings: Mapping[str, object], max_model_len: int) -> Self:
        settings = {name: str(value) for name, value in runner_settings.items()}
        formats = {name: settings[name] for name in ("quantization", "kv_dtype")}
        if (in_cloud := settings.get("cloud_quantization")) not in (None, formats["quantization"]):
            formats["quantization"] += f" with {in_cloud} in the cloud"
        chips = ("instruction_set", "card", "cloud_instruction_set", "cloud_card")
        hardware = " and ".join(dict.fromkeys(settings[name] for name in chips if name in settings))
        return cls(formats, hardware, max_model_len)


class DropInOptions(NamedTuple):
    """Given if a file is read for `llm_inference`, which does as Edge-LLM does wherever the two differ."""

    overridden: tuple[str, ...] = ()  # the top-level keys that flags set


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[dict[str, Any]]
    options: ChatOptions = field(default_factory=ChatOptions)
    apply_template: bool = True


@dataclass(frozen=True, slots=True)
class BatchItem:
    """A request that passed its format's checks."""

    prompt: ChatPrompt | str | list[int]
    params: SamplingParams
    pin_system_prompt: bool = False
    bypass_cache: bool = False
    asks_for_reuse: bool = False  # of any prefix, in so many words
    adapter_path: Path | None = None  # where `params.adapter` is
    layout: tuple[str, ...] = ()  # what changes its record besides the result, such as an echo


@dataclass(frozen=True, slots=True)
class ItemError:
    """A request that did not."""

    error: str


@dataclass(frozen=True, slots=True)
class ItemResult:
    """What the model made of a job."""

    result: Result
    prompt_text: str
    system_prompt_text: str
    model: str
    vocabulary: Vocabulary
    origin: Record = field(default_factory=dict)  # see `ORIGIN`


class RequestFile(Protocol):
    """A file that has been read, and knows how its answers are written.

    Each record carries its request's fingerprint, so that a later run can tell which answers still hold.
    """

    entries: list[BatchItem | ItemError]
    batch_size: int
    ignored_keys: set[str]
    models_named: set[str]

    def label(self, index: int) -> str:
        """How a message points the user to a request."""

    def answered(self, index: int, answer: ItemResult, fingerprint: str) -> Record: ...

    def failed(self, error: str, fingerprint: str) -> Record: ...

    def text_of(self, record: Record) -> str:
        """The generated text in an answered record."""

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        """The output file, in pieces, from a record for each entry."""

    def is_own(self, record: Record) -> bool:
        """Whether an answered record is in this file's format."""


# MERGED: Where the adapter that each request names is, by its file and by the command line.


def resolve_path(typed: str, request_file: Path) -> Path:
    """From the working directory, else from the file's folder. One that is in neither comes back as typed."""
    as_typed = expand_home(typed)
    from_windows = Path(PureWindowsPath(typed).as_posix())
    places = (base / path for path in (as_typed, from_windows) for base in (Path(), request_file.parent))
    return next(filter(os.path.exists, places), as_typed)


def bind_adapter(job: BatchItem, from_flags: Mapping[str, Path]) -> BatchItem | ItemError:
    """As with any setting, a flag wins over the file."""
    name = job.params.adapter
    if name is None:
        return job
    path = from_flags.get(name, job.adapter_path)
    if path is None:
        return ItemError(
            f"no adapter is named {name[:64]!r}; pass --adapters NAME=PATH, or list it in an Edge-LLM "
            "file's available_lora_weights"
        )
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises on some texts that are no path
        return ItemError(f"adapter {name[:64]!r}: there is nothing at {str(path)[:200]!r}; check the path")
    return replace(job, adapter_path=path)
