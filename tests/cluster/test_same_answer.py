"""Whichever replicas a request passes through, and wherever one dies, it gets one engine's answer."""

from contextlib import closing
from dataclasses import replace

import pytest
from cluster.local_replicas import answer_of, start, wait_until
from cluster.requests_of_every_kind import BEAMS, REQUESTS, SAMPLED, STORY
from speculation.drafts import alphabet_ids, save_narrow_llama, save_random_head
from support.pictures import turn, url_part
from support.random_vision_models import (
    random_image,
    save_random_gemma3,
    save_random_phi4,
    save_random_qwen_vl,
    save_random_smolvlm,
)

from fleetwing.cluster import client
from fleetwing.cluster.router import block_hashes
from fleetwing.config import EngineConfig
from fleetwing.frontend.runtime import Runtime
from fleetwing.sources import open_source

SPLIT = {"prefill_replicas": 1, "decode_replicas": 1}
LONG = replace(SAMPLED, ignore_eos=True)


@pytest.fixture(scope="module")
def expected(one_engine):
    answers = {name: answer_of(start(one_engine, *asked[:2], **asked[2])) for name, asked in REQUESTS.items()}
    assert not any(error for error, *_ in answers.values())
    return answers


def start_all(cluster):
    return {name: start(cluster.driver, *asked[:2], **asked[2]) for name, asked in REQUESTS.items()}


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        ({"replicas": 2}, {}),
        (SPLIT, {"draft_top_k": 2, "draft_steps": 3, "draft_tree_size": 6}),
        (SPLIT, {"prefix_caching": False, "kv_cache_tokens": 512}),
        ({"flexible_replicas": 2, "prefill_replicas": 1, "router": "round-robin"}, {}),
    ],
    ids=["replicas", "split with speculation", "split with a small cache and no reuse", "flexible"],
)
def test_every_kind_of_request_at_once(open_cluster, expected, settings, more):
    cluster = open_cluster(settings, **more)
    processors = start_all(cluster)
    for name, processor in processors.items():
        assert answer_of(processor) == expected[name], name
    assert cluster.stats.hand_offs["recomputed"] == 0
    assert cluster.stats.hand_offs["pulled"] == (0 if "replicas" in settings else len(REQUESTS))
    if more.get("prefix_caching") is False:  # Then all that the decoder reuses is what it pulled.
        shipped = sum(len(processor.request.prompt) - 1 for processor in processors.values())
        assert cluster.engine("decode-0").cache_stats().reused_tokens == shipped
    cluster.wait_until_nothing_is_held()


@pytest.mark.parametrize(
    ("settings", "victim", "cuts"),
    [
        ({"replicas": 1}, "replica-0", (1, 2, 5, 11)),
        (SPLIT, "prefill-0", (0, 1)),
        (SPLIT, "decode-0", (0, 4)),
    ],
)
def test_a_replica_dies_at_any_event(open_cluster, expected, monkeypatch, settings, victim, cuts):
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0)
    cluster = open_cluster(settings)
    handle = cluster.handles[victim]
    for name, (source, params, options) in REQUESTS.items():
        for cut in [0] if params.searches_beams else cuts:  # A search's answer comes in one report.
            handle.events_left = cut
            processor = start(cluster.driver, source, params, **options)
            wait_until(lambda processor=processor: handle.is_cut or processor.future.done())
            handle.is_cut, handle.events_left = False, None
            assert answer_of(processor) == expected[name], (name, cut)
            cluster.wait_until_all_are_up()
    assert cluster.stats.resumed >= (len(REQUESTS) - 2) * (len(cuts) - 1) + 2
    cluster.wait_until_nothing_is_held()


def test_a_request_with_no_seed_keeps_the_one_that_it_drew(open_cluster, one_engine):
    cluster = open_cluster({"replicas": 2})
    cluster.handles["replica-0"].events_left = 5
    processor = start(cluster.driver, STORY, replace(SAMPLED, seed=None))
    assert answer_of(processor) == answer_of(
        start(one_engine, STORY, replace(SAMPLED, seed=processor.request.seed))
    )
    assert cluster.stats.resumed == 1


def test_windows_with_sinks(open_cluster, tiny_folder):
    windows = {"attention_window": "40,0", "sink_tokens": 4, "max_model_len": 512}
    cluster = open_cluster(SPLIT, **windows)
    with closing(Runtime(tiny_folder, EngineConfig.resolve(threads=1, **windows))) as alone:
        assert answer_of(start(cluster.driver, STORY * 2, SAMPLED)) == answer_of(
            start(alone, STORY * 2, SAMPLED)
        )
    assert cluster.engine("decode-0").profile()["prefill"]["reused_tokens"] > 150


def hands_off_alike(open_cluster, folder, requests, **options):
    """Also when the decoder dies, and the prefill replica has to finish."""
    cluster = open_cluster(SPLIT, folder, **options)
    with closing(
        Runtime(
            folder,
            EngineConfig.resolve(
                threads=1, **options | {"speculation": "off", "draft_model": None, "draft_steps": None}
            ),
        )
    ) as alone:
        for source, params in requests:
            assert answer_of(start(cluster.driver, source, params)) == answer_of(start(alone, source, params))
        assert cluster.stats.hand_offs == {"pulled": len(requests), "recomputed": 0}
        source, params = requests[0]
        cluster.handles["decode-0"].events_left = 4
        assert answer_of(start(cluster.driver, source, params)) == answer_of(start(alone, source, params))
    assert cluster.stats.resumed == 1
    return cluster


@pytest.mark.parametrize(
    "save", [save_random_smolvlm, save_random_qwen_vl, save_random_gemma3, save_random_phi4]
)
def test_images_are_encoded_on_the_prefill_side_only(open_cluster, tmp_path, save):
    chats = [[turn("Look: ", url_part(random_image(200, 150, seed)), "What is it?")] for seed in (0, 1)]
    requests = [(chats[0], LONG), (chats[1], LONG), (chats[1], BEAMS)]
    cluster = hands_off_alike(open_cluster, save(tmp_path), requests)
    assert not encoded_by(cluster, "decode-0") and encoded_by(cluster, "prefill-0")
    # The router names an image's blocks as the caches do.
    request = cluster.driver.prepare_chat(chats[1], LONG).request
    assert block_hashes(request) and set(block_hashes(request)) <= cluster.driver.engine.replicas[0].cached


def test_t5_hands_over_its_source(open_cluster):
    requests = [("Translate to German: " + STORY, LONG), ("Name a colour.", BEAMS)]
    cluster = hands_off_alike(
        open_cluster, open_source("google/flan-t5-small").path, requests, quantization="none"
    )
    assert not encoded_by(cluster, "decode-0") and encoded_by(cluster, "prefill-0")


def encoded_by(cluster, name):
    return len(cluster.engine(name)._core.encoder._outputs._entries)


@pytest.mark.parametrize("kind", ["draft", "eagle"])
def test_the_decoder_drafts_from_blocks_that_it_pulled(open_cluster, tmp_path, smol_folder, kind):
    base = save_narrow_llama(tmp_path / "base", smol_folder, num_hidden_layers=6)
    draft = base if kind == "draft" else save_random_head(tmp_path / "head", base, alphabet_ids(base))
    options = {"speculation": kind, "draft_model": draft, "draft_steps": 3, "max_model_len": 256}
    cluster = hands_off_alike(open_cluster, base, [(STORY, replace(LONG, max_tokens=30))], **options)
    assert cluster.engine("decode-0")._recorder.profile.accepted_tokens > 0
