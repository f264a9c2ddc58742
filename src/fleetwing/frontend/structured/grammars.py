"""What a request demands of its reply, written as llguidance grammars."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from llguidance import regex_to_lark

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.characters import lark_literal
from fleetwing.frontend.structured.gbnf import is_gbnf, read_gbnf
from fleetwing.frontend.structured.lexemes import lark_of, tokens_in
from fleetwing.frontend.structured.limits import Fuel, OutOfFuel, charge_lark
from fleetwing.frontend.structured.schemas import Schema
from fleetwing.frontend.structured.unique import SetReader, SetSchema
from fleetwing.frontend.structured.vocabulary import Vocabulary
from fleetwing.frontend.text.markers import Tags
from fleetwing.params import SamplingParams

if TYPE_CHECKING:
    from fleetwing.frontend.text.tools import Toolset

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


class AnswerGrammar:
    """One kind of answer: to the request's constraint, or calls to its tools, or text with calls."""

    def __init__(
        self,
        demand: "SamplingParams | Toolset",
        vocabulary: Vocabulary,
        thinking: Tags | None,
        fuel: Fuel,
        *,
        allows_text: bool = False,
    ) -> None:
        self.field = "tools"  # of the request, to name in an error
        self.is_verbatim = False  # whether the lines that llguidance names are the user's
        self.has_reasoning = False  # It speaks of the closing tag, so it describes the whole reply.
        self.schemas: dict[str, Schema] = {}  # by the text that comes just before their JSON
        self._vocabulary = vocabulary
        self._thinking = thinking
        self._fuel = fuel
        self._parts: list[dict[str, Any]] = []
        self._rules: list[str] = []
        try:
            if isinstance(demand, SamplingParams):
                answer = self._constraint(demand)
            else:
                answer = (
                    self._text_with_calls(demand) if allows_text else self._calls(demand, demand.callable)
                )
            self._sets = {head.encode(): SetSchema(each) for head, each in self.schemas.items() if each.sets}
        except OutOfFuel as error:
            raise RequestError(f"{self.field} cannot be enforced: {error}") from None
        except RecursionError:
            raise RequestError(f"{self.field} cannot be enforced: it is nested too deeply") from None
        self._rules.append(f"answer: {answer}")

    def alone(self, *, after_space: bool = False) -> str:
        return self._starting_with('" " answer' if after_space else "answer")

    def after_reasoning(self, *, opened: bool) -> str:
        """Reasoning is free. Its line breaks are lazy so that the lexer never counts them into the answer."""
        tags = self._thinking
        assert tags is not None
        return self._starting_with(
            f"{'' if opened else lark_literal(tags.opening)} reasoning (newline newline?)? answer",
            f"reasoning[lazy]: /(?s:.*)/ {lark_literal(tags.closing)}",
            r'newline[lazy]: "\n"',
        )

    def set_reader(self, *, after_reasoning: bool) -> SetReader | None:
        awaited = self._thinking.closing if self._thinking and after_reasoning else ""
        return SetReader(self._sets, awaited.encode()) if self._sets else None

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
        root = read_gbnf(params.grammar, vocabulary.find_token)
        if closing and (id := vocabulary.find_token(closing)) is not None:
            self.has_reasoning |= any(token.names(id) for token in tokens_in(root))
        return self._lark(lark_of(root, len(vocabulary.tokens), vocabulary.eos_token_ids))

    def _calls(self, toolset: "Toolset", bound: Collection[str], already_written: str = "") -> str:
        self._define_call(toolset, bound)
        calls = f"call ({lark_literal(toolset.format.separator)} call)*" if toolset.parallel else "call"
        opening, closing = toolset.format.frame
        return (
            f"{lark_literal(opening.removeprefix(already_written))} {calls} {lark_literal(closing)}"
            if opening
            else calls
        )

    def _text_with_calls(self, toolset: "Toolset") -> str:
        """The model writes freely until it begins a call, and the grammar sees that call through."""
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

    def _define_call(self, toolset: "Toolset", bound: Collection[str], already_written: str = "") -> None:
        """The tools that are not `bound` take any object."""
        calls = []
        for name, parameters in toolset.callable.items():
            head = toolset.format.head(name)
            arguments = self._schema(_closed(parameters if name in bound else {}), f"The tool {name!r}", head)
            calls.append(f"{lark_literal(head.removeprefix(already_written))} {arguments}")
        self._rules.append(f"call: ({' | '.join(calls)}) {lark_literal(toolset.format.tail)}")

    def _schema(self, schema: dict[str, Any], label: str, head: str) -> str:
        self.schemas[head] = Schema(schema, label, self._fuel)
        return self._part(json_schema=self.schemas[head].document)

    def _lark(self, lark: str) -> str:
        charge_lark(lark, self._fuel)
        return self._part(lark_grammar=lark)

    def _part(self, **definition: object) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function has no use for arguments that it does not declare, though its schema rarely forbids them."""
    declared, required = parameters.get("properties"), parameters.get("required", [])
    lists_all = (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(str(name) in declared for name in required)
    )
    if lists_all and not _MAY_ADD_PROPERTIES & parameters.keys():
        return parameters | {"type": "object", "additionalProperties": False}
    return parameters | {"type": "object"}
