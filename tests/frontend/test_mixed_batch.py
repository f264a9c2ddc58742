"""Adapters and a reduced vocabulary through the API, and every feature in one batch."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from safetensors.numpy import save_file

from fleetwing import LLM, ModelError, RequestError, SamplingParams
from fleetwing.sources.vocab_map import write_vocab_map

BASE = SamplingParams(max_tokens=16, temperature=1.0, seed=7, logprobs=2)
CHAT = [{"role": "user", "content": "Hi"}]


def save_adapter(folder, seed):
    rng = np.random.default_rng(seed)
    layer = "model.layers.0.mlp.down_proj"
    shapes = {f"{layer}.lora_A.weight": (128, 4), f"{layer}.lora_B.weight": (4, 64)}
    path = folder / f"{seed}.safetensors"
    save_file({name: rng.normal(0, 0.5, shape).astype(np.float16) for name, shape in shapes.items()}, path)
    return path


@pytest.fixture
def adapters(tmp_path):
    return {"one": save_adapter(tmp_path, 1), "two": save_adapter(tmp_path, 2)}


def test_a_batch_of_every_feature_equals_each_request_alone(tiny_folder, adapters):
    options = {"adapters": adapters, "thinking_tags": ("<plan>", "</plan>")}
    # The user's text opens the reasoning, so that only some of the batch think.
    options["chat_template"] = "{{ messages[-1].content }}"
    thinking = [{"role": "user", "content": "Hi<plan>"}]
    tools = {"tools": [{"name": "wait"}]}

    with LLM(tiny_folder, threads=1, prefix_caching=False, **options) as llm:
        [plain] = llm.chat(CHAT, BASE, **tools)[0].outputs
        # So few tokens are in play that repeats are sure, and the penalties have something to act on.
        narrow = replace(BASE, logit_bias=dict.fromkeys(range(100, 104), 30))
        call = '\n<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
        first = plain.token_ids[0]
        variants = [
            BASE,
            narrow,
            replace(narrow, presence_penalty=2),
            replace(narrow, frequency_penalty=2),
            replace(narrow, repetition_penalty=100),
            replace(BASE, min_p=0.5),
            replace(BASE, stop_token_ids=[first]),
            replace(BASE, stop_token_ids=[first], min_tokens=2),
            replace(BASE, stop=plain.text[30:33]),
            replace(BASE, n=3),
            replace(BASE, n=2, best_of=4),
            replace(BASE, n=2, beam_width=3, temperature=0),
            replace(BASE, adapter="one"),
            replace(BASE, adapter="two", priority=5),
            replace(BASE, json_schema={"type": "array", "items": {"type": "boolean"}}, logit_bias={44: -100}),
            replace(BASE, regex="[a-f]{20}"),
            # With no budget, a random model that happens to open its reasoning never gets to the call.
            replace(BASE, choice=[call], max_tokens=80, thinking_budget=1),
            replace(BASE, thinking_budget=3),
            replace(
                BASE, thinking_budget=2, regex="[0-9]+", adapter="one", beam_width=2, temperature=0, stop="77"
            ),
        ]
        chats = [CHAT if params.thinking_budget is None else thinking for params in variants]
        alone = [llm.chat(chat, params, **tools)[0] for chat, params in zip(chats, variants, strict=True)]
    with LLM(tiny_folder, threads=2, max_step_tokens=19, **options) as llm:
        together = llm.chat(chats, variants, **tools)

    assert [result.error for result in together] == [None] * len(variants)
    assert [result.outputs for result in together] == [result.outputs for result in alone]
    assert max(result.metrics.mean_batch_size for result in together) > 8
    # Each feature engaged, since no two variants gave the same tokens.
    assert len({str([each.token_ids for each in result.outputs]) for result in together}) == len(variants)
    *_, called, budgeted, everything = (result.outputs[0] for result in together)
    assert (called.finish_reason, bool(budgeted.reasoning), bool(budgeted.text)) == ("tool_calls", True, True)
    assert everything.reasoning
    assert set(everything.text) <= set("0123456789")


def test_adapters_come_and_go_while_requests_run(tiny_folder, adapters, brake):
    params = replace(BASE, adapter="one")
    with LLM(tiny_folder, threads=1, adapters=adapters) as llm:
        stream = llm.stream("a", params)
        next(stream)
        brake.released.set()
        llm.unload_adapter("one")
        assert "Loaded: 'two'" in llm.generate("a", params)[0].error
        with pytest.raises(RequestError, match="No adapter is named 'one'"):
            llm.unload_adapter("one")

        llm.load_adapter("one", adapters["one"])
        assert list(stream)[-1].result.outputs == llm.generate("a", params)[0].outputs
        llm.load_adapter("one", adapters["two"])
        moved, two = llm.generate(["a", "a"], [params, replace(BASE, adapter="two")])
        assert moved.outputs == two.outputs
    with pytest.raises(ModelError, match="absent"):
        LLM(tiny_folder, adapters={"one": tiny_folder / "absent"})


def test_a_pin_serves_only_its_adapter(tiny_folder, adapters):
    prefix = list(range(100, 164))
    with LLM(tiny_folder, threads=1, adapters=adapters) as llm, llm.pin_prefix(prefix, adapter="one"):
        results = [
            llm.generate([*prefix, 7], replace(BASE, adapter=name))[0] for name in (None, "two", "one")
        ]
        assert [result.num_cached_tokens for result in results] == [0, 0, 64]
        with pytest.raises(RequestError, match="three"):
            llm.pin_prefix(prefix, adapter="three")


def test_a_reduced_vocabulary_limits_what_is_drawn_but_not_what_is_forced(tiny_folder, tmp_path):
    (path := tmp_path / "map.safetensors").write_bytes(write_vocab_map(range(300)))
    with LLM(tiny_folder, threads=1, vocab_map=path) as llm:
        drawn, forced = llm.generate(["a", "a"], [BASE, replace(BASE, choice=["Elephants remember"])])
    assert max(drawn.outputs[0].token_ids) < 300
    assert (forced.error, forced.outputs[0].text) == (None, "Elephants remember")
    assert np.isfinite(forced.outputs[0].logprobs).all()


def test_a_request_that_is_not_yet_submitted_follows_its_adapters_name(tiny_folder, adapters):
    with LLM(tiny_folder, threads=1, adapters=adapters) as llm:
        stream = llm.stream("a", replace(BASE, adapter="one"))
        llm.load_adapter("one", adapters["two"])
        assert list(stream)[-1].result.outputs == llm.generate("a", replace(BASE, adapter="two"))[0].outputs


@pytest.mark.parametrize("search", [{"n": 3}, {"n": 2, "beam_width": 3, "temperature": 0}])
def test_a_schema_a_budget_and_an_adapter_work_together_under_a_reduced_vocabulary(
    tiny_folder, tmp_path, adapters, search
):
    (path := tmp_path / "map.safetensors").write_bytes(write_vocab_map(range(300)))
    schema = {"properties": {"animal": {"enum": ["elephant", "elk", "猫"]}}, "required": ["animal"]}
    schema |= {"type": "object", "additionalProperties": False}
    params = replace(BASE, max_tokens=40, json_schema=schema, thinking_budget=3, **search)
    with LLM(tiny_folder, threads=1, vocab_map=path, adapters=adapters, thinking_tags="<r>,</r>") as llm:
        adapted, plain = llm.generate(["a<r>"] * 2, [replace(params, adapter="one"), params])
    assert len(adapted.outputs) == search["n"]
    assert adapted.outputs != plain.outputs
    for output in adapted.outputs:
        jsonschema.validate(json.loads(output.text), schema)
        assert max(output.token_ids[:3]) < 300
        assert np.isfinite(output.logprobs).all()
