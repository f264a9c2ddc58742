"""With every drafter, each answer is that of plain decoding, bit for bit, and drafts really are accepted."""

import random
from dataclasses import replace

import pytest
from speculation.drafts import alphabet_ids
from support.random_adapters import save_peft_adapter

from fleetwing import LLM, SamplingParams
from fleetwing.sources.vocab_map import write_vocab_map
from fleetwing.speculation.drafters.model import DraftModel

GREEDY = SamplingParams(max_tokens=48, temperature=0, logprobs=2)
SAMPLED = replace(GREEDY, temperature=2.5, top_k=8, seed=5)
SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "array", "items": {"type": "integer"}} for name in ("first list", "second")
    },
    "required": ["first list", "second"],
}
REQUESTS = {
    "greedy": GREEDY,
    "sampled": SAMPLED,
    "no scores": replace(SAMPLED, logprobs=None),
    "choices": replace(SAMPLED, n=3),
    "adapter": replace(SAMPLED, adapter="tuned"),
    "penalties": replace(SAMPLED, frequency_penalty=0.05, presence_penalty=0.3, repetition_penalty=1.2),
    "schema": replace(SAMPLED, json_schema=SCHEMA),
    "regex": replace(SAMPLED, regex=r"([0-8]{14} then ){3}", logprobs=None),
    "thinking": replace(SAMPLED, thinking_budget=17),
    "stop string": replace(SAMPLED, stop=[a + b for a in "0123" for b in "4567"], min_tokens=36),
    "stop token": replace(SAMPLED, stop_token_ids=[32, 33, 34, 35, 36], min_tokens=36),
    "prompt scores": replace(SAMPLED, prompt_logprobs=1),
}
OTHERS = [replace(GREEDY, beam_width=3, n=2, max_tokens=12), replace(SAMPLED, speculate=False)]


@pytest.fixture(scope="module")
def common(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapter")
    save_peft_adapter(base, folder)
    return {"adapters": {"tuned": folder}, "thinking_tags": "<r>,</r>"}


def prompt_for(name, length=30):
    text = "".join(random.Random(name).choices("0123456789", k=length))
    return text + "<r>" * (name == "thinking")


def answers(results):
    assert [result.error for result in results] == [None] * len(results)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def ask_all(llm):
    return llm.generate([*map(prompt_for, REQUESTS), "12", "34"], [*REQUESTS.values(), *OTHERS])


@pytest.fixture(scope="module")
def plain(base, common):
    with LLM(base, speculation="off", **common) as llm:
        results = ask_all(llm)
    by_name = dict(zip(REQUESTS, results, strict=False))
    assert all(by_name[name].outputs[0].finish_reason == "stop" for name in ("stop string", "stop token"))
    assert len(by_name["thinking"].outputs[0].reasoning) == 17
    return results


def test_each_kind_of_request_alone(base, common, drafting, plain, moves):
    with LLM(base, **common, **drafting) as llm:
        for (name, params), expected in zip(REQUESTS.items(), plain, strict=False):
            moves.clear()
            [result] = llm.generate(prompt_for(name), params)
            assert answers([result]) == answers([expected]), name
            assert result.metrics.tokens_per_step > expected.metrics.tokens_per_step, name
            assert moves, name


def test_in_one_batch_with_requests_that_do_not_speculate(base, common, drafting, plain):
    with LLM(base, **common, **drafting) as llm:
        results = ask_all(llm)
        assert llm.cache_stats().held_blocks == 0
    assert answers(results) == answers(plain)
    assert results[0].metrics.tokens_per_step > 1
    assert results[-1].metrics.tokens_per_step == 1


@pytest.mark.parametrize("tight", [{"kv_cache_tokens": 256}, {"max_step_tokens": 9}, {"max_step_tokens": 1}])
def test_with_little_room(base, common, drafting, plain, tight):
    with LLM(base, **common, **drafting, **tight) as llm:
        assert answers(ask_all(llm)) == answers(plain)
        stats = llm.cache_stats()
    assert stats.held_blocks == 0
    assert stats.preemptions or "kv_cache_tokens" not in tight


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_window": 40, "sink_tokens": 4, "kv_dtype": "int4"},
        {"attention_window": [33, 0], "kv_dtype": "int8", "quantization": "int4"},
        {"max_model_len": 200, "kv_cache_tokens": 200, "admission": "reserve", "quantization": "none"},
        {"vocab_map": True, "prefix_caching": False},
    ],
)
def test_with_windows_other_formats_and_a_full_context(tmp_path, base, drafting, settings, moves):
    if "vocab_map" in settings:
        (tmp_path / "map").write_bytes(write_vocab_map(alphabet_ids(base)[1:]))
        settings = settings | {"vocab_map": tmp_path / "map"}
    prompts, params = [prompt_for("a", 120), prompt_for("b", 7)], replace(SAMPLED, max_tokens=100)
    with LLM(base, speculation="off", **settings) as one, LLM(base, **drafting, **settings) as other:
        assert answers(other.generate(prompts, params)) == answers(one.generate(prompts, params))
    assert moves


def test_only_accepted_tokens_are_published(base, drafting):
    """The next turn reuses all that the last one wrote, and gets what a cold engine would."""
    with LLM(base, **drafting, cache_event_capacity=99) as llm, LLM(base, speculation="off") as cold:
        [first] = llm.generate(prompt_for("turn"), replace(SAMPLED, max_tokens=70))
        tokens = first.prompt_token_ids + first.outputs[0].token_ids
        blocks = [block for event in llm.cache_events(0) for block in getattr(event, "blocks", ())]
        assert [token for block in blocks for token in getattr(block, "tokens", ())] == tokens[:-1]
        [second] = llm.generate([tokens], SAMPLED)
        assert second.num_cached_tokens == len(tokens) - 1
        assert answers([second]) == answers(cold.generate([tokens], SAMPLED))


def test_the_default_on_a_real_model(smol_folder):
    text = "Repeat after me: the quick brown fox jumps over the lazy dog, and then it goes back to sleep."
    chats, params = [[{"role": "user", "content": text}]] * 2, [GREEDY, replace(SAMPLED, temperature=0.3)]
    with LLM(smol_folder) as llm:
        drafted = llm.chat(chats, params)
        assert answers(drafted) == answers(llm.chat(chats, [replace(p, speculate=False) for p in params]))
    assert drafted[0].metrics.tokens_per_step > 1


@pytest.mark.parametrize("how", ["cancelled", "error"])
def test_a_request_that_ends_among_accepted_drafts_leaves_the_others_alone(base, drafting, how):
    with LLM(base, **drafting) as llm:
        expected, runtime = llm.generate("12345", replace(SAMPLED, speculate=False)), llm._runtime
        for length in range(20, 28):
            processors, seen = [runtime.prepare("12345", SAMPLED) for _ in range(2)], []

            def watch(delta, processor=processors[0], seen=seen, length=length):
                seen += delta.token_ids
                if len(seen) == length and delta.token_ids:
                    runtime.cancel([processor]) if how == "cancelled" else 1 / 0

            processors[0].on_delta = watch
            runtime.submit(processors)
            [cut] = processors[0].future.result().outputs
            assert cut.finish_reason == how
            assert cut.token_ids == expected[0].outputs[0].token_ids[: len(cut.token_ids)]
            assert answers([processors[1].future.result()]) == answers(expected)
        assert llm.cache_stats().held_blocks == 0


def test_a_draft_reads_a_shared_prompt_once(base, small, monkeypatch):
    rows, run = [], DraftModel._run
    monkeypatch.setattr(
        DraftModel, "_run", lambda *call: rows.extend(len(part.tokens) for part in call[1]) or run(*call)
    )
    with LLM(base, draft_model=small, draft_steps=1) as llm:
        llm.generate(prompt_for("long", 600), replace(SAMPLED, n=8, max_tokens=3))
    assert 600 < sum(rows) < 600 + 8 * 32


def test_a_draft_fits_wherever_its_base_model_does(base, drafting, caplog):
    with LLM(base, attention_window=64, max_step_tokens=16, kv_cache_tokens=160, **drafting) as llm:
        [result] = llm.generate(prompt_for("long", 300), SAMPLED)
    assert result.metrics.tokens_per_step > 1
    assert caplog.text.count("1 x 24 tokens need max_step_tokens=24 or more") == 1
