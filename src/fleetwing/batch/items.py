"""What a batch is made of, whatever its file's format: items, their results, and stored answers.

A format is a `RequestFile`. It turns each request into a `BatchItem` or an `ItemError`, turns each
`ItemResult` into a JSON record, and writes the output from the records. The runner and the journal see no
more.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Protocol, Self

from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.pooling import PoolingCall, PoolingRequest
from fleetwing.frontend.tasks import Task
from fleetwing.frontend.text.infill import Infill
from fleetwing.frontend.text.messages import url_scheme
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams
from fleetwing.results import Result
from fleetwing.system import expand_home

MAX_REQUESTS = 1_000_000

Record = dict[str, Any]
"""A response as JSON, without whatever depends on the request's position in its file."""

ORIGIN = "origin"
"""An answered record's key for its `release` and `hardware`, and `cut_at` if the context cut any text."""


class StoredAnswer(NamedTuple):
    """A record from a journal or an output, with the fingerprint of the request that it answers."""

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
            case {"response": {"body": {"usage": {"prompt_tokens": int()}, "data": list(items)}}}:
                return all(map(_is_vector_or_score, items))
            case {"response": {"body": {"object": "response", "output": list(items)}}}:
                return all(map(_is_output_item, items))
            case {"output_text": str()} if "response" not in self.record:
                choices, keys = self.record.get("choices", [self.record]), {"finish_reason", "output_text"}
            case _:
                return False
        return isinstance(choices, list) and all(isinstance(c, dict) and keys <= c.keys() for c in choices)


def _is_output_item(item: object) -> bool:
    match item:
        case {"type": "message", "content": [{"text": str()}]}:
            return True
    return isinstance(item, dict) and item.get("type") not in ("message", None)


def _is_vector_or_score(item: object) -> bool:
    match item:
        case {"embedding": list() | str()} | {"index": int(), "relevance_score": float()}:
            return True
    return False


class EngineSetup(NamedTuple):
    """The formats, hardware and context length that the settings resolved to in a loaded engine."""

    formats: dict[str, str]  # of the weights and the KV cache, by their settings' names
    hardware: str
    max_model_len: int

    @classmethod
    def of(cls, runner_settings: Mapping[str, object], max_model_len: int) -> Self:
        settings = {name: str(value) for name, value in runner_settings.items()}
        formats = {name: settings[name] for name in ("quantization", "kv_dtype")}
        if formats["kv_dtype"] == "int16":  # The default differs by processor, which `hardware` covers.
            formats["kv_dtype"] = "fp16"
        if (in_cloud := settings.get("cloud_quantization")) not in (None, formats["quantization"]):
            formats["quantization"] += f" with {in_cloud} in the cloud"
        chips = ("instruction_set", "card", "cloud_instruction_set", "cloud_card")
        hardware = " and ".join(dict.fromkeys(settings[name] for name in chips if name in settings))
        return cls(formats, hardware, max_model_len)


class DropInOptions(NamedTuple):
    """Options for reading a file for `llm_inference`, which follows Edge-LLM wherever the two differ."""

    overridden: tuple[str, ...] = ()  # the top-level keys that flags set
    num_logprobs: int | None = None  # in place of the file's, at both levels


@dataclass(frozen=True)
class ChatPrompt:
    """A prompt in the form of messages. The names of its fields are part of stored fingerprints."""

    messages: list[dict[str, Any]]
    options: ChatOptions = field(default_factory=ChatOptions)
    apply_template: bool = True


class RowPrompt(ChatPrompt):
    """The messages of a table's row."""


@dataclass(frozen=True, slots=True)
class BatchItem:
    """One request of a file, which has passed its format's checks."""

    prompt: ChatPrompt | PoolingRequest | Infill | str | list[int]
    params: SamplingParams  # of a `PoolingRequest`, only its adapter and priority
    pin_system_prompt: bool = False
    bypass_cache: bool = False
    asks_for_reuse: bool = False  # The file explicitly allows reuse of any prefix.
    adapter_path: Path | None = None  # where `params.adapter` is
    has_files_messages: bool = True  # False if they were made of another protocol's items
    layout: tuple[str, ...] = ()  # what changes its record besides the result, such as an echo

    @property
    def task(self) -> Task:
        return self.prompt.task if isinstance(self.prompt, PoolingRequest) else "generate"


@dataclass(frozen=True, slots=True)
class ItemError:
    """A request that failed its format's checks, or failed to run."""

    error: str


@dataclass(frozen=True, slots=True)
class ItemResult:
    """An item's result, with all else that a format needs to write its record."""

    result: Result
    prompt_text: str
    system_prompt_text: str
    model: str
    vocabulary: Tokenizer
    origin: Record = field(default_factory=dict)  # see `ORIGIN`
    choice: tuple[str, float] | None = None  # of a row that has a `choice`, with its probability


@dataclass(frozen=True, slots=True)
class PooledResult:
    """The result of an item that embeds or reranks."""

    call: PoolingCall
    model: str
    origin: Record  # see `ORIGIN`


Outcome = ItemResult | PooledResult | ItemError


class RequestFile(Protocol):
    """A file of requests that has been read, and writes its answers in its own format.

    Each record carries its request's fingerprint, so that a later run can tell which answers still hold.
    """

    entries: list[BatchItem | ItemError]
    batch_size: int
    ignored_keys: set[str]
    models_named: set[str]

    def label(self, index: int) -> str:
        """A request's position as messages give it, such as `line 3`."""

    def answered(self, index: int, answer: ItemResult | PooledResult, fingerprint: str) -> Record: ...

    def failed(self, error: str, fingerprint: str) -> Record: ...

    def text_of(self, record: Record) -> str:
        """The generated text in an answered record, or a summary of its vectors or scores."""

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        """The output file, in pieces, from a record for each entry."""

    def is_own(self, record: Record) -> bool:
        """Whether an answered record is in this file's format."""


def resolve_path(typed: str, request_file: Path) -> Path:
    """Looks for a path from the working directory, then from the file's folder. Else it stays as typed."""
    as_typed = expand_home(typed)
    from_windows = Path(PureWindowsPath(typed).as_posix())
    places = (base / path for path in (as_typed, from_windows) for base in (Path(), request_file.parent))
    return next(filter(os.path.exists, places), as_typed)


def resolve_images(messages: list[dict[str, Any]], request_file: Path) -> list[str]:
    """Resolves image paths in place, and returns them with any URLs. The chat reports a faulty part."""
    images = []
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and isinstance(named := part.get("image"), str):
                part["image"] = named if url_scheme(named) else str(resolve_path(named, request_file))
                images.append(part["image"])
    return images


def bind_adapter(item: BatchItem, from_flags: Mapping[str, Path]) -> BatchItem | ItemError:
    """Sets the path of an item's adapter. As with any setting, a flag wins over the file."""
    name = item.params.adapter
    if name is None:
        return item
    path = from_flags.get(name, item.adapter_path)
    if path is None:
        return ItemError(
            f"no adapter is named {name[:64]!r}; pass --adapters NAME=PATH, or list it in an Edge-LLM "
            "file's available_lora_weights"
        )
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises on some texts that are no path
        return ItemError(f"adapter {name[:64]!r}: there is nothing at {str(path)[:200]!r}; check the path")
    return replace(item, adapter_path=path)
