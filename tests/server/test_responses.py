"""`/v1/responses` through OpenAI's client, whose own types check every object and event."""

import json
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.api_clients import submissions
from support.chat_models import save_chat_model
from support.pictures import url_part
from support.random_vision_models import random_image, save_random_smolvlm
from support.real_templates import begin_every_reply_with

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
END = "<|im_end|>"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
PATCH_GRAMMAR = """start: "BEGIN" LF line+ "END"
line: ("+" | "-") /[a-z]{1,3}/ LF -> change
%import common.LF
"""
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark"}}
PATCH["format"]["definition"] = PATCH_GRAMMAR
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def writes(monkeypatch):
    return partial(begin_every_reply_with, monkeypatch)


@pytest.fixture(scope="module")
def thinker(serve, tmp_path_factory):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
        '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>{% endfor %}<|im_start|>"
    )
    folder = save_chat_model(tmp_path_factory.mktemp("thinker"), template, max_position_embeddings=4096)
    with serve(folder=folder, api_keys=["one", "two"]) as server:
        yield server


def both_ways(server, **body):
    """The whole response, having checked that a stream's events add up to the same output."""
    create = partial(
        server.client.responses.with_raw_response.create, **{"model": "tiny", "input": "Hi"} | body
    )
    whole = Response.model_validate_json(create().text)
    lines = create(stream=True).http_response.iter_lines()
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert [item.model_dump(exclude={"id"}) for item in output] == [
        item.model_dump(exclude={"id"}) for item in whole.output
    ]
    for item in output:
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        done = [getattr(event, key, None) or "" for event in own for key in ("text", "arguments", "input")]
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == "".join(done)
    return whole


def prompt_of(server, **body):
    with submissions(server.runtime) as handles:
        server.client.responses.create(model="tiny", max_output_tokens=1, **body)
    return "".join(map(server.runtime.tokenizer.token_text, handles[0].request.prompt))


def test_reasoning_text_and_calls_are_items_of_their_own(thinker, writes):
    writes(f"<think>Hm.</think>On it.{call('weather', city='Oslo')}{call('weather', city='Rome')}{END}")
    response = both_ways(thinker, tools=[WEATHER], metadata={"run": "7"}, instructions="Be kind.")
    reasoning, _, first, second = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == (
        "Hm.",
        "On it.",
        "completed",
    )
    assert (first.name, first.arguments, second.arguments) == (
        "weather",
        '{"city": "Oslo"}',
        '{"city": "Rome"}',
    )
    assert first.call_id != second.call_id
    assert response.usage.output_tokens_details.reasoning_tokens == len(["<think>", *"Hm."])
    assert (response.metadata, response.instructions) == ({"run": "7"}, "Be kind.")
    assert [tool.to_dict() for tool in response.tools] == [WEATHER | {"defer_loading": False}]


def test_text_between_calls_keeps_its_place(thinker, writes):
    writes(f"Früh.{call('weather', city='Oslo')}Next.{call('weather', city='Rome')}Done.{END}")
    output = both_ways(thinker, tools=[WEATHER]).output
    said = [item.content[0].text if item.type == "message" else item.name for item in output]
    assert said == ["Früh.", "weather", "\n\nNext.", "weather", "\n\nDone."]


def test_a_reply_that_is_cut_is_incomplete_and_still_has_a_message(thinker, writes):
    writes("<think>On and on")
    response = both_ways(thinker, max_output_tokens=4)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.type for item in response.output], response.output_text) == (["reasoning", "message"], "")


def test_a_required_call_is_streamed_as_it_grows(thinker):
    for choice in ("required", {"type": "function", "name": "weather"}):
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
        [item] = both_ways(thinker, tools=[WEATHER], **fields).output
        assert (item.name, json.loads(item.arguments)) == ("weather", {"city": "Oslo"})


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_returns_to_the_prompt_from_wherever_the_client_keeps_it(thinker, writes, kept):
    writes(f"<think>Größe.</think>Yes{END}")
    reasoning = {"summary": "auto"} if kept == "summary" else None
    thought, answer = both_ways(thinker, reasoning=reasoning, include=["reasoning.encrypted_content"]).output
    shown = prompt_of(thinker, input=[thought.model_dump(include={"type", kept}), answer])
    assert shown == prompt_of(thinker, input=[thought, answer]) != prompt_of(thinker, input=[answer])


def test_another_providers_encrypted_reasoning_is_left_out(thinker):
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAB"}
    hello = {"role": "user", "content": "Hi"}
    assert prompt_of(thinker, input=[hello, foreign, hello]) == prompt_of(thinker, input=[hello, hello])


def test_a_custom_tool_is_held_to_its_grammar_and_its_call_can_be_sent_back(thinker, writes):
    writes(call("patch", input="BEGIN\n+a\n").removesuffix('"}}\n</tool_call>'))
    bias = {str(id): 9 for id in thinker.runtime.tokenizer.encode("E")}
    [item] = both_ways(
        thinker, tools=[PATCH], parallel_tool_calls=False, extra_body={"logit_bias": bias}
    ).output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", "BEGIN\n+a\nEND")
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    assert call("patch", input=item.input) in prompt_of(thinker, input=[item, result], tools=[PATCH])


def test_tools_of_one_name_in_two_namespaces_stay_apart(thinker, writes):
    tools = [{"type": "namespace", "name": name, "description": "About", "tools": [WEATHER]} for name in "ab"]
    writes(call("b.weather", city="Oslo") + END)
    [item] = both_ways(thinker, tools=tools).output
    assert (item.namespace, item.name) == ("b", "weather")
    assert call("b.weather", city="Oslo") in prompt_of(thinker, input=[item], tools=tools)


def test_the_clients_search_for_tools_makes_them_callable(thinker, writes):
    tools = [SEARCH, WEATHER | {"defer_loading": True}]
    writes(call("tool_search", query="sky") + END)
    [search] = both_ways(thinker, tools=tools).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "sky"})
    assert "weather" not in prompt_of(thinker, input="Hi", tools=tools)
    writes(call("weather", city="Oslo") + END)
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": tools[1:]}
    assert both_ways(thinker, input=[search, found], tools=tools).output[0].name == "weather"


def test_a_turn_as_codex_sends_it_extends_the_prompt_of_the_one_before(thinker, writes):
    def said(role, text):
        return {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [{"type": "input_text", "text": text}],
        }

    body = {
        "tools": [WEATHER, PATCH, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    turn = [said("developer", "Rules"), said("user", "Go")]
    writes(f"<think>Hm.</think>{call('weather', city='Oslo')}{END}")
    output = both_ways(thinker, input=turn, **body).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Sun"}
    first = prompt_of(thinker, input=turn, **body)
    second = prompt_of(thinker, input=[*turn, *output, result, said("developer", "More rules")], **body)
    assert second.startswith(first) and second.index("Hm.") < second.index("Sun") < second.index("More rules")
    assert "web_search" not in second


def test_the_client_parses_a_typed_answer(thinker):
    class Colour(pydantic.BaseModel):
        name: Literal["red", "blue"]

    parse = partial(thinker.client.responses.parse, model="tiny", reasoning={"effort": "none"})
    assert parse(input="Which?", text_format=Colour).output_parsed.name in ("red", "blue")


def test_scores_are_those_of_a_chat_completion(server):
    response = both_ways(
        server, max_output_tokens=4, top_logprobs=2, include=["message.output_text.logprobs"]
    )
    chat = server.chat_both_ways([{"role": "user", "content": "Hi"}], max_tokens=4, logprobs=2)
    scores = response.output[0].content[0].logprobs
    assert [each.to_dict() for each in scores] == [
        each.to_dict() for each in chat.choices[0].logprobs.content
    ]
    assert server.client.responses.input_tokens.count(input="Hi").input_tokens == chat.usage.prompt_tokens


def test_a_count_includes_the_schema_that_a_taught_model_is_shown(server):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "Rain"}
    body = {"model": "tiny", "input": [{"role": "user", "content": "Hi"}, call, result], "tools": [WEATHER]}
    typed = body | {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}
    responses = server.client.responses
    plain_count, count = (responses.input_tokens.count(**each).input_tokens for each in (body, typed))
    assert plain_count < count == responses.create(**typed, max_output_tokens=1).usage.input_tokens


def test_an_image_in_a_result_is_shown_after_it(start, tmp_path):
    server, url = (
        start(folder=save_random_smolvlm(tmp_path)),
        url_part(random_image(48, 48, 1))["image_url"]["url"],
    )
    asked = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": url}],
    }
    with submissions(server.runtime) as handles:
        both_ways(server, input=[{"role": "user", "content": "Look"}, asked, result], max_output_tokens=1)
    assert handles[0].request.media


def test_a_stored_response_is_its_keys_alone_until_it_is_deleted(thinker, writes):
    writes(f"Secret{END}")
    mine, theirs = thinker.client.responses, thinker.client.with_options(api_key="two").responses
    first = mine.create(model="tiny", input="Tell", instructions="Once only")
    reference = [{"type": "item_reference", "id": first.output[0].id}]
    assert mine.retrieve(first.id) == first
    shown = prompt_of(thinker, input="More", previous_response_id=first.id)
    assert shown.index("Tell") < shown.index("Secret") < shown.index("More") and "Once only" not in shown
    assert "Secret" in prompt_of(thinker, input=reference)

    def assert_hidden(responses):
        for attempt in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(first.id)
        with pytest.raises(openai.BadRequestError) as raised:
            responses.create(model="tiny", input="More", previous_response_id=first.id)
        assert raised.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].id: names no stored item"):
            responses.create(model="tiny", input=reference)

    assert_hidden(theirs)
    second = mine.create(model="tiny", input="More", previous_response_id=first.id)
    mine.delete(first.id)
    assert_hidden(mine)
    assert "Tell" in prompt_of(thinker, input="Last", previous_response_id=second.id)


def test_a_response_says_when_it_was_not_stored(thinker, monkeypatch):
    create = partial(thinker.client.responses.create, model="tiny", input="Hi", max_output_tokens=1)
    unwanted = create(store=False)
    monkeypatch.setattr(thinker.service.store, "capacity", 100)
    for response in (unwanted, create()):
        assert response.store is False
        with pytest.raises(openai.NotFoundError):
            thinker.client.responses.retrieve(response.id)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "missing or empty"),
        ({"input": [{"role": "user"}]}, "input[0].content", "missing"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "should be one of message"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "files",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "/etc/cat.png"}]}]},
            "input[0].content[0].image_url",
            "data URL",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools", "web search"),
        ({"tools": [{"type": "mcp"}]}, "tools[0].type", "tools that the server runs"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "repeats"),
        (
            {"tools": [PATCH | {"format": PATCH["format"] | {"definition": 'start: "a" start?'}}]},
            "tools",
            "recursive",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "missing"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than 0"),
        ({"background": True}, "background", "use stream"),
        ({"conversation": "conv_1"}, "conversation", "use previous_response_id"),
        ({"n": 2}, "n", "several choices"),
        ({"instrutions": "Hi"}, "instrutions", "did you mean 'instructions'"),
    ],
)
def test_a_fault_names_its_field(server, fields, param, words):
    response = server.call("POST", "/v1/responses", {"input": "Hi"} | fields)
    assert (response.status, response.body["error"]["param"]) == (400, param)
    assert words in response.body["error"]["message"]
