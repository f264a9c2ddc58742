"""Adapters, choices, guides and thinking, from the request file to the response file."""

import json
import re
from pathlib import Path

import pytest

from fleetwing import LLM, SamplingParams
from fleetwing.batch.files import OutputFile
from fleetwing.frontend.runtime import Runtime
from fleetwing.sources.vocab_map import write_vocab_map

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def texts(responses):
    return [response["output_text"] for response in responses()]


def test_each_request_gets_its_own_adapter(run, write_requests, responses, save_adapter, tiny_folder):
    adapters = {"a": save_adapter("first", seed=1), "b": save_adapter("second", seed=2)}
    names = ["a", None, "b", ""]
    write_requests(*(HELLO | {"lora_name": name} for name in names), available_lora_weights=adapters)
    assert run().code == 0
    with LLM(tiny_folder, adapters=adapters) as llm:
        params = [SamplingParams(max_tokens=4, temperature=0, adapter=name or None) for name in names]
        expected = [result.outputs[0].text for result in llm.chat([HELLO["messages"]] * 4, params)]
    assert texts(responses) == expected
    assert len(set(expected)) == 3

    assert run("--adapters", "a=second", "--adapters", "b=first").code == 0
    assert texts(responses) == [expected[i] for i in (2, 1, 0, 3)]


@pytest.mark.parametrize("count", [1, 3], ids=["one line", "several"])
def test_a_batch_line_names_an_adapter_as_its_model(run, save_adapter, count):
    keys = [{"model": "poet"}, {"adapter": "poet"}, {}][:count]
    bodies = [HELLO | {"max_tokens": 4, "temperature": 0} | key for key in keys]
    lines = [{"custom_id": str(i), "url": "/v1/chat/completions", "body": b} for i, b in enumerate(bodies)]
    Path("in.json").write_text("\n".join(map(json.dumps, lines)))
    ran = run("--adapters", f"poet={save_adapter('folder')}")
    assert ran.code == 0 and "warning" not in ran.err
    first, *others = (
        json.loads(line)["response"]["body"] for line in Path("out.json").read_text().splitlines()
    )
    assert first["model"] == "poet"
    assert [other["choices"] == first["choices"] for other in others] == [True, False][: count - 1]


def test_a_broken_adapter_fails_only_the_requests_that_name_it(run, write_requests, responses, save_adapter):
    Path(save_adapter("torn"), "adapter_model.safetensors").write_bytes(b"cut short")
    adapters = {"torn": "torn", "gone": "no/such/folder", "odd": "~\0", "fine": save_adapter("fine")}
    names = ["torn", "gone", "odd", "unlisted", "torn", "fine", None]
    write_requests(*(HELLO | {"lora_name": name} for name in names), available_lora_weights=adapters)
    assert run().code == 1
    errors = [response["error"] for response in responses()]
    assert all(f"'{name}'" in error for name, error in zip(names[:5], errors, strict=False))
    assert errors[5:] == [None, None]


def test_a_system_prompt_is_pinned_once_for_each_adapter(run, write_requests, save_adapter, monkeypatch):
    pin, pinned = Runtime.pin, []

    def noted_pin(*args, **keywords):
        pinned.append(keywords["adapter"])
        return pin(*args, **keywords)

    monkeypatch.setattr(Runtime, "pin", noted_pin)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO["messages"]]
    held = {"messages": messages, "save_system_prompt_kv_cache": True}
    requests = [held | {"lora_name": name} for name in ("a", None, "a")]
    write_requests(*requests, available_lora_weights={"a": save_adapter("a")})
    assert (run().code, pinned) == (0, ["a", None])


def test_resume_follows_an_adapters_content_and_not_its_name(run, write_requests, save_adapter):
    def kept(name, folder):
        write_requests(HELLO, HELLO | {"lora_name": name, "priority": len(name)})
        found = re.search(r"(\d) of them kept", run("--resume", "--adapters", f"{name}={folder}").out)
        return int(found[1]) if found else 0

    assert kept("a", save_adapter("first", seed=1)) == 0
    assert kept("renamed", save_adapter("moved", seed=1)) == 2
    assert kept("renamed", save_adapter("moved", seed=2)) == 1
    assert kept("renamed", save_adapter("moved", seed=2, alpha=3)) == 1


@pytest.mark.parametrize("flag", [("--vocab-map", "map"), ("--thinking-tags", "<a>,</a>")])
def test_a_journal_is_not_resumed_under_other_decoding(run, write_requests, monkeypatch, flag):
    def interrupt(*args):
        raise KeyboardInterrupt

    write_requests(HELLO)
    Path("map").write_bytes(write_vocab_map(range(1000)))
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "write", interrupt)
        assert run(*flag).code == 130
    assert f"written with {flag[0]} " in run("--resume").error
    assert "1 of them kept" in run("--resume", *flag).out


def test_choices_and_beams_mix_with_plain_requests(run, write_requests, responses):
    requests = [HELLO, HELLO | {"n": 3}, HELLO | {"n": 2, "beam_width": 3, "num_logprobs": 2}]
    write_requests(*requests, temperature=1, sampling_seed=1)
    assert run().code == 0
    plain, sampled, searched = responses()
    assert not plain.keys() & {"choices", "reasoning", "cumulative_logprob", "logprobs"}
    assert len({choice["output_text"] for choice in sampled["choices"]}) == 3
    assert all(choice["cumulative_logprob"] < 0 and "logprobs" not in choice for choice in sampled["choices"])
    best, second = searched["choices"]
    assert best.items() <= searched.items()
    assert best["cumulative_logprob"] >= second["cumulative_logprob"]
    assert [len(position) for position in second["logprobs"]] == [2] * 4


def test_guides_and_biases_bind_the_answer(run, write_requests, responses):
    write_requests(
        HELLO,
        HELLO | {"guided_decoding": {"regex": "[0-9]{3}"}},
        HELLO | {"guided_decoding": {"ebnf": 'root ::= "a" "b"'}},
        HELLO | {"guided_decoding": {"json_schema": {"enum": [17]}}},
        HELLO | {"guided_decoding": {}, "logit_bias": {"500": 100}, "stop_token_ids": [500]},
        HELLO | {"guided_decoding": {"regex": "("}},
        guided_decoding={"choice": ["yes", "no"]},
        max_generate_length=16,
    )
    assert run().code == 1
    chosen, digits, letters, number, _, _ = texts(responses)
    assert chosen in ("yes", "no")
    assert re.fullmatch("[0-9]{3}", digits)
    assert (letters, json.loads(number)) == ("ab", 17)
    assert [response["finish_reason"] for response in responses()[3:]] == [
        "end-of-sequence",
        "stop-words",
        "error",
    ]


def test_reasoning_is_written_apart_from_the_answer(run, write_requests, responses, thinking_flags):
    guided = {"guided_decoding": {"choice": ["yes"]}, "thinking_budget": 3}
    write_requests(HELLO, HELLO | {"enable_thinking": True}, **guided, max_generate_length=20)
    assert run(*thinking_flags).code == 0
    direct, reasoned = responses()
    assert texts(responses) == ["yes", "yes"]
    assert reasoned["reasoning"]
    assert "reasoning" not in direct


def test_a_shorter_limit_on_the_command_line_lowers_min_tokens(llm_inference, write_requests, responses):
    write_requests(HELLO, min_tokens=4, num_logprobs=1)
    assert llm_inference("--maxGenerateLength", 2).code == 0
    assert len(responses()[0]["logprobs"]) == 2


def test_priority_orders_the_whole_file(run, write_requests):
    write_requests(HELLO, HELLO, HELLO, HELLO | {"priority": 1})
    ran = run("--max-batch-size", 1, "--debug")
    assert re.findall(r"requests\[(\d)\]", ran.err) == ["3", "0", "1", "2"]
