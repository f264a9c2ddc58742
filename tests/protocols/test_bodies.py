import dataclasses

import pytest

from fleetwing import SamplingParams
from fleetwing.errors import RequestError
from fleetwing.protocols.common.dialects import UNSUPPORTED_KEYS
from fleetwing.protocols.openai.bodies import ChatBody, CompletionBody, body_validator

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "integer"}


def chat(**fields):
    return body_validator().validate(ChatBody, {"messages": HELLO} | fields).request()


def completion(**fields):
    return body_validator().validate(CompletionBody, {"prompt": "Once"} | fields).request()


@pytest.mark.parametrize("body", [ChatBody, CompletionBody])
def test_every_sampling_parameter_has_a_field(body):
    assert {field.name for field in dataclasses.fields(SamplingParams)} <= body.listed_keys().keys()


def test_what_clients_send_by_habit_changes_nothing():
    habits = {
        "user": "",
        "store": False,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "cache_prompt": True,
    }
    habits |= {
        "prompt_cache_key": None,
        "safety_identifier": None,
        "stream_options": {"include_obfuscation": False},
    }
    blanks = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "stop": [""], "seed": None}
    blanks |= {"logit_bias": {}, "response_format": {"type": "text"}, "modalities": ["text"], "n": 1.0}
    message = HELLO[0] | {"refusal": None, "annotations": [], "audio": None, "tool_calls": []}
    assert chat(messages=[message], **habits, **blanks) == chat()


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_object", "schema": SCHEMA}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"name": "a", "strict": False, "schema": SCHEMA}}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"schema": {}}}, {}),
    ],
)
def test_a_response_format_binds(response_format, schema):
    assert chat(response_format=response_format).params == SamplingParams(json_schema=schema)


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])],
)
def test_a_prompt_takes_four_forms(prompt, prompts):
    assert completion(prompt=prompt).prompts == prompts


@pytest.mark.parametrize(
    ("read", "fields", "message"),
    [
        (chat, {"max_length": 5}, "did you mean 'max_tokens'"),
        (chat, {"topP": 0.5}, "did you mean 'top_p'"),
        (chat, {"echo": True}, "move it to a body for /v1/completions"),
        (chat, {"include_usage": True}, "move it to stream_options"),
        (chat, {"messages": [HELLO[0] | {"temperature": 0}]}, "messages[0].temperature: has no effect here"),
        (chat, {"messages": [{"role": "user"}]}, "content is missing"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url: missing"),
        (chat, {"json_schema": {"name": "a", "schema": SCHEMA}}, "only the value of its 'schema'"),
        (chat, {"json_schema": {"title": "string", "age": "integer"}}, "constrains nothing: 'age'"),
        (chat, {"skip_special_tokens": False}, "does not support"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema: missing"),
        (chat, {"response_format": {"type": "json_object"}, "json_schema": SCHEMA}, "keep one"),
        (chat, {"logit_bias": {"the": 1}}, "keys should be token ids"),
        (chat, {f"key{number}": 0 for number in range(300)}, "over the limit of 256"),
        (completion, {"tools": [{}]}, "move it to a body for /v1/chat/completions"),
        (completion, {"prompt": ["a"] * 257}, "at most 256 items"),
        (completion, {"prompt": ["a"] * 9, "n": 128}, "over 1024 outputs"),
        (completion, {"prompt": [True]}, "should be a string or a list of token ids"),
    ],
)
def test_nothing_that_would_change_the_answer_is_dropped(read, fields, message):
    with pytest.raises(RequestError) as caught:
        read(**fields)
    assert message in str(caught.value)


@pytest.mark.parametrize("key", UNSUPPORTED_KEYS)
def test_an_unsupported_key_is_refused_unless_it_asks_for_nothing(key):
    for value in (None, *UNSUPPORTED_KEYS[key].neutral):
        assert chat(**{key: value}) == chat()
    with pytest.raises(RequestError, match=f"^{key}: this release does not support"):
        chat(**{key: 7})


def test_model_and_adapter_must_agree():
    assert chat(adapter="poet").with_adapter("poet").params.adapter == "poet"
    with pytest.raises(RequestError, match="keep one"):
        chat(adapter="poet").with_adapter("pirate")
