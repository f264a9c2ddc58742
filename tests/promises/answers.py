"""Requests, and the part of their results that must never vary."""

import random

from fleetwing import SamplingParams


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(100, 5000), k=length)


def params_for(index, max_tokens=6):
    """Even requests are greedy, and odd ones are seeded."""
    sampling = {"temperature": 0.9, "top_p": 0.95, "seed": index // 2} if index % 2 else {"temperature": 0}
    return SamplingParams(max_tokens=max_tokens, logprobs=3, ignore_eos=True, **sampling)


def answer_of(result):
    assert result.error is None
    [output] = result.outputs
    return output.token_ids, output.logprobs, output.top_logprobs


def ask(llm, prompts, max_tokens=6):
    """The answers to prompts that are sent together."""
    params = [params_for(index, max_tokens) for index in range(len(prompts))]
    return [answer_of(result) for result in llm.generate(prompts, params)]


def ask_in_turn(llm, prompts, max_tokens=6):
    return [answer_of(llm.generate(p, params_for(index, max_tokens))[0]) for index, p in enumerate(prompts)]
