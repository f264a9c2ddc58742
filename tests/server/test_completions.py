"""`/v1/completions`, above all as evaluation harnesses use it, and the routes for tokens."""

import pytest

from fleetwing import SamplingParams

PROMPTS = ["The capital of France is", "Naïve 🦊 foxes"]


def both_ways(server, **fields):
    plain = server.client.completions.create(model="tiny", **fields)
    joined = [{"text": "", "logprobs": {}, "finish_reason": None} for _ in plain.choices]
    for chunk in server.client.completions.create(model="tiny", stream=True, **fields):
        [part] = chunk.choices
        choice = joined[part.index]
        assert choice["finish_reason"] is None
        choice["text"] += part.text
        choice["finish_reason"] = part.finish_reason
        for key, values in part.logprobs or ():
            choice["logprobs"].setdefault(key, []).extend(values)
    for streamed, choice in zip(joined, plain.choices, strict=True):
        logprobs = dict(choice.logprobs or {})
        assert streamed == {"text": choice.text, "logprobs": logprobs, "finish_reason": choice.finish_reason}
    return plain


def test_several_prompts_with_several_choices_keep_their_order(server, llm):
    fields = {"max_tokens": 6, "n": 2, "seed": 7, "temperature": 1, "logprobs": 1}
    completion = both_ways(server, prompt=PROMPTS, **fields)
    results = llm.generate(PROMPTS, SamplingParams(**fields))
    outputs = [output for result in results for output in result.outputs]
    assert [choice.index for choice in completion.choices] == [0, 1, 2, 3]
    assert [choice.text for choice in completion.choices] == [output.text for output in outputs]
    assert [choice.logprobs.token_logprobs for choice in completion.choices] == [o.logprobs for o in outputs]
    assert completion.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_given_as_ids(server, llm, max_tokens):
    results = llm.generate(
        PROMPTS, SamplingParams(max_tokens=1, temperature=0, logprobs=1, prompt_logprobs=1)
    )
    ids = [result.prompt_token_ids for result in results]
    completion = both_ways(server, prompt=ids, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    for choice, result, prompt in zip(completion.choices, results, PROMPTS, strict=True):
        [output], scores = result.outputs, choice.logprobs
        assert choice.text == prompt + output.text * max_tokens
        assert scores.token_logprobs == result.prompt_logprobs + output.logprobs * max_tokens
        assert (scores.top_logprobs[0], scores.text_offset[0]) == (None, 0)
        assert max(scores.top_logprobs[1].values()) == max(result.prompt_top_logprobs[1].values())
    assert completion.usage.completion_tokens == 2 * max_tokens


def test_echo_without_scores_starts_each_choice_with_its_prompt(server):
    completion = both_ways(server, prompt=PROMPTS, echo=True, n=2, max_tokens=2, seed=0)
    for choice in completion.choices:
        assert choice.text.startswith(PROMPTS[choice.index // 2])
        assert choice.text not in PROMPTS


def test_prompt_logprobs_are_an_extra_key_of_the_choice(server, llm):
    [result] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=1, prompt_logprobs=0))
    request = {"model": "tiny", "prompt": PROMPTS[0], "max_tokens": 1, "extra_body": {"prompt_logprobs": 0}}
    *_, last_chunk = server.client.completions.create(**request, stream=True)
    for response in (last_chunk, server.client.completions.create(**request)):
        assert [entry["logprob"] for entry in response.choices[0].prompt_logprobs] == result.prompt_logprobs


def test_tokenize_gives_the_ids_that_a_request_uses(server, llm):
    messages = [{"role": "user", "content": PROMPTS[1]}]
    [chat] = llm.chat(messages, SamplingParams(max_tokens=1))
    ids = chat.prompt_token_ids
    body = server.call("POST", "/tokenize", {"messages": messages}).body
    assert body == {"tokens": ids, "count": len(ids), "max_model_len": 256}
    tokens = server.call("POST", "/tokenize", {"prompt": PROMPTS[1]}).body["tokens"]
    assert server.call("POST", "/detokenize", {"tokens": tokens}).body == {"prompt": PROMPTS[1]}
