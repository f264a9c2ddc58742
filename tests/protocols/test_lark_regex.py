"""A Lark grammar's regex, against llguidance's own reading of the grammar."""

import re
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from fleetwing.protocols.openai.lark_regex import lark_regex

BYTES = LLTokenizer("byte")


def accepts(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error()
    return matcher.try_consume_tokens(list(text.encode())) == len(text) and matcher.is_accepting()


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" | "b" "."+ // dots',
        'start: one+ "."?\n?one: "a" -> first\n    | "b" LF\n%import common.LF\n',
        'start: ["a."] ("b" | "\\n")* END\nEND: /\\.{1,2}/',
        '# counts\nstart: X~2 "."{0,1}\nX: "a".."b"',
    ],
)
def test_it_matches_the_texts_of_the_grammar(grammar):
    texts = ["".join(chars) for size in range(5) for chars in product("ab.\n", repeat=size)]
    expected = [text for text in texts if accepts(grammar, text)]
    assert [text for text in texts if re.fullmatch(lark_regex(grammar), text)] == expected != []


@pytest.mark.parametrize(
    ("grammar", "why"),
    [
        ('start: "(" inner ")"\ninner: start?', "'start' is recursive"),
        ("start: word", "does not define 'word'"),
        ('start: "a"\nother: "b"\n%ignore " "', "%ignore"),
        ('start: "a"i', "'i'"),
        ("start: /a/i", "'/a/i'"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(30)) + 'r30: "a"',
            "would have over",
        ),
    ],
)
def test_a_grammar_that_has_none_says_why(grammar, why):
    with pytest.raises(ValueError, match=why):
        lark_regex(grammar)
