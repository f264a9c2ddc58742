"""Models with recurrent layers on replicas, and cut in three. Ray is left out."""

from contextlib import closing
from dataclasses import replace

import pytest
from cluster.local_cloud import LocalTransport
from cluster.local_replicas import answer_of, start, wait_until
from cluster.requests_of_every_kind import BEAMS, SAMPLED
from cluster.test_edge_cloud import KINDS, PROMPTS, TREE, answers, steps_in
from cluster.test_hand_off import SPLIT, hold_pulls
from models import mamba_hybrids, qwen_hybrids
from support.hybrid_chats import SYSTEM, Computed, save_chatting_qwen
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing import LLM
from fleetwing.cluster.router import block_hashes
from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineRequest
from fleetwing.frontend.runtime import Runtime

OPTIONS = {"quantization": "none", "max_model_len": 512}
PROMPT = list(range(100, 200))
UNADAPTED = [replace(kind, adapter=None) for kind in KINDS]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_chatting_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def alone(qwen):
    config = EngineConfig.resolve(threads=1, speculation="off", prefix_caching=False, **OPTIONS)
    with closing(Runtime(qwen, config)) as runtime:
        yield lambda *request: answer_of(start(runtime, *request))


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_decode_replica_computes_only_the_last_token(open_cluster, qwen, alone, prefix_caching):
    cluster = open_cluster(SPLIT, qwen, prefix_caching=prefix_caching, **OPTIONS)
    computed = Computed(cluster.engine("decode-0"))
    # The second comes again, the third ends with a block, and the last has nothing to send.
    prompts = [PROMPT, PROMPT, PROMPT[:65], PROMPT[:1]]
    for prompt, params in zip(prompts, [SAMPLED, replace(SAMPLED, n=3), BEAMS, SAMPLED], strict=True):
        assert answer_of(start(cluster.driver, prompt, params)) == alone(prompt, params)
        assert min(computed.take()) == len(prompt) - 1
    assert cluster.stats.hand_offs == {"pulled": len(prompts), "recomputed": 0}
    cluster.wait_until_nothing_is_held()


def test_prompts_wait_for_states_to_pin(open_cluster, qwen, alone):
    cluster = open_cluster(SPLIT, qwen, kv_cache_states=4, **OPTIONS)
    computed, (waiting, released) = Computed(cluster.engine("decode-0")), hold_pulls(cluster)
    chats = [
        [SYSTEM | {"content": f"{n} {SYSTEM['content']}"}, {"role": "user", "content": "Why?"}]
        for n in range(6)
    ]
    params = replace(SAMPLED, max_tokens=3, ignore_eos=True)
    processors = [start(cluster.driver, chat, params) for chat in chats]
    assert waiting.wait(60)
    wait_until(lambda: sum(bool(each.deltas) for each in processors) == 2)
    released.set()
    assert [*map(answer_of, processors)] == [alone(chat, params) for chat in chats]
    assert cluster.stats.hand_offs == {"pulled": len(chats), "recomputed": 0}
    assert min(computed.take()) == len(processors[0].request.prompt) - 1
    cluster.wait_until_nothing_is_held()


def test_a_hand_off_without_its_state_is_counted_as_recomputed(open_cluster, qwen, alone, caplog):
    cluster = open_cluster(SPLIT, qwen, kv_cache_states=1, **OPTIONS)
    assert answer_of(start(cluster.driver, PROMPT, SAMPLED)) == alone(PROMPT, SAMPLED)
    assert cluster.stats.hand_offs == {"pulled": 0, "recomputed": 1}
    assert "no recurrent state to spare" in caplog.text
    cluster.wait_until_nothing_is_held()


def test_a_replica_takes_snapshots_where_the_driver_says(open_cluster, qwen):
    cluster = open_cluster({"replicas": 1}, qwen, **OPTIONS)
    processor = cluster.driver.prepare(PROMPT, SAMPLED)
    processor.request = replace(processor.request, boundaries=(41,))
    cluster.driver.submit([processor])
    processor.future.result(60)
    assert start(cluster.driver, [*PROMPT[:50], 5], SAMPLED).future.result(60).num_cached_tokens == 41


def test_the_router_counts_on_keys_and_values_only_up_to_a_snapshot(open_cluster, qwen):
    cluster = open_cluster({"replicas": 1}, qwen, kv_cache_states=3, **OPTIONS)
    [replica], params = cluster.driver.engine.replicas, replace(SAMPLED, max_tokens=1)
    longer, parted = (
        block_hashes(EngineRequest(prompt=[*PROMPT[:n], 5, 5], max_tokens=1)) for n in (100, 70)
    )
    start(cluster.driver, PROMPT, params).future.result(60)
    wait_until(lambda: replica.reusable_blocks(longer) == 3)
    assert (replica.cached_blocks(parted), replica.reusable_blocks(parted)) == (2, 0)
    for token in range(5, 8):  # These evict the snapshots, and no KV block.
        start(cluster.driver, [token] * 20, params).future.result(60)
    wait_until(lambda: replica.reusable_blocks(longer) == 0)
    assert replica.cached_blocks(longer) == 3


@pytest.fixture
def transport(monkeypatch):
    made = LocalTransport()
    monkeypatch.setattr("fleetwing.backends.split.runner.open_transport", lambda *_: made)
    return made


def save(folder, variant):
    family = qwen_hybrids if variant in qwen_hybrids.VARIANTS else mamba_hybrids
    family.save(folder, variant, vocab_size=VOCAB_SIZE)
    save_tokenizer(folder, "smolvlm")
    return folder


@pytest.mark.parametrize(
    ("variant", "first", "last"),
    [("Qwen3.5", 1, 1), ("LFM2", 1, 1), ("Nemotron-H", 1, 3), ("Nemotron-H", 3, 1)],
    ids=["both kinds in the cloud", "only attention", "no cache", "only a state"],
)
def test_a_split_model_answers_as_the_whole_one(tmp_path, transport, variant, first, last):
    folder, split = save(tmp_path, variant), {"edge_first_layers": first, "edge_last_layers": last}
    digits = [replace(kind, logit_bias=dict.fromkeys(range(20, 23), 15)) for kind in UNADAPTED]
    with LLM(folder, threads=1, speculation="off", prefix_caching=False) as whole:
        expected = answers(whole.generate(PROMPTS, digits))
    options = {"speculation": "lookup", **TREE, "kv_cache_states": 16, "max_step_tokens": 48}
    with LLM(folder, threads=1, **split, **options) as llm:
        for _ in range(2):
            assert answers(results := llm.generate(PROMPTS, digits)) == expected
        assert any(result.num_cached_tokens for result in results)
        assert any(result.metrics.tokens_per_step > 1 for result in results)
        assert llm.cache_stats().held_blocks == 0
    has_state = bool(transport.cloud._runner.program.recurrent_ops)
    assert any(b'"replay"' in message for message in transport.sent) == has_state
    assert any(any(step.snapshots) for step in steps_in(transport)) == has_state


def test_requests_and_snapshots_on_disk_outlive_the_cloud(qwen, transport, tmp_path):
    with LLM(qwen, threads=1, **OPTIONS) as whole:
        expected = answers(whole.generate(PROMPTS, UNADAPTED))
    options = {"speculation": "lookup", **TREE, "kv_cache_states": 9, "kv_cache_dir": tmp_path}
    with LLM(qwen, threads=1, edge_first_layers=1, max_step_tokens=48, **OPTIONS, **options) as llm:
        sent = len(transport.sent)
        transport.before_message = lambda: len(transport.sent) - sent in (4, 40) and transport.restart()
        assert answers(llm.generate(PROMPTS, UNADAPTED)) == expected
        stats = llm.cache_stats()
        assert (transport.restarts, stats.held_blocks, stats.disk_hits > 0) == (2, 0, True)
