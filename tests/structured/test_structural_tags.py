"""The `structural_tag` of an Edge-LLM request. XGrammar accepts and rejects the same texts."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from fleetwing.batch.edge_llm import EdgeLlmFile

HELLO = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = {"begin": "<f=sky>", "content": {"type": "json_schema", "json_schema": CITY}, "end": "</f>"}
NOTE = {"begin": "[[", "content": {"type": "any_text"}, "end": "]]"}
WRITTEN = '<f=sky>{"city": "Oslo"}</f>'


def entry(value):
    request = {"messages": HELLO, "guided_decoding": {"structural_tag": value}}
    return EdgeLlmFile("in.json", {"temperature": 0, "requests": [request]}).entries[0]


def tagged(*tags, **keys):
    triggers = [tag["begin"][:3] for tag in tags]
    return {
        "type": "structural_tag",
        "format": {"type": "triggered_tags", "triggers": triggers, "tags": [*tags], **keys},
    }


@pytest.mark.parametrize("at_least_one", [False, True])
@pytest.mark.parametrize("stop_after_first", [False, True])
def test_a_trigger_must_go_on_as_a_tag(at_least_one, stop_after_first):
    grammar = entry(
        tagged(CALL, NOTE, at_least_one=at_least_one, stop_after_first=stop_after_first)
    ).params.grammar
    expected = {
        WRITTEN: True,
        "[[a <f= b]]": True,
        "No call <f": not at_least_one,
        f"So: {WRITTEN}": not at_least_one,
        f"{WRITTEN} and [[more]].": not stop_after_first,
        **dict.fromkeys(["<f=sea>", "<f=sky>{}</f>", WRITTEN[:-1], "[[open", f"{WRITTEN}<f="], False),
    }
    for text, is_allowed in expected.items():
        matcher, tokens = LLMatcher(LLTokenizer("byte"), grammar, log_level=0), [*text.encode()]
        assert (matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()) == is_allowed, (
            text
        )


def test_a_model_keeps_to_it(tiny):
    [result] = tiny.chat(HELLO, entry(tagged(CALL, at_least_one=True, stop_after_first=True)).params)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (WRITTEN, "stop")


def test_json_text_and_the_first_form_mean_the_same():
    first = {"structures": [{"begin": "<f=sky>", "schema": CITY, "end": "</f>"}], "triggers": ["<f="]}
    assert entry(first).params == entry(json.dumps(tagged(CALL))).params == entry(tagged(CALL)).params


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"format": {"type": "sequence", "elements": []}}, "only triggered_tags here, not 'sequence'"),
        (tagged(CALL | {"content": {"type": "regex", "pattern": "a"}}), "not 'regex'"),
        (tagged(CALL | {"content": {"type": "json_schema"}}), "needs the key json_schema"),
        (tagged(CALL, excludes=["a"]), "excludes: unknown key"),
        (tagged(CALL, triggers=["<g"]), "should begin the tag '<f=sky>'"),
        (tagged(CALL, triggers=["<f", "<g"]), "'<g' begins no tag"),
        (
            tagged(CALL | {"content": {"type": "json_schema", "json_schema": {"uniqueItems": True}}}),
            "uniqueItems",
        ),
        ("{", "line 1"),
    ],
)
def test_what_is_not_enforced_is_refused(value, words):
    assert words in entry(value).error
