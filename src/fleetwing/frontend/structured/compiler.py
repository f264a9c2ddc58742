"""From a request's constraint and tools to the guides that enforce them.

Every kind of constraint becomes an llguidance grammar, an `AnswerGrammar`. A reply may have several ways to
go: an answer or tool calls, with or without reasoning first. Each way gets a grammar and a guide of its own,
and an `AnyOfGuide` follows them together.
"""

import json
import re
from dataclasses import replace
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from fleetwing.engine.request import Guide
from fleetwing.errors import RequestError
from fleetwing.frontend.structured.calls import CallGrammar
from fleetwing.frontend.structured.choices import ChoiceGuide, ChoiceTree
from fleetwing.frontend.structured.gbnf import is_gbnf, parse_gbnf
from fleetwing.frontend.structured.grammar_guides import AnyOfGuide, GrammarGuide
from fleetwing.frontend.structured.lark_rules import ANY_TEXT, LarkRules
from fleetwing.frontend.structured.lexemes import gbnf_to_lark, tokens_in
from fleetwing.frontend.structured.limits import Fuel, OutOfFuel, on_deep_stack
from fleetwing.frontend.structured.patterns import lark_literal
from fleetwing.frontend.structured.unique_items import Tracker, UniqueItemsSchema, UniqueItemsTracker
from fleetwing.frontend.structured.vocabulary import GrammarVocabulary
from fleetwing.frontend.text.reasoning import ReasoningPhase
from fleetwing.frontend.text.tags import HARMONY_REASONING, Tags
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.frontend.tools.toolset import Toolset
from fleetwing.params import SamplingParams, has_constraint

_MAX_FORCED_BYTES = 1 << 20  # in one run, over all of a request's choices or beams
_MAX_LEXER_STATES = 250_000
_MAX_ROW_ITEMS = 2000
_BEAM_ROW_ITEMS = 200
_PLACE = re.compile(r"at (\d+)\((\d+)\): ")
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start\b)", re.MULTILINE)


class GrammarCompiler:
    """The maker of one model's grammar guides. Its index of the vocabulary is slow to build, so keep it.

    It is safe to share between threads.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int], thinking: Tags | None
    ) -> None:
        eos = sorted(eos_token_ids)
        if not eos:
            raise RequestError("Structured output needs an eos_token_id, and this model's config has none")
        self._vocabulary = GrammarVocabulary(tokenizer, vocab_size, eos)
        self._index = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=eos)
        self._thinking = thinking
        self._idle_matcher = LLMatcher(self._index, "", log_level=0)
        self.choice_tree = lru_cache(maxsize=8)(partial(ChoiceTree, self._vocabulary))

    def compile(
        self,
        params: SamplingParams,
        toolset: Toolset | None,
        phase: ReasoningPhase | None,
        *,
        after_space: bool = False,
        has_header: bool = False,
        choice_tree: ChoiceTree | None = None,
    ) -> tuple[Guide, Guide]:
        """Guides for the whole reply and for its answer alone. `phase` is None if it is all answer.

        `has_header`: whether the answer is a Harmony message that is still to be begun. A `choice_tree`
        stands for `params.choice`.
        """
        if choice_tree and phase is None and not has_header:
            return ChoiceGuide(choice_tree), ChoiceGuide(choice_tree)
        grammars = partial(self._grammars, choice_tree or params, toolset, has_header)
        return on_deep_stack(lambda: self._compile(grammars(), params, phase, after_space))

    def _grammars(
        self, answer: SamplingParams | ChoiceTree, toolset: Toolset | None, has_header: bool
    ) -> list["AnswerGrammar"]:
        """A grammar for each kind of answer that the request allows."""
        grammar = partial(AnswerGrammar, self._vocabulary, self._thinking, Fuel(), has_header=has_header)
        if toolset and toolset.required:
            return [grammar(toolset)]
        is_bound = isinstance(answer, ChoiceTree) or has_constraint(answer)
        grammars = [grammar(answer)] if is_bound or not toolset else []
        return [*grammars, grammar(toolset, allows_text=not grammars)] if toolset else grammars

    def _compile(
        self,
        grammars: list["AnswerGrammar"],
        params: SamplingParams,
        phase: ReasoningPhase | None,
        after_space: bool,
    ) -> tuple[Guide, Guide]:
        answers = [self._guide(each, *each.alone(after_space=after_space), params) for each in grammars]
        answer = self._any_of(answers, [])
        if phase is None:
            return answer, answer
        opened = phase is ReasoningPhase.THINKING
        unreasoned, reasoned = [], []
        for grammar, guide in zip(grammars, answers, strict=True):
            if grammar.has_reasoning and params.thinking_budget is None:
                reasoned.append(guide)
            else:
                unreasoned.append(guide)
                reasoned.append(self._guide(grammar, *grammar.after_reasoning(opened=opened), params))
        return self._any_of(reasoned, []) if opened else self._any_of(unreasoned, reasoned), answer

    def _any_of(self, answers: list[GrammarGuide], reasoned: list[GrammarGuide]) -> Guide:
        if len(answers + reasoned) == 1:
            return (answers + reasoned)[0]
        opening = self._thinking.opening if self._thinking else ""
        return AnyOfGuide(answers, reasoned, opening.encode(), self._vocabulary.tokens)

    def _guide(
        self, grammar: "AnswerGrammar", text: str, unique: Tracker | None, params: SamplingParams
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
            unique,
            _MAX_FORCED_BYTES // sequences,
            self._idle_matcher,
        )
        try:
            guide.forced()  # Some faults show only in a mask.
        except RequestError as error:
            for schema in grammar.rules.schemas:
                if blamed := schema.blame():
                    raise blamed from None
            problem = _PLACE.sub(r"line \1, column \2: " if grammar.is_verbatim else "", str(error))
            raise RequestError(f"{grammar.field} cannot be enforced: {problem}") from None
        return guide


class AnswerGrammar:
    """The grammar of one kind of answer: what the request's constraint allows, calls, or text with calls."""

    def __init__(
        self,
        vocabulary: GrammarVocabulary,
        thinking: Tags | None,
        fuel: Fuel,
        constraint: SamplingParams | ChoiceTree | Toolset,
        *,
        allows_text: bool = False,
        has_header: bool = False,
    ) -> None:
        self.field = "tools"  # of the request, to name in an error
        self.is_verbatim = False  # whether the lines that llguidance names are the user's
        self.has_reasoning = False  # It names the closing tag, so it describes the whole reply.
        self.rules = rules = LarkRules(vocabulary.structural_ids, fuel)
        self._vocabulary = vocabulary
        self._thinking = thinking
        self._unique: Tracker | None = None
        try:
            if isinstance(constraint, SamplingParams | ChoiceTree):
                header = rules.literal(HARMONY_REASONING.answer_opening) if has_header else ""
                answer = f"{header} {self._constraint(constraint)}"
                self.has_reasoning &= not vocabulary.structural_ids
            else:
                calls = CallGrammar(rules, constraint, is_optional=allows_text)
                answer = calls.within_text(thinking) if allows_text else calls.alone()
                self._unique = calls.tracker()
        except OutOfFuel as error:
            raise RequestError(f"{self.field} cannot be enforced: {error}") from None
        except RecursionError:
            raise RequestError(f"{self.field} cannot be enforced: it is nested too deeply") from None
        self._answer = rules.rule(answer)

    def alone(self, *, after_space: bool) -> tuple[str, Tracker | None]:
        """The grammar of the answer by itself, and the tracker of any `uniqueItems`."""
        return self.rules.grammar(f'" " {self._answer}' if after_space else self._answer), self._unique

    def after_reasoning(self, *, opened: bool) -> tuple[str, Tracker | None]:
        """The same with free reasoning first. Its line breaks are lazy, to stay out of the answer."""
        tags, rules = self._thinking, self.rules
        assert tags is not None
        newline = rules.lazy(r'"\n"')
        gap = "" if self._vocabulary.structural_ids else f"({newline} {newline}?)?"
        opening = "" if opened else rules.literal(tags.opening)
        start = f"{opening} {rules.through(tags.closing)} {gap} {self._answer}"
        return rules.grammar(start), self._unique and replace(self._unique, awaited=tags.closing.encode())

    def _constraint(self, params: SamplingParams | ChoiceTree) -> str:
        if isinstance(params, ChoiceTree):
            self.field = "choice"
            return self.rules.rule(params.lark)
        if isinstance(params.json_schema, str):
            self.field = "json_schema"
            schema = self.rules.schema(json.loads(params.json_schema), self.field)
            if schema.unique_arrays:
                self._unique = UniqueItemsTracker({b"": UniqueItemsSchema(schema)})
            return self.rules.json(schema.document)
        if params.regex is not None:
            self.field = "regex"
            return self.rules.lark(f"start: /{regex_to_lark(params.regex, 'd')}/")
        if params.choice is not None:
            self.field = "choice"
            return self.rules.lark(f"start: CHOICE\nCHOICE: {' | '.join(map(lark_literal, params.choice))}")
        if params.grammar is None:
            self.field = "thinking_budget"
            return ANY_TEXT
        self.field = "grammar"
        closing = self._thinking and self._thinking.closing
        self.has_reasoning = closing is not None and closing in params.grammar
        if not is_gbnf(params.grammar) and _LARK_START.search(params.grammar):
            self.is_verbatim = True
            return self.rules.lark(params.grammar)
        vocabulary = self._vocabulary
        root = parse_gbnf(params.grammar, vocabulary.find_token)
        if closing and (id := vocabulary.find_token(closing)) is not None:
            self.has_reasoning |= any(token.includes(id) for token in tokens_in(root))
        return self.rules.lark(gbnf_to_lark(root, len(vocabulary.tokens), vocabulary.eos_token_ids))
