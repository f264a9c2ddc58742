"""From checked token ids and `SamplingParams` to a job: defaults, the reader of the reply, and guides.

Each feature is imported when a request first uses it, so that plain requests start no later for it.
"""

import math
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fleetwing.checks import check_name
from fleetwing.engine.request import AdapterHandle, EngineRequest, Guide
from fleetwing.errors import ConfigError, RequestError
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.renderer import TokenPrompt
from fleetwing.frontend.text.detokenizer import Detokenizer, ReplyParser, StopChecker, StopStrings
from fleetwing.frontend.text.generation_config import GenerationConfig, StopResolver
from fleetwing.frontend.text.messages import Tags
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams, has_constraint

if TYPE_CHECKING:
    from fleetwing.frontend.structured.compiler import GrammarCompiler
    from fleetwing.frontend.text.reasoning import ReasoningParser
    from fleetwing.frontend.tool_parsers import Toolset


@dataclass(frozen=True)
class ReplyOptions:
    """What is known of a reply beyond its prompt's tokens."""

    starts_text: bool = False  # it is a new message, not more of the prompt
    may_think: bool = True
    splits_reasoning: bool = True  # if not, reasoning and its tags stay in the text, as it was written
    toolset: "Toolset | None" = None
    after_space: bool = False  # its grammar starts with a space that is no part of the text


class InputProcessor:
    """Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        generation: GenerationConfig,
        ends: StopResolver,
        vocab_size: int,
        thinking_tags: Tags | None,
        thinking_closing: str | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._generation = generation
        self._barred = {id: -math.inf for id in sorted(generation.suppressed_ids) if 0 <= id < vocab_size}
        self._ends = ends
        self._vocab_size = vocab_size
        self._tags = thinking_tags
        self._closing_ids = _closing_ids(tokenizer, thinking_tags, thinking_closing)
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    def make(
        self,
        prompt: TokenPrompt,
        params: SamplingParams,
        reply: ReplyOptions,
        room: int,
        adapter: AdapterHandle | None,
    ) -> OutputProcessor:
        """`room`: how many tokens fit after the prompt."""
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        # A decoder that has only ever begun with a space would choose blindly among the tokens without one.
        if (
            prompt.answer_is_separate
            and reply.starts_text
            and self._tokenizer.pads_first_word
            and self._tags is None
        ):
            reply = replace(reply, after_space=_is_constrained(params, reply))
        own_ids = prompt.continued_ids
        # Grammars are compiled with the ends of a chat.
        eos, strings = self._ends.for_request(
            own_ids, params, is_chat=reply.starts_text or has_constraint(params)
        )
        stop_ids = {*(params.stop_token_ids or ()), *strings.tokens}
        reader = self._reader(own_ids, params, reply, strings)
        guide = self._guide(params, reply, reader)
        if guide is not None and stop_ids:
            from fleetwing.frontend.structured.guides import StopTokenGuide

            guide = StopTokenGuide(guide, self._ends.chat_eos_ids, stop_ids)
        if not reply.splits_reasoning:
            reader = replace(reader, thinking=None)
        if params.searches_beams and (strings.given or reader.tools is not None):
            from fleetwing.frontend.structured.guides import BeamStopGuide

            guide = BeamStopGuide(reader.fork(), guide)
        sampling = self._generation.sampling_for(params)
        choices = params.n if params.searches_beams else params.best_of or params.n
        needs_scores = params.best_of is not None and params.logprobs is None
        request = EngineRequest(
            prompt=prompt.ids,
            media=prompt.media,
            source_length=len(prompt.ids) - len(own_ids),
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=min(params.min_tokens, room),
            temperature=sampling.temperature,
            top_k=sampling.top_k if sampling.top_k < self._vocab_size else 0,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=int.from_bytes(os.urandom(8)) if params.seed is None else params.seed % 2**64,
            logit_bias={**(params.logit_bias or {}), **self._barred},
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=self._generation.repetition_penalty_for(params),
            repeat_last_n=params.repeat_last_n,
            stop_token_ids=eos.union(stop_ids),
            choices=choices,
            beam_width=(params.beam_width or 0) if params.searches_beams else 0,
            length_penalty=params.length_penalty,
            guide=guide,
            logprobs=0 if needs_scores else params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            adapter=adapter,
            speculate=params.speculate,
            priority=params.priority,
            retention=params.retention,
            cache_salt=params.cache_salt,
            cache_user=params.cache_user,
            shared_length=prompt.shared_length,
        )
        return OutputProcessor(request, prompt, params, reader)

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (largest := max(ids, default=0)) >= self._vocab_size:
            raise RequestError(
                f"{name} has the id {largest}, but this model's ids run from 0 to {self._vocab_size - 1}"
            )

    def _reader(
        self, prompt: list[int], params: SamplingParams, reply: ReplyOptions, strings: StopStrings
    ) -> ReplyParser:
        tools = None
        if reply.toolset is not None:
            from fleetwing.frontend.tool_parsers import ToolCallParser

            tools = ToolCallParser(reply.toolset)
        # A grammar has judged every byte, a first space included.
        drops_space = reply.after_space or (reply.starts_text and not _is_constrained(params, reply))
        return ReplyParser(
            Detokenizer(self._tokenizer, starts_text=drops_space),
            self._splitter(prompt, params, reply),
            StopChecker([*strings.given]),
            tools,
            strings,
            params.min_tokens,
        )

    def _splitter(
        self, prompt: list[int], params: SamplingParams, reply: ReplyOptions
    ) -> "ReasoningParser | None":
        """None if the reply is all answer."""
        if self._tags is None:
            if params.thinking_budget is not None:
                raise RequestError(
                    "thinking_budget needs thinking tags, and this model has none: load it with thinking_tags"
                )
            return None
        from fleetwing.frontend.text.reasoning import ReasoningParser, ReasoningPhase, phase_after_prompt

        phase = phase_after_prompt(prompt, self._tokenizer, self._tags, starts_text=reply.starts_text)
        answers_at_once = (
            phase is ReasoningPhase.UNDECIDED and not reply.may_think and _is_constrained(params, reply)
        )
        if answers_at_once or phase is ReasoningPhase.ANSWERING:
            return None
        # A grammar lets two line breaks follow the closing tag, and takes any more for the answer's own.
        forced = b"".join(map(self._tokenizer.token_bytes, self._closing_ids))
        newlines = max(2, len(forced) - len(forced.rstrip(b"\n"))) if has_constraint(params) else None
        return ReasoningParser(self._tags, phase, newlines)

    def _guide(self, params: SamplingParams, reply: ReplyOptions, reader: ReplyParser) -> Guide | None:
        guide: Guide | None = None
        answer_guide: Guide | None = None
        if _is_constrained(params, reply) or (reply.toolset is not None and reply.toolset.strict):
            guide, answer_guide = self._constraints(params, reply, reader.thinking)
        if params.thinking_budget is not None and reader.thinking is not None:
            from fleetwing.frontend.structured.guides import ThinkingBudgetGuide

            counter = replace(reader, stops=StopChecker(()), tools=None).fork()
            guide = ThinkingBudgetGuide(
                counter, params.thinking_budget, self._closing_ids, guide, answer_guide
            )
        return guide

    def _constraints(
        self, params: SamplingParams, reply: ReplyOptions, thinking: "ReasoningParser | None"
    ) -> tuple[Guide, Guide]:
        """For the whole reply, and for its answer alone."""
        from fleetwing.frontend.structured.compiler import GrammarCompiler

        with self._compiler_lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(
                    self._tokenizer, self._vocab_size, self._ends.chat_eos_ids, self._tags
                )
        phase = thinking.phase if thinking else None
        return self._compiler.compile(params, reply.toolset, phase, after_space=reply.after_space)


def _is_constrained(params: SamplingParams, reply: ReplyOptions) -> bool:
    """Whether all of the answer is bound, with no room for free text."""
    return (reply.toolset is not None and reply.toolset.required) or has_constraint(params)


def _closing_ids(tokenizer: Tokenizer, tags: Tags | None, text: str | None) -> list[int]:
    if tags is None:
        if text is not None:
            raise ConfigError(
                "thinking_closing needs thinking tags, and this model has none: set thinking_tags"
            )
        return []
    check_name("thinking_closing", text)
    before, _, after = (text or "").partition(tags.closing)
    if after.strip("\n"):
        raise ConfigError(f"thinking_closing may have only newlines after {tags.closing}, not {after!r}")
    ids = tokenizer.encode_continuation(before + tags.closing + after)
    if ids is None:
        raise ConfigError(f"This model's tokenizer cannot spell {before + tags.closing + after!r}")
    return ids
