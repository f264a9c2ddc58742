"""Same request, same answer, on a real model in each weight format. Floats are compared exactly."""

import functools

import pytest
from promises.answers import answer_of, ask, ask_in_turn, params_for, random_prompt

from fleetwing import LLM
from fleetwing.backends.step import BLOCK_TOKENS

# The first four cross a block's edge as they decode, so that a small cache must preempt one.
PROMPTS = [random_prompt(n, seed=n) for n in (30, 29, 31, 28, 1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 33, 66)]
FIRST = 4


@pytest.fixture(scope="module", params=["none", "int8", "int4"])
def open_llm(request, smol_folder):
    return functools.partial(LLM, smol_folder, quantization=request.param, threads=2)


@pytest.fixture(scope="module")
def uncached(open_llm):
    with open_llm(prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(uncached):
    return ask_in_turn(uncached, PROMPTS)


def test_seeded_requests_do_sample(alone):
    assert any(tokens != [next(iter(top)) for top in tops] for tokens, _, tops in alone[1::2])


def test_in_a_batch_of_16(uncached, alone):
    results = uncached.generate(PROMPTS, [params_for(index) for index in range(16)])
    assert min(result.metrics.mean_batch_size for result in results) == 16
    assert [answer_of(result) for result in results] == alone


def test_on_one_thread(open_llm, alone):
    with open_llm(threads=1) as llm:
        assert ask(llm, PROMPTS) == alone


@pytest.mark.parametrize(("budget", "count"), [(1, 2), (7, FIRST), (50, 16)])
def test_at_any_step_budget(open_llm, alone, budget, count):
    with open_llm(max_step_tokens=budget) as llm:
        assert ask(llm, PROMPTS[:count]) == alone[:count]


def test_after_preemption(open_llm, alone):
    for prefix_caching in (True, False):
        with open_llm(kv_cache_tokens=5 * BLOCK_TOKENS, prefix_caching=prefix_caching) as llm:
            assert ask(llm, PROMPTS[:FIRST]) == alone[:FIRST]
            assert llm.cache_stats().preemptions > 0


def test_from_a_cached_prefix_either_side_of_a_blocks_edge(open_llm, uncached):
    stem = random_prompt(2 * BLOCK_TOKENS)
    shared = [length for length in (BLOCK_TOKENS - 1, BLOCK_TOKENS, BLOCK_TOKENS + 1) for _ in range(2)]
    prompts = [[*stem[:length], 6000 + index, 7000] for index, length in enumerate(shared)]
    with open_llm() as llm:
        ask(llm, [stem], max_tokens=1)
        results = llm.generate(prompts, [params_for(index) for index in range(len(prompts))])
    assert [result.num_cached_tokens for result in results] == shared
    assert [answer_of(result) for result in results] == ask(uncached, prompts)


def test_when_earlier_output_becomes_the_prompt(open_llm, uncached):
    """Keys and values that decoding wrote equal those that a prefill would."""
    with open_llm() as llm:
        [(reply, _, _)] = ask(llm, PROMPTS[:1])
        prompt = [*PROMPTS[0], *reply, 7000]
        [result] = llm.generate(prompt, params_for(0))
    assert result.num_cached_tokens >= len(prompt) - 2
    assert [answer_of(result)] == ask(uncached, [prompt])
