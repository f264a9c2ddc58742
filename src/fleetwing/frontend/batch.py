"""The requests of one `generate` or `chat` call."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

from fleetwing.errors import RequestError
from fleetwing.frontend.inputs import (
    ChatOptions,
    as_conversations,
    as_prompts,
    check_chat_options,
    params_for_each,
)
from fleetwing.frontend.job import Job, refused
from fleetwing.frontend.runtime import Runtime
from fleetwing.params import SamplingParams
from fleetwing.results import Result


class Batch:
    """A fault in the call itself is raised. A fault in one prompt becomes that prompt's result."""

    def __init__(
        self, prepare: Callable[[Any, SamplingParams], Job], sources: list[Any], params: object
    ) -> None:
        self.entries: list[Job | Result] = []
        for source, each in zip(sources, params_for_each(params, len(sources)), strict=True):
            try:
                self.entries.append(prepare(source, each))
            except RequestError as error:
                self.entries.append(refused(error))
        self.jobs = [entry for entry in self.entries if isinstance(entry, Job)]

    @classmethod
    def of_prompts(cls, runtime: Runtime, prompts: object, params: object) -> Self:
        return cls(partial(runtime.prepare, splits_reasoning=True), as_prompts(prompts), params)

    @classmethod
    def of_chats(cls, runtime: Runtime, conversations: object, params: object, options: ChatOptions) -> Self:
        check_chat_options(options)
        return cls(partial(runtime.prepare_chat, **options), as_conversations(conversations), params)

    def results(self) -> list[Result]:
        """In the order of the prompts, once every job has ended."""
        return [entry.future.result() if isinstance(entry, Job) else entry for entry in self.entries]
