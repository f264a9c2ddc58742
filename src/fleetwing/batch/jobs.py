"""What the runner needs of a request file, whatever its format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fleetwing.llm.inputs import ChatOptions
from fleetwing.openai_api.logprobs import Vocabulary
from fleetwing.params import SamplingParams
from fleetwing.results import Result

MAX_REQUESTS = 1_000_000

Record = dict[str, Any]
"""A response as JSON, less whatever depends on the request's place in its file."""


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    options: ChatOptions = field(default_factory=ChatOptions)
    apply_template: bool = True


@dataclass(frozen=True, slots=True)
class Job:
    """A request that passed its format's checks."""

    prompt: Chat | str | list[int]
    params: SamplingParams
    pin_system_prompt: bool = False
    bypass_cache: bool = False
    adapter_path: Path | None = None  # where `params.adapter` is
    layout: tuple[str, ...] = ()  # what changes its record besides the result, such as an echo


@dataclass(frozen=True, slots=True)
class Rejected:
    """A request that did not."""

    error: str


@dataclass(frozen=True, slots=True)
class Answer:
    """What the model made of a job."""

    result: Result
    prompt_text: str
    system_prompt_text: str
    model: str
    vocabulary: Vocabulary


class RequestFile(Protocol):
    """A file that has been read, and knows how its answers are written.

    Each record carries its request's fingerprint, so that a later run can tell which answers still hold.
    """

    entries: list[Job | Rejected]
    batch_size: int
    ignored_keys: set[str]
    models_named: set[str]

    def label(self, index: int) -> str:
        """How a message points the user to a request."""

    def answered(self, index: int, answer: Answer, fingerprint: str) -> Record: ...

    def failed(self, error: str, fingerprint: str) -> Record: ...

    def text_of(self, record: Record) -> str:
        """The generated text in an answered record."""

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        """The output file, in pieces, from a record for each entry."""

    def read_answered(self, output: str) -> dict[str, Record]:
        """The answered records of an earlier output file, by fingerprint."""
