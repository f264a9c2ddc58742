"""One engine goes on from where another stopped: with its blocks, with its tokens, or with both."""

from contextlib import closing
from dataclasses import replace

import pytest
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing import SamplingParams
from fleetwing.cache.tiers.transfer import KVTransferRefused
from fleetwing.config import EngineConfig
from fleetwing.frontend.encoder_decoder import EncoderDecoderPrompt
from fleetwing.frontend.runtime import Runtime

SAMPLED = SamplingParams(max_tokens=12, temperature=1.0, seed=3, n=2, presence_penalty=1.0, ignore_eos=True)


@pytest.fixture
def open_runtime(tiny_folder):
    opened = []

    def open(**options):
        opened.append(Runtime(tiny_folder, EngineConfig.resolve(threads=1, max_model_len=256, **options)))
        return opened[-1]

    yield open
    for runtime in opened:
        runtime.close()


def prompt_of(length):
    return [length + 7 * index for index in range(length)]


def run(runtime, prompt, pinning=False, params=SAMPLED, **changes):
    processor = runtime.prepare(prompt, params)
    [id] = runtime.engine.submit([(replace(processor.request, **changes), processor)], pinning=pinning)
    return id, processor.future.result(60)


def tokens(result):
    return [output.token_ids for output in result.outputs]


def shipped(source, prompt, skip=0):
    id, first = run(source, prompt, pinning=True, max_tokens=1)
    assert source.engine.cache_stats().held_blocks > 0
    kv_transfer = source.engine.export(id, skip)
    assert source.engine.cache_stats().held_blocks == 0
    assert source.engine.export(id) is None
    return {"kv_transfer": kv_transfer, "given": tokens(first)}


@pytest.mark.parametrize(
    "options",
    [
        {"kv_dtype": "int4"},
        {"kv_dtype": "fp8"},
        {"prefix_caching": False},
        {"attention_window": [40, None], "sink_tokens": 4, "admission": "reserve"},
        {"attention_window": 36, "prefix_caching": False, "max_step_tokens": 16},
    ],
    ids=str,
)
def test_shipped_blocks_are_a_hit_at_every_length(open_runtime, options):
    source, target = open_runtime(**options), open_runtime(**options)
    # Around a block's edge, and around the length at which a window passes a block.
    for length in (1, 2, 32, 33, 34, 66, 67, 68, 98, 99, 100, 131):
        prompt = prompt_of(length)
        _, result = run(target, prompt, **shipped(source, prompt))
        assert result.num_cached_tokens == length - 1
        assert tokens(result) == tokens(run(source, prompt)[1])
    assert target.engine.cache_stats().held_blocks == 0


def test_a_transfer_holds_a_whole_source_and_the_window_of_its_answer(tmp_path):
    from models.checkpoints import save_t5

    save_t5(tmp_path, vocab_size=VOCAB_SIZE)
    save_tokenizer(tmp_path, "smolvlm")
    prompt = EncoderDecoderPrompt(list(range(70)), begun=list(range(100)))
    options = {"threads": 1, "quantization": "none", "attention_window": 12, "sink_tokens": 2}
    with (
        closing(Runtime(tmp_path, EngineConfig.resolve(**options))) as source,
        closing(Runtime(tmp_path, EngineConfig.resolve(**options))) as target,
    ):
        begun = shipped(source, prompt)
        assert begun["kv_transfer"].indices == [[0, 1, 2, 5]]
        _, result = run(target, prompt, **begun)
        assert (result.num_cached_tokens, tokens(result)) == (170, tokens(run(source, prompt)[1]))


def test_skipped_blocks_come_from_the_receiver_or_are_computed(open_runtime):
    source, warm, cold, prompt = open_runtime(), open_runtime(), open_runtime(), prompt_of(100)
    run(warm, prompt[:70])
    for target, cached in ((warm, 99), (cold, 0)):
        begun = shipped(source, prompt, skip=2)
        assert begun["kv_transfer"].indices == [[2, 3]]
        _, result = run(target, prompt, **begun)
        assert (result.num_cached_tokens, tokens(result)) == (cached, tokens(run(source, prompt)[1]))


def test_blocks_that_do_not_belong_are_refused(open_runtime):
    source, other, prompt = open_runtime(), open_runtime(kv_dtype="int8"), prompt_of(40)
    begun = shipped(source, prompt)
    with pytest.raises(KVTransferRefused, match="formats"):
        run(other, prompt, **begun)
    with pytest.raises(KVTransferRefused, match="salt"):
        run(source, prompt, cache_salt="other", **begun)
    begun["kv_transfer"].data[0] = begun["kv_transfer"].data[0][:, 1:]
    with pytest.raises(KVTransferRefused, match="size"):
        run(source, prompt, **begun)


@pytest.mark.parametrize(
    "params",
    [SAMPLED, replace(SAMPLED, max_tokens=24, regex=r'\{"name": "[a-z]{9}", "age": \d\}', ignore_eos=False)],
)
def test_a_request_resumes_from_any_token_in_one_step(open_runtime, params):
    runtime, prompt = open_runtime(speculation="off"), prompt_of(20)
    whole = tokens(run(runtime, prompt, params=params)[1])
    for cut in range(len(whole[0]) + 1):
        assert (
            tokens(run(runtime, prompt, params=params, given=[whole[0][:cut], whole[1][: cut // 2]])[1])
            == whole
        )
    before = runtime.engine.status().steps
    run(runtime, prompt, params=params, given=[answer[:-1] for answer in whole])
    assert runtime.engine.status().steps - before <= 2
