import json
import logging
import math
from dataclasses import replace

import numpy as np
import pytest
from support.random_models import save_random_llama
from support.real_templates import Family, save_family
from transformers import AutoTokenizer

from fleetwing import LLM, RequestError, SamplingParams

FEW = SamplingParams(max_tokens=4)
SAMPLED = SamplingParams(max_tokens=12, temperature=1.0, seed=0)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder)


def output_of(results):
    [result] = results
    assert result.error is None
    [output] = result.outputs
    return output


def test_a_real_model_answers_and_stops(smol_folder):
    with LLM(smol_folder) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        output = output_of(llm.chat(question, SamplingParams(max_tokens=24, stop=".")))
    assert "Paris" in output.text
    assert (output.finish_reason, output.stop_reason) == ("stop", ".")


def test_every_form_of_a_prompt_gives_the_same_answer(llm, oracle):
    ids = oracle.encode("Once upon a time")
    expected = output_of(llm.generate("Once upon a time", FEW))
    array = np.array(ids, np.int32)
    for prompts in (
        ["Once upon a time"],
        ids,
        tuple(ids),
        [ids],
        array,
        array[None],
        [list(array)],
        iter([ids]),
    ):
        [result] = llm.generate(prompts, FEW)
        assert result.outputs == [expected]
        assert json.dumps(result.prompt_token_ids) == json.dumps(ids)
    assert llm.generate([]) == llm.chat([]) == []


def test_chat_ids_and_text_equal_those_of_transformers(llm, oracle):
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    [plain] = llm.chat(HI, SAMPLED)
    [continued] = llm.chat([begun], SAMPLED, continue_final_message=True)
    assert plain.prompt_token_ids == oracle.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert (
        continued.prompt_token_ids
        == oracle.apply_chat_template(begun, continue_final_message=True)["input_ids"]
    )
    assert plain.outputs[0].text == oracle.decode(plain.outputs[0].token_ids, skip_special_tokens=True)


def test_results_keep_their_order_and_their_own_params(llm):
    results = llm.generate(["a", "b", "c"], [SamplingParams(max_tokens=n) for n in (5, 1, 3)])
    assert [len(result.outputs[0].token_ids) for result in results] == [5, 1, 3]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert results[1].metrics.mean_batch_size == 3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ("a\udc80", "lone surrogate"),
        ([1, 49152], "Token 1 of the prompt is 49152"),
        ([-1], "from 0 to 49151"),
        ([1.0], "integers"),
        ([True], "integers"),
        (b"bytes", "string or a list of token ids"),
        (None, "string or a list of token ids"),
        (HI, "use chat"),
        pytest.param([5] * 2048, "maximum context length is 2048", id="long"),
        pytest.param("word " * 1_000_000, "at least", id="huge"),
    ],
)
def test_a_bad_prompt_fails_alone(llm, prompt, message):
    before, bad, after = llm.generate(["fine", prompt, "fine"], FEW)
    assert message in bad.error
    assert bad.outputs[0].finish_reason == "error"
    assert output_of([before]) == output_of([after])


def test_thinking_that_the_model_lacks_is_reported_once(llm, caplog):
    llm.chat([HI, HI], FEW, enable_thinking=True)
    assert caplog.text.count("Thinking cannot be switched on") == 1


def test_thinking_that_cannot_be_switched_off_is_reported_once(tmp_path, caplog):
    always = Family("{% for m in messages %}{{ m.content }}</think></s>{% endfor %}<think>", "</s>", "")
    with LLM(save_family(tmp_path, always), threads=1, quantization="none") as llm:
        llm.chat(HI, FEW)
        llm.chat(HI, SamplingParams(max_tokens=2, thinking_budget=0), enable_thinking=False)
        assert "not switched off" not in caplog.text
        llm.chat([HI, HI], FEW, enable_thinking=False)
    assert caplog.text.count("Thinking was not switched off") == 1


def test_a_bad_conversation_fails_alone(llm):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    bad, good = llm.chat([image, HI], FEW)
    assert "reads only text" in bad.error
    assert len(output_of([good]).token_ids) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "b"], [FEW]), "2 prompts but 1"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.generate(None), "must be a list"),
        (lambda llm: llm.chat("Hi"), "must be a list of messages: .*'role'"),
        (lambda llm: llm.chat(HI, temperature=0), r"Pass SamplingParams\(temperature="),
        (lambda llm: llm.chat(HI, FEW, tool=[]), "Unknown keyword 'tool'"),
        (lambda llm: llm.chat(HI, FEW, add_generation_prompt="no"), "True or False"),
        (lambda llm: llm.stream("", FEW), "empty"),
        (lambda llm: llm.stream("a", FEW, continue_final_message=True), "not with a plain prompt"),
        (lambda llm: llm.pin_prefix("a", cache_salt=3), "cache_salt"),
        (lambda llm: llm.cache_events(math.nan), "timeout"),
    ],
)
def test_a_bad_call_raises(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


def test_generation_ends_with_the_context(tiny_folder, caplog):
    with caplog.at_level(logging.INFO, "fleetwing"), LLM(tiny_folder, max_model_len=16) as llm:
        assert "max_model_len=16" in caplog.text
        unlimited = output_of(llm.generate([5] * 13))
        assert "leaves room" not in caplog.text
        assert output_of(llm.generate([5] * 13, FEW)) == unlimited
    assert "room for 3 of max_tokens=4" in caplog.text
    assert (len(unlimited.token_ids), unlimited.finish_reason) == (3, "length")


def test_zero_is_a_seed_and_no_seed_is_a_fresh_one(llm):
    params = [replace(SAMPLED, seed=seed) for seed in (0, 0, -1, None, None)]
    zero, *others = (tuple(result.outputs[0].token_ids) for result in llm.generate(["a"] * 5, params))
    assert zero == others[0]
    assert len(set(others)) == 4


def test_top_k_can_be_off_in_several_ways(llm):
    results = llm.generate(["a"] * 4, [replace(SAMPLED, top_k=k) for k in (None, 0, -1, 10**30)])
    assert len({result.outputs[0].text for result in results}) == 1


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_eos_stops_and_has_no_text(llm, tiny_folder, tmp_path, oracle, file):
    free = output_of(llm.generate("a", SAMPLED)).token_ids
    path = save_random_llama(tmp_path, tokenizer_from=tiny_folder, vocab_size=49152) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": [0, free[3]]}))
    with LLM(tmp_path) as edited:
        output = output_of(edited.generate("a", SAMPLED))
        assert output_of(edited.generate("a", replace(SAMPLED, ignore_eos=True))).token_ids == free
    assert (output.token_ids, output.text) == (free[:4], oracle.decode(free[:3]))
    assert (output.finish_reason, output.stop_reason) == ("stop", None)


def test_stop_strings_cut_the_same_streamed_or_not(llm):
    text = output_of(llm.generate("a", SAMPLED)).text
    for stop in (text[:1], text[7:9], text[10:30], text[-6:], text[-6:] + "never"):
        params = replace(SAMPLED, stop=["unseen", stop])
        output = output_of(llm.generate("a", params))
        assert output.text == "".join(delta.text for delta in llm.stream("a", params)) == text.split(stop)[0]
        ending = ("stop", stop) if stop in text else ("length", None)
        assert (output.finish_reason, output.stop_reason) == ending


def test_deltas_add_up_to_the_result(llm):
    params = replace(SAMPLED, logprobs=0)
    *earlier, last = deltas = list(llm.stream(HI, params))
    expected = output_of(llm.chat(HI, params))
    assert (last.result.outputs, last.finish_reason) == ([expected], "length")
    assert {(delta.finish_reason, delta.result) for delta in earlier} == {(None, None)}
    assert "".join(delta.text for delta in deltas) == expected.text
    assert [token for delta in deltas for token in delta.token_ids] == expected.token_ids
    assert [logprob for delta in deltas for logprob in delta.logprobs] == expected.logprobs


def test_log_probabilities_line_up_with_their_tokens(llm):
    [plain] = llm.generate([7, 8], FEW)
    assert plain.prompt_logprobs is plain.outputs[0].logprobs is plain.outputs[0].cumulative_logprob is None

    output = output_of(llm.generate([7, 8], replace(FEW, logprobs=3)))
    assert [len(top) for top in output.top_logprobs] == [3] * 4
    assert [next(iter(top.items())) for top in output.top_logprobs] == list(
        zip(output.token_ids, output.logprobs, strict=True)
    )
    assert output.cumulative_logprob == pytest.approx(sum(output.logprobs))

    [scored] = llm.generate([7, 8, *output.token_ids], replace(FEW, prompt_logprobs=0))
    assert scored.prompt_logprobs[0] is None
    assert scored.prompt_logprobs[2:] == pytest.approx(output.logprobs, abs=1e-3)
    assert scored.prompt_top_logprobs == [None, {}, {}, {}, {}, {}]
