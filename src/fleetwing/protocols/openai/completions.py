"""OpenAI's `/v1/completions`."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import ClassVar

from fleetwing.frontend.text.infill import Infill
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import Event, Finish, Logprobs, RawPrompt, TokenScore, spell, text_of
from fleetwing.protocols.openai.bodies import CompletionBody
from fleetwing.protocols.openai.replies import OpenAIProtocol, TextOffsets, text_layout


class CompletionProtocol(OpenAIProtocol):
    """Text completions: a choice is a text, whose offsets count from the start of its prompt."""

    operation = "complete_text"
    body = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    blank_chunk: ClassVar[Json] = {"text": ""}
    text_chunk = '"text":%s'

    def __post_init__(self) -> None:
        super().__post_init__()
        # For each streamed choice. A score waits while its token's text is held back.
        self._unsent: dict[int, tuple[TextOffsets, deque[TokenScore]]] = {}
        # Both are slow to make for a long prompt, whose choices come one after another.
        self._prompt_text = lru_cache(1)(partial(_prompt_text, self.request.prompts, self.tokenizer))
        self._prompt_offsets: dict[int, Iterable[int]] = {}

    def stream_start(self) -> Iterator[str]:
        n, echoes = self.request.params.n, self.request.echo and not self._sends_whole
        for index in range(n * len(self.request.prompts)) if echoes else ():
            yield from self._chunk(index, {"text": self._prompt_text(index // n)})

    def _whole_content(self, index: int, events: list[Event]) -> Json:
        text, scores, prompt_scores = _gather(events)
        number = index // self.request.params.n
        prompt, logprobs = self._prompt_text(number), None
        if scores:
            echoed = prompt_scores if self.request.echo else None
            starts = self._echo_offsets(number, echoed) if echoed else ()
            offsets = TextOffsets(self.tokenizer, len(prompt)).add(scores.token_ids, text, last=True)
            logprobs = text_layout([echoed or (), scores], chain(starts, offsets), self.tokenizer)
        return {"text": prompt + text if self.request.echo else text, "logprobs": logprobs}

    def _chunk_content(self, index: int, events: list[Event]) -> Json:
        text, scores, _ = _gather(events)
        choice: Json = {"text": text} if text else {}
        if scores is None:
            return choice
        if index not in self._unsent:
            start = len(self._prompt_text(index // self.request.params.n))
            self._unsent[index] = TextOffsets(self.tokenizer, start), deque()
        finder, waiting = self._unsent[index]
        waiting.extend(scores)
        if offsets := finder.add(scores.token_ids, text, last=isinstance(events[-1], Finish)):
            layout = text_layout([[waiting.popleft() for _ in offsets]], offsets, self.tokenizer)
            choice["logprobs"] = {key: list(items) for key, items in layout.items()}
        return choice

    def _echo_offsets(self, number: int, scores: Logprobs) -> Iterable[int]:
        """Where each token of a prompt begins."""
        if number not in self._prompt_offsets:
            ids, text = scores.token_ids, self._prompt_text(number)
            offsets: Iterable[int]
            if isinstance(self.request.prompts[number], str):  # A second BOS is no part of a prompt.
                offsets = self.tokenizer.token_starts(text)[-len(ids) :]
            else:
                offsets = TextOffsets(self.tokenizer, shows_special=True).add(ids, text, last=True)
            self._prompt_offsets = {number: offsets}
        return self._prompt_offsets[number]


def _prompt_text(prompts: list[RawPrompt], tokenizer: Tokenizer, number: int) -> str:
    """The text that a choice continues."""
    if isinstance(prompt := prompts[number], Infill):
        return prompt.prefix
    return prompt if isinstance(prompt, str) else spell(prompt, tokenizer)


def _gather(events: list[Event]) -> tuple[str, Logprobs | None, Logprobs | None]:
    """A choice's text, the scores of its tokens, and those of its prompt."""
    scores = {event.of_prompt: event for event in events if isinstance(event, Logprobs)}
    return text_of(events), scores.get(False), scores.get(True)
