"""From a prompt and `SamplingParams` to a request that the engine can run.

All that can be wrong with a request is found here, on the caller's thread. The renderer gives the tokens.
This fills in the model's defaults, compiles any grammar into a guide, and sets up the parser of the reply.
Each feature is imported when a request first uses it, so that plain requests start no later for it.
"""

import logging
import math
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fleetwing.checks import check_name
from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineRequest, Guide
from fleetwing.errors import ConfigError, RequestError
from fleetwing.frontend.adapters import AdapterRegistry
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.renderer import Renderer, TokenPrompt
from fleetwing.frontend.text.detokenizer import Detokenizer, ReplyParser, StopChecker, StopStrings
from fleetwing.frontend.text.generation_config import GenerationConfig, StopResolver
from fleetwing.frontend.text.infill import LineLimits, LineStopChecker
from fleetwing.frontend.text.tags import HARMONY_REASONING, ReasoningFormat, Tags
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams, has_constraint

if TYPE_CHECKING:
    from fleetwing.frontend.structured.choices import ChoiceTree
    from fleetwing.frontend.structured.compiler import GrammarCompiler
    from fleetwing.frontend.text.harmony import ChannelParser
    from fleetwing.frontend.text.reasoning import ReasoningParser
    from fleetwing.frontend.tools.toolset import Toolset

logger = logging.getLogger("fleetwing")


@dataclass(frozen=True)
class ReplyOptions:
    """What is known of a reply beyond its prompt's tokens."""

    splits_reasoning: bool = True  # if not, reasoning and its tags stay in the text, as it was written
    starts_text: bool = False  # it is a new message, not more of the prompt
    enable_thinking: bool | None = None
    toolset: "Toolset | None" = None
    after_space: bool = False  # its grammar starts with a space that is no part of the text
    line_limits: LineLimits | None = None
    is_row: bool = (
        False  # A table's row gives a `choice` its probability, and itself reports being cut short.
    )
    choice_tree: "ChoiceTree | None" = None  # of a row


class InputProcessor:
    """Makes one model's `EngineRequest`s, each in its `OutputProcessor`. Safe to share between threads."""

    def __init__(self, renderer: Renderer, generation: GenerationConfig, config: EngineConfig) -> None:
        tokenizer, template, vocab_size = renderer.tokenizer, renderer.template, renderer.vocab_size
        self._renderer, self._tokenizer, self._vocab_size = renderer, tokenizer, vocab_size
        self._generation = generation
        self._suppressed = {id: -math.inf for id in sorted(generation.suppressed_ids) if 0 <= id < vocab_size}
        self._stops = StopResolver(tokenizer, generation, template, renderer.controls, vocab_size)
        self._reasoning = renderer.reasoning
        self._tags = self._reasoning.tags if self._reasoning else None
        self._has_channels = self._reasoning is HARMONY_REASONING
        self._closing_ids = _closing_ids(tokenizer, self._tags, config.thinking_closing)
        self._warns_of_thinking = not self._tags and not any(
            map(template.mentions, ("enable_thinking", "reasoning_effort"))
        )
        self._warns_of_opened_reasoning = True
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    def process(
        self, given: object, params: SamplingParams, adapters: AdapterRegistry, reply: ReplyOptions
    ) -> OutputProcessor:
        """A request that continues text, token ids or a `TokenPrompt`."""
        if reply.enable_thinking and self._warns_of_thinking:  # No error, as clients send it to any model.
            self._warns_of_thinking = False
            logger.warning("Thinking cannot be switched on: this model's chat template has no such switch")
        prompt = self._renderer.validate(given)
        if params.prompt_logprobs is not None:
            prompt.check_scorable()
        room = self._room_after(prompt, None if reply.is_row else params.max_tokens)
        adapter = adapters.find(params.adapter, bool(prompt.media))
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        if not reply.starts_text and not prompt.has_text(self._tokenizer.special_ids):
            reply = replace(reply, starts_text=True)
        # A decoder that has only ever begun with a space would choose blindly among the tokens without one.
        if prompt.answer_is_separate and reply.starts_text and self._tokenizer.pads_first_word:
            reply = replace(reply, after_space=self._tags is None and _is_constrained(params, reply))
        own_ids = prompt.continued_ids
        is_chat = reply.starts_text or has_constraint(params)  # Grammars are compiled with a chat's stops.
        eos, strings = self._stops.for_request(own_ids, params, is_chat=is_chat)
        stop_ids = {*(params.stop_token_ids or ()), *strings.tokens}
        parser = self._reply_parser(own_ids, params, reply, strings)
        if reply.is_row and params.choice:
            after_space = parser.thinking is None and self._answers_after_space(prompt.ids[-1])
            tree = self._grammar_compiler().choice_tree(params.choice, after_space=after_space)
            reply = replace(reply, choice_tree=tree, after_space=False)
        guide = self._guide(params, reply, parser)
        if guide is not None and stop_ids:
            from fleetwing.frontend.structured.guides import StopTokenGuide

            guide = StopTokenGuide(guide, self._stops.chat_eos_ids, stop_ids)
        if not reply.splits_reasoning:
            parser = replace(parser, thinking=None)
        if params.searches_beams and (
            strings.given or parser.tools or reply.line_limits or self._has_channels
        ):
            from fleetwing.frontend.structured.guides import BeamStopGuide

            guide = BeamStopGuide(parser.fork(), guide)
        sampling = self._generation.sampling_for(params)
        choices = params.n if params.searches_beams else params.best_of or params.n
        needs_scores = params.best_of is not None and params.logprobs is None
        request = EngineRequest(
            prompt=prompt.ids,
            media=prompt.media,
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=min(params.min_tokens, room),
            temperature=sampling.temperature,
            top_k=sampling.top_k if sampling.top_k < self._vocab_size else 0,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=int.from_bytes(os.urandom(8)) if params.seed is None else params.seed % 2**64,
            logit_bias={**(params.logit_bias or {}), **self._suppressed},
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            repeat_last_n=sampling.repeat_last_n,
            penalties_from=len(prompt.ids) - len(own_ids),
            stop_token_ids=eos.union(stop_ids),
            choices=choices,
            beam_width=(params.beam_width or 0) if params.searches_beams else 0,
            length_penalty=params.length_penalty,
            guide=guide,
            logprobs=0 if needs_scores else params.logprobs,
            allowed_logprobs=reply.choice_tree.candidates if reply.choice_tree else 0,
            prompt_logprobs=params.prompt_logprobs,
            prompt_logprobs_from=len(prompt.ids) - len(own_ids) + 1,
            adapter=adapter,
            speculate=params.speculate,
            priority=params.priority,
            retention=params.retention,
            cache_salt=params.cache_salt,
            cache_user=params.cache_user,
            shared_length=prompt.shared_length,
            boundaries=prompt.boundaries,
        )
        return OutputProcessor(request, prompt, params, parser, reply.choice_tree)

    def _answers_after_space(self, last_token: int) -> bool:
        """Whether an answer's first word has a space before it, as after "Assistant:" or in SentencePiece."""
        if self._tokenizer.token_bytes(last_token)[-1:].isspace():
            return False
        return self._tokenizer.pads_first_word or last_token not in self._renderer.controls.ids

    def _room_after(self, prompt: TokenPrompt, max_tokens: int | None) -> int:
        """How many tokens fit in the context after the prompt. Warns if that is fewer than `max_tokens`."""
        length, context = len(prompt.ids), self._renderer.max_model_len
        if (max_tokens or 0) > (room := context - length):
            message = "A prompt of %d tokens leaves room for %d of max_tokens=%d, since max_model_len is %d"
            logger.warning(message, length, room, max_tokens, context)
        return room

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (largest := max(ids, default=0)) >= self._vocab_size:
            raise RequestError(
                f"{name} has the id {largest}, but this model's ids run from 0 to {self._vocab_size - 1}"
            )

    def _reply_parser(
        self, prompt: list[int], params: SamplingParams, reply: ReplyOptions, strings: StopStrings
    ) -> ReplyParser:
        tools = None
        if reply.toolset is not None:
            from fleetwing.frontend.tools.parser import ToolCallParser

            tools = ToolCallParser(reply.toolset)
        # A grammar has judged every byte, a first space included.
        drops_space = reply.after_space or (reply.starts_text and not _is_constrained(params, reply))
        stops, limits = [*strings.given], reply.line_limits
        return ReplyParser(
            Detokenizer(self._tokenizer, starts_text=drops_space),
            self._reasoning_parser(prompt, params, reply),
            LineStopChecker(stops, limits) if limits else StopChecker(stops),
            tools,
            strings,
            params.min_tokens,
        )

    def _reasoning_parser(
        self, prompt: list[int], params: SamplingParams, reply: ReplyOptions
    ) -> "ReasoningParser | ChannelParser | None":
        """The parser of the reply's reasoning, or None if it is all answer."""
        if (format := self._reasoning) is None:
            if params.thinking_budget is not None:
                raise RequestError(
                    "thinking_budget needs thinking tags, and this model has none: load it with thinking_tags"
                )
            return None
        if self._has_channels:
            return self._channel_parser(prompt, params, reply)
        from fleetwing.frontend.text.reasoning import ReasoningParser, ReasoningPhase, phase_after_prompt

        phase = phase_after_prompt(prompt, self._tokenizer, format.tags, starts_text=reply.starts_text)
        is_unwanted = reply.enable_thinking is False and reply.starts_text and params.thinking_budget is None
        if is_unwanted and phase is ReasoningPhase.THINKING and self._warns_of_opened_reasoning:
            self._warns_of_opened_reasoning = False
            logger.warning(
                "Thinking was not switched off: the chat template opens the reasoning all the same. "
                "A thinking_budget of 0 closes it at once"
            )
        is_constrained = _is_constrained(params, reply)
        # What a grammar allows, it also takes for the answer.
        is_free = not is_constrained and not (reply.toolset and reply.toolset.strict)
        if format.is_loose and is_free and reply.starts_text and phase is ReasoningPhase.ANSWERING:
            phase = ReasoningPhase.UNDECIDED
        answers_at_once = (reply.enable_thinking is False or not _may_think(params, reply)) and is_constrained
        if phase is ReasoningPhase.ANSWERING or (phase is ReasoningPhase.UNDECIDED and answers_at_once):
            return None
        if not has_constraint(params):
            calls = reply.toolset.format if is_free and reply.toolset else None
            marker = calls.name.opening if calls and calls.ends_reasoning else ""
            return ReasoningParser(format, phase, call_marker=marker)
        # A grammar lets two line breaks follow the closing tag, and takes any more for the answer's own.
        forced = b"".join(map(self._tokenizer.token_bytes, self._closing_ids))
        newlines = max(2, len(forced) - len(forced.rstrip(b"\n")))
        return ReasoningParser(ReasoningFormat(format.tags), phase, newlines)

    def _channel_parser(
        self, prompt: list[int], params: SamplingParams, reply: ReplyOptions
    ) -> "ChannelParser | None":
        from fleetwing.frontend.text.harmony import ChannelParser
        from fleetwing.frontend.text.reasoning import ReasoningPhase

        parser = ChannelParser.after_prompt(prompt, self._tokenizer, may_end=not params.ignore_eos)
        phase = parser.phase if parser else ReasoningPhase.ANSWERING
        if phase is ReasoningPhase.ANSWERING and reply.toolset is not None and reply.toolset.required:
            raise RequestError("This model cannot be made to call a tool within a message that it continues")
        is_bare = not _may_think(params, reply) and _is_constrained(params, reply)
        return None if is_bare and phase is ReasoningPhase.UNDECIDED else parser

    def _guide(self, params: SamplingParams, reply: ReplyOptions, parser: ReplyParser) -> Guide | None:
        guide = answer_guide = None
        budget, toolset = params.thinking_budget, reply.toolset
        if self._has_channels or _is_constrained(params, reply) or (toolset is not None and toolset.strict):
            guide, answer_guide = self._grammar_guides(params, reply, parser)
        if budget is None or parser.thinking is None:
            return guide
        from fleetwing.frontend.structured.guides import ThinkingBudgetGuide

        counter = replace(parser, stops=StopChecker(()), tools=None).fork()
        return ThinkingBudgetGuide(counter, guide, budget, self._closing_ids, answer_guide)

    def _grammar_guides(
        self, params: SamplingParams, reply: ReplyOptions, parser: ReplyParser
    ) -> tuple[Guide, Guide] | tuple[None, None]:
        """Those for the whole reply and for its answer alone, if it needs any."""
        from fleetwing.frontend.text.reasoning import ReasoningPhase

        phase, toolset = parser.thinking.phase if parser.thinking else None, reply.toolset
        has_header = self._has_channels and phase not in (None, ReasoningPhase.ANSWERING)
        if self._has_channels:
            toolset = toolset if has_header else None
            # Its template has no switch, and the model could begin another message of reasoning.
            is_off = reply.enable_thinking is False and phase is ReasoningPhase.UNDECIDED
            is_limited = has_header and (is_off or params.thinking_budget is not None)
            if not (is_limited or _is_constrained(params, reply) or (toolset and toolset.strict)):
                return None, None
            phase = phase if has_header and not is_off else None
        return self._grammar_compiler().compile(
            params,
            toolset,
            phase,
            after_space=reply.after_space,
            has_header=has_header,
            choice_tree=reply.choice_tree,
        )

    def _grammar_compiler(self) -> "GrammarCompiler":
        from fleetwing.frontend.structured.compiler import GrammarCompiler

        with self._compiler_lock:
            if self._compiler is None:
                eos_ids = self._stops.chat_eos_ids
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size, eos_ids, self._tags)
            return self._compiler


def _is_constrained(params: SamplingParams, reply: ReplyOptions) -> bool:
    """Whether all of the answer is bound, with no room for free text."""
    return (reply.toolset is not None and reply.toolset.required) or has_constraint(params)


def _may_think(params: SamplingParams, reply: ReplyOptions) -> bool:
    """Whether it may under a constraint, which reasoning that stays in the text would spoil."""
    return reply.splits_reasoning or params.thinking_budget is not None


def _closing_ids(tokenizer: Tokenizer, tags: Tags | None, text: str | None) -> list[int]:
    """The tokens that are forced when a thinking budget is spent."""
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
