"""Attention windows and sinks, through the public interface."""

import numpy as np
import pytest
import transformers
from models.oracle import TOLERANCE, load_oracle, oracle_logprobs
from promises.answers import answer_of, ask, ask_in_turn, params_for, random_prompt
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.backends.step import BLOCK_TOKENS


def next_turn(chat, turn):
    chat.append({"role": "user", "content": f"Part {turn} of the story: the ferry left without its captain."})
    return chat


def chat_turns(llm, turns):
    """The result of each turn of a chat. Replies are fixed, as random tokens would not survive being text."""
    chat = []
    for turn in range(turns):
        yield llm.chat(next_turn(chat, turn), params_for(turn))[0]
        chat.append({"role": "assistant", "content": "Go on."})


@pytest.mark.parametrize("windows", [[64, 0], [64, 160]])
def test_a_long_chat_reuses_its_previous_turn_under_mixed_windows(tiny_folder, windows):
    with LLM(tiny_folder, attention_window=windows) as llm:
        *_, previous, last = results = list(chat_turns(llm, 10))
    assert len(previous.prompt_token_ids) > 4 * min(filter(None, windows))
    assert last.num_cached_tokens >= len(previous.prompt_token_ids) - BLOCK_TOKENS
    with LLM(tiny_folder, attention_window=windows, prefix_caching=False) as llm:
        assert [answer_of(result) for result in chat_turns(llm, 10)] == [answer_of(r) for r in results]


def test_a_chat_with_sinks_outruns_the_trained_context_in_fixed_memory(tmp_path, smol_folder):
    trained, blocks = 128, 6
    save_random_llama(tmp_path, tokenizer_from=smol_folder, vocab_size=49152, max_position_embeddings=trained)
    window = {"attention_window": 64, "sink_tokens": 4}
    with LLM(tmp_path, **window, kv_cache_tokens=blocks * BLOCK_TOKENS, max_step_tokens=32) as llm:
        *_, last = chat_turns(llm, 20)
        [long_reply] = ask(llm, [last.prompt_token_ids], max_tokens=2 * blocks * BLOCK_TOKENS)
        stats = llm.cache_stats()
    assert len(last.prompt_token_ids) > 4 * trained and last.num_cached_tokens > 3 * trained
    assert len(long_reply[0]) == 2 * blocks * BLOCK_TOKENS
    assert (stats.total_blocks, stats.held_blocks, stats.preemptions) == (blocks, 0, 0)
    with LLM(tmp_path, **window, prefix_caching=False) as roomy:
        assert answer_of(roomy.generate(last.prompt_token_ids, params_for(19))[0]) == answer_of(last)
        assert ask(roomy, [last.prompt_token_ids], max_tokens=len(long_reply[0])) == [long_reply]


@pytest.mark.parametrize("kv_dtype", ["fp16", "int16", "int8", "fp8", "int4"])
def test_windows_keep_the_answer_through_batching_and_preemption(tiny_folder, kv_dtype):
    options = {"attention_window": [0, 40], "sink_tokens": 3, "kv_dtype": kv_dtype}
    prompts = [random_prompt(length, seed=length) for length in (20, 45, 60, 90)]
    with LLM(tiny_folder, **options, prefix_caching=False) as llm:
        expected = ask_in_turn(llm, prompts, max_tokens=70)
    with LLM(tiny_folder, **options, kv_cache_tokens=8 * BLOCK_TOKENS, max_step_tokens=13) as llm:
        assert ask(llm, prompts, max_tokens=70) == expected
        assert llm.cache_stats().preemptions > 0


@pytest.mark.parametrize("window", [33, 64])
def test_a_sliding_window_matches_mistral(tiny_folder, window):
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    with LLM(tiny_folder, quantization="none", attention_window=window, max_step_tokens=50) as llm:
        [result] = llm.generate(random_prompt(140), params)
    ids = result.prompt_token_ids + result.outputs[0].token_ids

    def difference_at(sliding_window):
        mistral = load_oracle(tiny_folder, transformers.MistralForCausalLM, sliding_window=sliding_window)
        expected = oracle_logprobs(mistral, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
        return np.abs(expected - (result.prompt_logprobs[1:] + result.outputs[0].logprobs)).max()

    assert difference_at(window) < TOLERANCE
    assert difference_at(window + 1) > 10 * TOLERANCE
