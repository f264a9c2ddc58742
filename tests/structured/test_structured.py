import json
import math
import re
import threading
from dataclasses import replace
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from support.grammars import Follower
from support.random_models import save_random_llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fleetwing import LLM, RequestError, SamplingParams
from fleetwing.frontend.structured.grammar_guides import GrammarGuide
from fleetwing.sources.vocab_map import write_vocab_map

SCHEMAS = json.loads(Path(__file__).with_name("schemas.json").read_text(encoding="utf-8"))
WILD = SamplingParams(max_tokens=64, temperature=1.0, seed=0)


def outputs_of(llm, params, prompt="a"):
    [result] = llm.generate(prompt, params)
    assert result.error is None
    return result.outputs


@pytest.fixture(scope="module")
def reduced(tiny_folder, tmp_path_factory):
    """It can draw little but single bytes."""
    path = tmp_path_factory.mktemp("map") / "map.safetensors"
    path.write_bytes(write_vocab_map(range(300)))
    with LLM(tiny_folder, threads=1, vocab_map=path) as llm:
        yield llm


@pytest.mark.parametrize("model", ["smol", "tiny", "reduced"])
def test_the_output_for_each_of_fifty_schemas_finishes_and_fits(request, model):
    results = request.getfixturevalue(model).chat(
        [[{"role": "user", "content": f"Write {subject} as JSON."}] for subject in SCHEMAS],
        [replace(WILD, max_tokens=400, temperature=0.7, json_schema=schema) for schema in SCHEMAS.values()],
        enable_thinking=False,
    )
    endings = {subject: each.outputs[0].finish_reason for subject, each in zip(SCHEMAS, results, strict=True)}
    assert len(endings) == 50
    assert endings == dict.fromkeys(SCHEMAS, "stop")
    for result, schema in zip(results, SCHEMAS.values(), strict=True):
        jsonschema.validate(json.loads(result.outputs[0].text), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}, "minItems": 1},
        {"type": "object", "additionalProperties": {"type": "string"}, "minProperties": 1},
    ],
)
def test_a_schema_with_no_bound_on_length_holds_too(tiny, tiny_folder, schema):
    vocab = Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).get_vocab()
    # A random model would hardly ever close a string by itself.
    closers = {vocab['"']: 10, vocab["}"]: 4, vocab["]"]: 4}
    outputs = outputs_of(tiny, replace(WILD, max_tokens=400, n=8, json_schema=schema, logit_bias=closers))
    assert {output.finish_reason for output in outputs} == {"stop"}
    assert len({output.text for output in outputs}) > 2
    for output in outputs:
        jsonschema.validate(json.loads(output.text), schema)


def test_a_schema_may_be_a_pydantic_class_or_text(tiny):
    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    [output] = outputs_of(tiny, replace(WILD, json_schema=Pet))
    assert Pet.model_validate_json(output.text).legs <= 4
    assert [output] == outputs_of(tiny, replace(WILD, json_schema=json.dumps(Pet.model_json_schema())))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r" \d{2}/[a-c]{1,4}é"}, r" [0-9]{2}/[a-c]{1,4}é"),
        ({"choice": ["yes", "yes indeed", 'n"o\n', "🦜"]}, 'yes|yes indeed|n"o\n|🦜'),
        ({"grammar": 'start: "(" item item? ")"\nitem: /[x-z]/ | "[]"'}, r"\(([x-z]|\[]){1,2}\)"),
        ({"grammar": 'root ::= digit ("+" digit){1,2}\ndigit ::= [0-9]'}, r"\d(\+\d){1,2}"),
    ],
)
@pytest.mark.parametrize("search", [{"n": 6}, {"beam_width": 3, "n": 2, "temperature": 0}])
def test_each_kind_of_constraint_binds_every_choice_and_beam(tiny, constraint, pattern, search):
    finished = [
        each
        for each in outputs_of(tiny, replace(WILD, **constraint, **search))
        if each.finish_reason == "stop"
    ]
    assert len({output.text for output in finished}) > 1
    assert all(re.fullmatch(pattern, output.text) for output in finished)


def test_forced_tokens_are_the_usual_ones_and_take_no_steps_of_their_own(tiny, tiny_folder):
    text = "The only answer that there is: forty-two"
    params = SamplingParams(choice=[text], logprobs=0)
    [result] = tiny.generate([7], params)
    [output] = result.outputs
    assert output.token_ids == Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).encode(text).ids
    assert result.metrics.tokens_per_step > 3
    [scored] = tiny.generate([7, *output.token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert output.logprobs == scored.prompt_logprobs[1:]
    [cut] = outputs_of(tiny, replace(params, max_tokens=3), [7])
    assert (cut.token_ids, cut.finish_reason) == (output.token_ids[:3], "length")


def test_a_model_that_loves_white_space_gets_none(tiny, tiny_folder):
    vocab = Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).get_vocab()
    blanks = {token: 100 for text, token in vocab.items() if not text.strip("ĠĊĉč")}
    schema = SCHEMAS["a matrix"] | {"x-guidance": {"whitespace_pattern": " +"}}
    [output] = outputs_of(tiny, replace(WILD, json_schema=schema, logit_bias=blanks))
    assert output.text == json.dumps(json.loads(output.text))


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json_schema": {"type": "array", "contains": {}}}, "json_schema .*contains"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, 'json_schema .*"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "isbn"}}, "format: isbn"),
        ({"json_schema": {"$ref": "#/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": '{"items":' * 200 + "{}" + "}" * 200}, "json_schema"),
        ({"regex": "(a"}, r"^regex cannot be enforced[^\n]*unclosed group\Z"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar"),
        ({"grammar": "root ::= ("}, "GBNF"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_and_alone(tiny, constraint, message):
    params = SamplingParams(**constraint)
    bad, good = tiny.generate(["a", "a"], [params, SamplingParams(choice=["ok"])])
    assert re.search(message, bad.error, re.DOTALL)
    assert good.outputs[0].text == "ok"
    with pytest.raises(RequestError):
        tiny.stream("a", params)


def test_a_sentencepiece_model_gains_and_loses_no_space(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()]
    )
    tokenizer.save(str(save_random_llama(tmp_path) / "tokenizer.json"))
    with LLM(tmp_path, threads=1) as llm:
        for text in ("ab a", " a é", "a</s>b"):
            assert outputs_of(llm, SamplingParams(choice=[text]), [1])[0].text == text
        assert outputs_of(llm, SamplingParams(choice=["ab a"]), [1])[0].token_ids == [4, 5, 6]


def test_an_ambiguous_grammar_leaves_the_engines_thread_and_gives_the_same_answer(tiny, monkeypatch):
    params = [replace(WILD, max_tokens=8, logprobs=0, grammar="start: e\ne: e e | /[a-z ]/"), WILD]
    threads, allowed = set(), GrammarGuide.allowed

    def spy(guide):
        threads.add(threading.current_thread().name.partition("_")[0])
        return allowed(guide)

    monkeypatch.setattr(GrammarGuide, "allowed", spy)
    outputs = [result.outputs for result in tiny.generate(["a", "a"], params)]
    assert "fleetwing-guide" in threads
    monkeypatch.setattr("fleetwing.engine.strategies.rules.GUIDE_SECONDS", math.inf)
    monkeypatch.setattr("fleetwing.frontend.structured.grammar_guides._SLOW_MASK_SECONDS", math.inf)
    assert outputs == [result.outputs for result in tiny.generate(["a", "a"], params)]


def test_an_answer_may_begin_like_the_reasoning_or_a_call(bytewise):
    tools = [{"name": "f", "parameters": {"properties": {}}}]
    follower = Follower(bytewise, chat={"tools": tools}, grammar='root ::= "<" root ">" | "t"')
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    for reply in ("<t>", "<think>Hmm.</think>\n\n<t>", call, f"<think></think>{call}"):
        assert follower.accepts(reply), reply
    assert not follower.accepts("<th")
