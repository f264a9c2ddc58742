"""From a request's constraint and tools to the guides that enforce them.

Every kind of constraint becomes an llguidance grammar, an `AnswerGrammar`. A reply may have several ways to
go: an answer or tool calls, with or without reasoning first. Each way gets a grammar and a guide of its own,
and an `AnyOfGuide` follows them together.
"""

import json
import re
from collections.abc import Collection
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from fleetwing.engine.request import Guide
from fleetwing.errors import RequestError
from fleetwing.frontend.structured.gbnf import is_gbnf, parse_gbnf
from fleetwing.frontend.structured.grammar_guides import AnyOfGuide, GrammarGuide
from fleetwing.frontend.structured.json_schema import JSONSchema
from fleetwing.frontend.structured.lexemes import gbnf_to_lark, tokens_in
from fleetwing.frontend.structured.limits import Fuel, OutOfFuel, charge_lark, on_deep_stack
from fleetwing.frontend.structured.patterns import lark_literal
from fleetwing.frontend.structured.unique_items import UniqueItemsSchema, UniqueItemsTracker
from fleetwing.frontend.structured.vocabulary import GrammarVocabulary
from fleetwing.frontend.text.reasoning import ReasoningPhase
from fleetwing.frontend.text.tags import Tags
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.frontend.text.tool_parsers import Toolset
from fleetwing.params import SamplingParams, has_constraint

_MAX_FORCED_BYTES = 1 << 20  # in one run, over all of a request's choices or beams
_MAX_LEXER_STATES = 250_000
_MAX_ROW_ITEMS = 2000
_BEAM_ROW_ITEMS = 200
_PLACE = re.compile(r"at (\d+)\((\d+)\): ")
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start\b)", re.MULTILINE)
_MAY_ADD_PROPERTIES = {
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
}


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

    def compile(
        self, params: SamplingParams, toolset: Toolset | None, phase: ReasoningPhase | None, after_space: bool
    ) -> tuple[Guide, Guide]:
        """Guides for the whole reply and for its answer alone. `phase` is None if it is all answer."""
        return on_deep_stack(lambda: self._compile(params, toolset, phase, after_space))

    def _grammars(self, params: SamplingParams, toolset: Toolset | None) -> list["AnswerGrammar"]:
        """A grammar for each kind of answer that the request allows."""
        grammar = partial(AnswerGrammar, self._vocabulary, self._thinking, Fuel())
        if toolset and toolset.required:
            return [grammar(toolset)]
        grammars = [grammar(params)] if has_constraint(params) else []
        return [*grammars, grammar(toolset, allows_text=not grammars)] if toolset else grammars

    def _compile(
        self, params: SamplingParams, toolset: Toolset | None, phase: ReasoningPhase | None, after_space: bool
    ) -> tuple[Guide, Guide]:
        grammars = self._grammars(params, toolset)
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
        self, grammar: "AnswerGrammar", text: str, unique: UniqueItemsTracker | None, params: SamplingParams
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
            for schema in grammar.schemas.values():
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
        constraint: SamplingParams | Toolset,
        *,
        allows_text: bool = False,
    ) -> None:
        self.field = "tools"  # of the request, to name in an error
        self.is_verbatim = False  # whether the lines that llguidance names are the user's
        self.has_reasoning = False  # It names the closing tag, so it describes the whole reply.
        self.schemas: dict[str, JSONSchema] = {}  # by the text that comes just before their JSON
        self._vocabulary = vocabulary
        self._thinking = thinking
        self._fuel = fuel
        self._parts: list[dict[str, Any]] = []
        self._rules: list[str] = []
        try:
            if isinstance(constraint, SamplingParams):
                answer = self._constraint(constraint)
            elif allows_text:
                answer = self._text_with_calls(constraint)
            else:
                answer = self._calls(constraint, constraint.callable)
            self._unique = {
                head.encode(): UniqueItemsSchema(each)
                for head, each in self.schemas.items()
                if each.unique_arrays
            }
        except OutOfFuel as error:
            raise RequestError(f"{self.field} cannot be enforced: {error}") from None
        except RecursionError:
            raise RequestError(f"{self.field} cannot be enforced: it is nested too deeply") from None
        self._rules.append(f"answer: {answer}")

    def alone(self, *, after_space: bool) -> tuple[str, UniqueItemsTracker | None]:
        """The grammar of the answer by itself, and the tracker of any `uniqueItems`."""
        return self._starting_with('" " answer' if after_space else "answer"), self._tracker(awaited="")

    def after_reasoning(self, *, opened: bool) -> tuple[str, UniqueItemsTracker | None]:
        """The same with free reasoning first. Its line breaks are lazy, to stay out of the answer."""
        tags = self._thinking
        assert tags is not None
        text = self._starting_with(
            f"{'' if opened else lark_literal(tags.opening)} reasoning (newline newline?)? answer",
            f"reasoning[lazy]: /(?s:.*)/ {lark_literal(tags.closing)}",
            r'newline[lazy]: "\n"',
        )
        return text, self._tracker(awaited=tags.closing)

    def _tracker(self, awaited: str) -> UniqueItemsTracker | None:
        return UniqueItemsTracker(self._unique, awaited.encode()) if self._unique else None

    def _starting_with(self, start: str, *rules: str) -> str:
        lark = "\n".join([f"start: {start}", *rules, *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def _constraint(self, params: SamplingParams) -> str:
        if isinstance(params.json_schema, str):
            self.field = "json_schema"
            return self._schema(json.loads(params.json_schema), self.field, head="")
        if params.regex is not None:
            self.field = "regex"
            return self._lark(f"start: /{regex_to_lark(params.regex, 'd')}/")
        if params.choice is not None:
            self.field = "choice"
            return self._lark(f"start: CHOICE\nCHOICE: {' | '.join(map(lark_literal, params.choice))}")
        assert params.grammar is not None
        self.field = "grammar"
        closing = self._thinking and self._thinking.closing
        self.has_reasoning = closing is not None and closing in params.grammar
        if not is_gbnf(params.grammar) and _LARK_START.search(params.grammar):
            self.is_verbatim = True
            return self._lark(params.grammar)
        vocabulary = self._vocabulary
        root = parse_gbnf(params.grammar, vocabulary.find_token)
        if closing and (id := vocabulary.find_token(closing)) is not None:
            self.has_reasoning |= any(token.includes(id) for token in tokens_in(root))
        return self._lark(gbnf_to_lark(root, len(vocabulary.tokens), vocabulary.eos_token_ids))

    def _calls(self, toolset: Toolset, bound: Collection[str], already_written: str = "") -> str:
        self._define_call(toolset, bound)
        calls = f"call ({lark_literal(toolset.format.separator)} call)*" if toolset.parallel else "call"
        opening, closing = toolset.format.frame
        if not opening:
            return calls
        return f"{lark_literal(opening.removeprefix(already_written))} {calls} {lark_literal(closing)}"

    def _text_with_calls(self, toolset: Toolset) -> str:
        """The rule for free text in which any call, once begun, must be completed."""
        if (tags := toolset.format.tags) is None:
            # Keys come in any order and may be escaped, so no opening of an object is safe to leave free.
            prose = r"PROSE: /\s*[^\s{](?s:.*)/"
            if self._thinking is not None:  # Or prose would swallow the reasoning, and a call after it.
                prose += rf" & ~(/\s*/ {lark_literal(self._thinking.opening)} /(?s:.*)/)"
            self._rules.append(prose)
            return f"PROSE | {self._calls(toolset, toolset.strict)}"
        self._rules += ["PROSE: /(?s:.*)/", f"opening[lazy]: PROSE {lark_literal(tags.opening)}"]
        if toolset.format.list_start:
            return f"(opening {self._calls(toolset, toolset.strict, already_written=tags.opening)})* PROSE"
        self._define_call(toolset, toolset.strict, already_written=tags.opening)
        return "(opening call)* PROSE"

    def _define_call(self, toolset: Toolset, bound: Collection[str], already_written: str = "") -> None:
        """Adds the rule `call`. Tools that are not `bound` to their schemas take any object."""
        calls = []
        for name, parameters in toolset.callable.items():
            head = toolset.format.head(name)
            arguments = self._schema(_closed(parameters if name in bound else {}), f"The tool {name!r}", head)
            calls.append(f"{lark_literal(head.removeprefix(already_written))} {arguments}")
        self._rules.append(f"call: ({' | '.join(calls)}) {lark_literal(toolset.format.tail)}")

    def _schema(self, schema: dict[str, Any], label: str, head: str) -> str:
        self.schemas[head] = JSONSchema(schema, label, self._fuel)
        return self._part(json_schema=self.schemas[head].document)

    def _lark(self, lark: str) -> str:
        charge_lark(lark, self._fuel)
        return self._part(lark_grammar=lark)

    def _part(self, **definition: object) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function's schema, without the undeclared arguments that it has no use for but rarely forbids."""
    declared, required = parameters.get("properties"), parameters.get("required", [])
    lists_all = (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(str(name) in declared for name in required)
    )
    if lists_all and not _MAY_ADD_PROPERTIES & parameters.keys():
        return parameters | {"type": "object", "additionalProperties": False}
    return parameters | {"type": "object"}
