import json
import shutil
from dataclasses import replace

import jsonschema
import pytest

from fleetwing import LLM, SamplingParams

PARAMETERS = {
    "weather": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]},
    "roll": {
        "properties": {"sides": {"$ref": "#/$defs/few"}},
        "required": ["sides"],
        "$defs": {"few": {"enum": [4, 6]}},
    },
    "wait": {},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": each}} for name, each in PARAMETERS.items()
]
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
WILD = SamplingParams(max_tokens=120, temperature=1.0, seed=0, n=8)
CALL = '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call>'
LLAMA_TEMPLATE = "{{ tools | tojson }}{{ messages[-1].content }}{# <|python_tag|> #}"


@pytest.fixture(scope="module")
def llama(tiny_folder):
    with LLM(tiny_folder, threads=1, chat_template=LLAMA_TEMPLATE) as llm:
        yield llm


@pytest.fixture(scope="module")
def mistral(tiny_folder, tmp_path_factory):
    """As in Mistral's tokenizers, the marker is one special token."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("mistral"), dirs_exist_ok=True)
    file = folder / "tokenizer.json"
    file.write_bytes(file.read_bytes().replace(b"<repo_name>", b"[TOOL_CALLS]"))
    template = "{{ tools | tojson }}{{ messages[-1].content }}{# [TOOL_CALLS] [ #}"
    with LLM(folder, threads=1, chat_template=template) as llm:
        yield llm


def outputs_of(llm, params, **options):
    [result] = llm.chat(ASK, params, tools=TOOLS, **options)
    assert result.error is None
    return result.outputs


def assert_valid(output):
    assert (output.text, output.finish_reason) == ("", "tool_calls")
    assert [call.index for call in output.tool_calls] == list(range(len(output.tool_calls)))
    for call in output.tool_calls:
        jsonschema.validate(json.loads(call.arguments), PARAMETERS[call.name] | {"type": "object"})


@pytest.mark.parametrize("model", ["tiny", "llama", "mistral"])
def test_required_calls_are_valid_on_any_model_and_stream_to_the_same_reply(request, model):
    llm = request.getfixturevalue(model)
    params = replace(WILD, temperature=100.0)  # Whether to call again is then a toss-up.
    outputs = outputs_of(llm, params, tool_choice="required")
    finished = [output for output in outputs if output.finish_reason != "length"]
    for output in finished:
        assert_valid(output)
    assert {len(output.tool_calls) > 1 for output in finished} == {True, False}
    ids = [call.id for output in outputs for call in output.tool_calls]
    assert len(set(ids)) == len(ids)

    joined = [[] for _ in outputs]
    for delta in llm.stream(ASK, params, tools=TOOLS, tool_choice="required"):
        calls = joined[delta.index]
        for fragment in delta.tool_calls:
            if fragment.id:
                calls.append(replace(fragment, arguments=""))
            call = calls[fragment.index]
            calls[fragment.index] = replace(call, arguments=call.arguments + fragment.arguments)
    assert joined == [output.tool_calls for output in outputs]


@pytest.mark.parametrize("search", [{}, {"beam_width": 2, "n": 2, "temperature": 0}])
def test_a_named_or_serial_call_is_the_only_one(tiny, search):
    params = replace(WILD, **search)
    named = outputs_of(tiny, params, tool_choice={"type": "function", "function": {"name": "roll"}})
    serial = outputs_of(tiny, params, tool_choice="required", parallel_tool_calls=False)
    for output in named + serial:
        assert_valid(output)
        assert len(output.tool_calls) == 1
    assert {output.tool_calls[0].name for output in named} == {"roll"}


def test_a_real_model_thinks_and_then_calls(smol):
    params = SamplingParams(max_tokens=60, thinking_budget=4)
    [output] = outputs_of(
        smol, params, tool_choice="required", parallel_tool_calls=False, enable_thinking=True
    )
    assert_valid(output)
    assert output.reasoning


def test_free_calls_are_read_unless_they_are_malformed_or_unwanted(tiny):
    def reply(text, **options):
        """A choice of one makes the model write just that, once it is kept from opening with a call."""
        first = tiny.generate(text, SamplingParams(max_tokens=1))[0].prompt_token_ids[0]
        [output] = outputs_of(tiny, SamplingParams(choice=[text], logit_bias={first: 100}), **options)
        return output.text, [call.arguments for call in output.tool_calls], output.finish_reason

    twice, broken = f"Sure.\n{CALL}\n{CALL}", f"Sure.\n{CALL.replace('6', '6,')}"
    assert reply(twice) == ("Sure.", ['{"sides": 6}'] * 2, "tool_calls")
    assert reply(twice, parallel_tool_calls=False) == ("Sure.", ['{"sides": 6}'], "tool_calls")
    assert reply(twice, tool_choice="none") == (twice, [], "stop")
    assert reply(broken) == (broken, [], "stop")


def test_a_list_of_strict_calls_is_completed_once_its_marker_is_written(mistral):
    [marker] = mistral.generate("[TOOL_CALLS]", SamplingParams(max_tokens=1))[0].prompt_token_ids
    tools = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS[:2]]
    params = replace(WILD, n=1, logit_bias={marker: 100})
    [output] = mistral.chat(ASK, params, tools=tools, parallel_tool_calls=False)[0].outputs
    assert output.token_ids[0] == marker
    assert_valid(output)


def test_under_a_constraint_the_model_may_answer_or_call(tiny):
    [result] = tiny.chat(ASK, replace(WILD, choice=["0"], n=1))
    zero = result.outputs[0].token_ids[0]
    for bias, expected in (100, ("0", 0)), (-100, ("", 1)):
        params = replace(WILD, choice=["0"], logit_bias={zero: bias})
        outputs = outputs_of(tiny, params, parallel_tool_calls=False)
        assert {(output.text, len(output.tool_calls)) for output in outputs} == {expected}


def test_a_schema_matters_only_when_its_call_is_forced(tiny):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"not": {"type": "null"}}}}}]
    params = SamplingParams(max_tokens=1)
    assert tiny.chat(ASK, params, tools=tools)[0].error is None
    [result] = tiny.chat(ASK, params, tools=tools, tool_choice="required")
    assert result.error.startswith("The tool 'f' cannot be enforced at 'a'")
