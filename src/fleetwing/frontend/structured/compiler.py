"""From a request's constraint and tools to the guides that enforce them."""

import re
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from fleetwing.engine.request import Guide
from fleetwing.errors import RequestError
from fleetwing.frontend.structured.constraint import GrammarGuide
from fleetwing.frontend.structured.either import EitherGuide
from fleetwing.frontend.structured.grammars import AnswerGrammar
from fleetwing.frontend.structured.limits import Fuel, on_deep_stack
from fleetwing.frontend.structured.unique import SetReader
from fleetwing.frontend.structured.vocabulary import Vocabulary
from fleetwing.frontend.text.markers import Tags
from fleetwing.frontend.text.thinking import Phase
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams, has_constraint

if TYPE_CHECKING:
    from fleetwing.frontend.text.tools import Toolset

_MAX_FORCED_BYTES = 1 << 20  # in one run, over all of a request's choices or beams
_MAX_LEXER_STATES = 250_000
_MAX_ROW_ITEMS = 2000
_BEAM_ROW_ITEMS = 200
_PLACE = re.compile(r"at (\d+)\((\d+)\): ")


class GrammarCompiler:
    """Indexes a model's vocabulary, which is slow, so make one and keep it. Safe to share between threads."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int], thinking: Tags | None
    ) -> None:
        eos = sorted(token for token in eos_token_ids if 0 <= token < vocab_size)
        if not eos:
            raise RequestError("Structured output needs an eos_token_id, and this model's config has none")
        self._vocabulary = Vocabulary(tokenizer, vocab_size, eos)
        self._index = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=eos)
        self._thinking = thinking
        self._ballast = LLMatcher(self._index, "", log_level=0)

    def compile(
        self, params: SamplingParams, toolset: "Toolset | None", phase: Phase | None, *, after_space: bool
    ) -> tuple[Guide, Guide]:
        """For the whole reply, and for its answer alone. `phase` is None if the reply is all answer."""
        return on_deep_stack(lambda: self._compile(params, toolset, phase, after_space))

    def _compile(
        self, params: SamplingParams, toolset: "Toolset | None", phase: Phase | None, after_space: bool
    ) -> tuple[Guide, Guide]:
        grammars, fuel = [], Fuel()
        if has_constraint(params) and not (toolset and toolset.required):
            grammars.append(AnswerGrammar(params, self._vocabulary, self._thinking, fuel))
        if toolset:
            allows_text = not grammars and not toolset.required
            grammars.append(
                AnswerGrammar(toolset, self._vocabulary, self._thinking, fuel, allows_text=allows_text)
            )
        answers = [
            self._guide(
                each, each.alone(after_space=after_space), each.set_reader(after_reasoning=False), params
            )
            for each in grammars
        ]
        answer = self._either(answers, [])
        if phase is None:
            return answer, answer
        opened = phase is Phase.THINKING
        reasoned = [
            guide
            if each.has_reasoning and params.thinking_budget is None
            else self._guide(
                each, each.after_reasoning(opened=opened), each.set_reader(after_reasoning=True), params
            )
            for each, guide in zip(grammars, answers, strict=True)
        ]
        if opened:
            return self._either(reasoned, []), answer
        return self._either(
            [guide for guide in answers if not any(guide is r for r in reasoned)], reasoned
        ), answer

    def _either(self, answers: list[GrammarGuide], reasoned: list[GrammarGuide]) -> Guide:
        if len(answers + reasoned) == 1:
            return (answers + reasoned)[0]
        opening = self._thinking.opening if self._thinking else ""
        return EitherGuide(answers, reasoned, opening.encode(), self._vocabulary.tokens)

    def _guide(
        self, grammar: AnswerGrammar, text: str, sets: SetReader | None, params: SamplingParams
    ) -> GrammarGuide:
        row_items = _MAX_ROW_ITEMS
        # Beams take their tokens on the engine's thread, and ambiguity costs the cube of a row's length.
        if grammar.field == "grammar" and params.searches_beams:
            row_items = min(row_items, _BEAM_ROW_ITEMS + 2 * sum(map(text.count, ("|", "\\n"))))
        limits = LLParserLimits(
            max_items_in_row=row_items, max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False
        )
        sequences = max(params.n, params.best_of or 0, params.beam_width or 0)
        guide = GrammarGuide(
            LLMatcher(self._index, text, log_level=0, limits=limits),
            self._vocabulary,
            sets,
            _MAX_FORCED_BYTES // sequences,
            self._ballast,
        )
        try:
            guide.forced()  # Some faults show only in a mask.
        except RequestError as error:
            for schema in grammar.schemas.values():
                if blamed := schema.blame():
                    raise blamed from None
            problem = _PLACE.sub(r"line \1, column \2: " if grammar.is_verbatim else "", str(error))
            raise RequestError(f"{grammar.field} cannot be enforced: {problem}") from None
        return guide
