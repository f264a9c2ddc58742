"""Whatever runs beside it and however it is served, a request gets what it would alone on a plain engine.

FLEETWING_WORKLOADS sets how many workloads are drawn.
"""

import itertools
import json
import os
import random
import re
from collections import Counter, defaultdict
from dataclasses import replace

import jsonschema
import pytest
from backends.probe import KV_TYPES
from promises.workloads import PATTERN, SCHEMA, Kit, draw_formats, draw_machinery, draw_requests

from fleetwing import LLM

WORKLOADS = int(os.environ.get("FLEETWING_WORKLOADS", "20"))
REQUESTS = 20
# Two features of one request. Each pair must have engaged together.
PER_REQUEST = [
    ("adapter",),
    ("image",),
    ("n", "best_of", "beams"),
    ("schema", "regex"),
    ("budget",),
    ("stop string", "stop token"),
    ("cached",),
    ("speculated",),
]
CACHE_COUNTERS = ("preemptions", "evictions", "secondary_hits", "disk_hits")
PER_ENGINE = ("cancelled", "batched", "attention_window", "sink_tokens", *KV_TYPES)


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return [Kit(tmp_path_factory.mktemp("kit"), three_axes) for three_axes in (False, True)]


def ask(llm, request, **changes):
    params = replace(request.params, **changes)
    return llm.chat(request.messages, params, **request.options)[0]


def serve(llm, requests):
    """Requests come and go between steps, so a seed repeats whatever the machine's speed."""
    runtime, plan, clock = llm._runtime, defaultdict(list), itertools.count()
    processors = [runtime.prepare_chat(r.messages, r.params, **r.options) for r in requests]
    for request, processor in zip(requests, processors, strict=True):
        plan[request.arrives].append((runtime.submit, processor))
        if request.cancelled_after is not None:
            plan[request.arrives + request.cancelled_after].append((runtime.cancel, processor))

    def tick():
        for action, processor in plan.pop(next(clock), ()):
            action([processor])

    def step(step):
        tick()
        return runtime.engine.runner.step(step)

    with runtime.engine.steps_through(step):
        while not all(processor.future.done() for processor in processors):
            running = [
                processor
                for processor in processors
                if processor.request_id is not None and not processor.future.done()
            ]
            running[0].future.result(timeout=120) if running else tick()
    return [processor.future.result() for processor in processors]


def assert_same(result, alone):
    assert (result.outputs, result.error) == (alone.outputs, None)
    assert result.prompt_logprobs == alone.prompt_logprobs
    assert result.prompt_top_logprobs == alone.prompt_top_logprobs


def assert_cut_short(request, result, alone):
    assert (request.cancelled_after is not None, result.error) == (True, None)
    if request.features & {"best_of", "beams"}:
        assert {output.finish_reason for output in result.outputs} == {"cancelled"}
        return
    for output, whole in zip(result.outputs, alone.outputs, strict=True):
        assert output.token_ids == whole.token_ids[: len(output.token_ids)]
        assert output.finish_reason == "cancelled" or output == whole


def engaged(request, result, alone, plain):
    """The features that left a mark on the result."""
    outputs, first = result.outputs, result.outputs[0]
    ended = first.finish_reason == "stop" and first.stop_reason is None
    if ended and "schema" in request.features:
        jsonschema.validate(json.loads(first.text), SCHEMA)
    if ended and "regex" in request.features:
        assert re.fullmatch(PATTERN, first.text)
    marks = {
        "adapter": lambda: ask(plain, request, adapter=None).outputs != outputs,
        "image": lambda: ask(plain, _with_other_images(request)).outputs != outputs,
        "budget": lambda: first.reasoning and first.text,
        "schema": lambda: first.text.startswith("{"),
        "regex": lambda: " then" in first.text,
        "stop string": lambda: any(isinstance(output.stop_reason, str) for output in outputs),
        "stop token": lambda: any(isinstance(output.stop_reason, int) for output in outputs),
    }
    marks |= dict.fromkeys(("n", "best_of", "beams"), lambda: outputs[0].token_ids != outputs[-1].token_ids)
    found = {name for name in request.features & marks.keys() if marks[name]()}
    if result.num_cached_tokens:
        found.add("cached")
    if result.metrics.tokens_per_step > alone.metrics.tokens_per_step:
        found.add("speculated")
    return found


def _with_other_images(request):
    def flipped(part):
        return part | {"image": part["image"].rotate(180)} if "image" in part else part

    messages = [message | {"content": list(map(flipped, message["content"]))} for message in request.messages]
    return replace(request, messages=messages)


def checked(request, result, alone, plain, options):
    """What engaged in a result, having asserted that it is as on the plain engine."""
    if any(output.finish_reason == "cancelled" for output in result.outputs):
        assert_cut_short(request, result, alone)
        return ["cancelled"]
    assert_same(result, alone)
    features = sorted(engaged(request, result, alone, plain))
    found = [options["kv_dtype"], *features, *itertools.combinations(features, 2)]
    found += [options["speculation"]] * ("speculated" in features)
    found += ["batched"] * (result.metrics.mean_batch_size > 2)
    if len(result.prompt_token_ids) > 100:
        found += filter(options.get, ("attention_window", "sink_tokens"))
    return found


def run_workload(seed, kits, folder, seen):
    rng, kit = random.Random(seed), kits[seed % len(kits)]
    drafter = kit.drafters[seed % len(kit.drafters)]
    formats, requests = draw_formats(rng, kit), draw_requests(rng, kit, REQUESTS)
    if formats["kv_dtype"] == "int8" and seed % 3 == 0:  # Their blocks are of one size, so they share a draw.
        formats["kv_dtype"] = "fp8"
    machinery = draw_machinery(rng, kit, drafter, folder)
    with LLM(kit.model, threads=1, prefix_caching=False, speculation="off", **formats) as plain:
        # The second engine finds on disk what the first one left.
        for share in (requests[: 2 * REQUESTS // 3], requests[REQUESTS // 3 :]):
            with LLM(kit.model, **formats, **machinery) as llm:
                results, stats = serve(llm, share), llm.cache_stats()
            assert stats.held_blocks == 0
            seen.update({name: getattr(stats, name) for name in CACHE_COUNTERS})
            for request, result in zip(share, results, strict=True):
                seen.update(checked(request, result, ask(plain, request), plain, formats | machinery))


def run_workloads(seeds, kits, folder):
    """Gives how often each feature, and each pair of one request's features, engaged."""
    seen = Counter()
    for seed in seeds:
        try:
            run_workload(seed, kits, folder / str(seed), seen)
        except Exception as error:
            error.add_note(f"In the workload of seed {seed}")
            raise
    return seen


def test_every_feature_works_with_every_other(kits, tmp_path):
    seen = run_workloads(range(WORKLOADS), kits, tmp_path)
    pairs = {
        tuple(sorted(pair))
        for groups in itertools.combinations(PER_REQUEST, 2)
        for pair in itertools.product(*groups)
    }
    pairs.remove(("beams", "speculated"))
    wanted = {*CACHE_COUNTERS, *PER_ENGINE, "lookup", "draft", "eagle", *pairs}
    assert sorted(str(name) for name in wanted if not seen[name]) == []
