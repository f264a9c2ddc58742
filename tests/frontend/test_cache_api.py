from dataclasses import replace

import pytest

from fleetwing import LLM, Retention, RetentionRange, SamplingParams

ONE = SamplingParams(max_tokens=1)
SYSTEM = {"role": "system", "content": "Answer in rhyme, and keep it short. " * 6}
USER = {"role": "user", "content": "What is rain?"}
ASSISTANT = {"role": "assistant", "content": "It falls again."}
# As in Gemma's, a system message shows only as the start of the first user turn.
FOLDS_SYSTEM = (
    "{% for m in messages[1:] %}<{{ m.role }}>{% if loop.first %}{{ messages[0].content }}{% endif %}\n"
    "{{ m.content }}{% endfor %}<assistant>"
)


def flush_cache(llm):
    llm.generate([[token] * 100 for token in range(100, 108)], ONE)


@pytest.mark.parametrize("template", [None, FOLDS_SYSTEM])
def test_pinned_messages_are_a_prefix_of_any_later_chat(tiny_folder, template):
    chat = [SYSTEM, USER, ASSISTANT, {"role": "user", "content": "Why?"}]
    with LLM(tiny_folder, kv_cache_tokens=256, chat_template=template) as llm:
        for length in (1, 2, 3):
            with llm.pin_prefix(chat[:length]) as pin:
                flush_cache(llm)
                [result] = llm.chat(chat, ONE)
                assert result.num_cached_tokens >= pin.num_tokens > 50
            assert llm.cache_stats().held_blocks == pin.num_tokens == 0
        flush_cache(llm)
        assert llm.chat(chat, ONE)[0].num_cached_tokens == 0


def test_a_pin_serves_only_its_salt(llm):
    prefix = list(range(200, 240))
    with llm.pin_prefix(prefix, cache_salt="ours"):
        for salt, cached in (("theirs", 0), (None, 0), ("ours", 40)):
            assert llm.generate([*prefix, 5], replace(ONE, cache_salt=salt))[0].num_cached_tokens == cached


def test_retention_shows_in_the_events(tiny_folder):
    with LLM(tiny_folder, cache_event_capacity=16) as llm:
        assert [event.kind for event in llm.cache_events()] == ["created"]
        assert llm.cache_events() == []
        llm.generate([5] * 40, replace(ONE, retention=Retention(ranges=[RetentionRange(0, None, 80)])))
        stored = llm.cache_events(timeout=60)[0]
    assert (stored.kind, stored.blocks[0].priority) == ("stored", 80)


def test_the_disk_tier_outlives_its_llm(tiny_folder, tmp_path):
    cached = []
    for _ in range(2):
        with LLM(tiny_folder, kv_cache_dir=str(tmp_path / "kv"), kv_disk_size="10MB") as llm:
            cached.append(llm.generate(list(range(5, 70)), ONE)[0].num_cached_tokens)
            assert llm.profile()["prefill"]["reused_tokens"] == cached[-1]
    assert cached == [0, 64]


def test_a_window_with_sinks_runs_past_the_trained_context(tiny_folder):
    with LLM(tiny_folder, attention_window=64, sink_tokens=4, max_model_len=4096) as llm:
        [result] = llm.generate(list(range(2100)), ONE)
    assert (result.error, result.outputs[0].finish_reason) == (None, "length")


def test_a_result_counts_its_own_blocks(tiny_folder):
    prompt, params = list(range(100, 170)), SamplingParams(max_tokens=1)
    with LLM(tiny_folder) as llm:
        cold, warm = (llm.generate([tokens], params)[0].metrics for tokens in (prompt, [*prompt[:64], 7]))
    assert (cold.reused_blocks, cold.missed_blocks, cold.allocated_blocks, cold.new_blocks) == (0, 3, 3, 3)
    assert (warm.reused_blocks, warm.missed_blocks, warm.allocated_blocks, warm.new_blocks) == (2, 1, 1, 1)
