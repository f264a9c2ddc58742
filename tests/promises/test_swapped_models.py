"""The mixed workloads of test_every_feature.py, all at once on one server that lacks the room for its models.

Four generate: a dense one that sees, a mixture of experts that also embeds, a hybrid and a GGUF file. An
embedder and a reranker work beside them. FLEETWING_WORKLOADS has so many drawn. Unset, they are drawn until
everything has engaged.
"""

import gc
import itertools
import os
import random
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from gguf_files.conftest import convert  # noqa: F401
from gguf_files.test_features import GGUFKit
from promises.test_every_feature import CACHE_COUNTERS, PER_REQUEST, ask, checked
from promises.test_hybrid_families import HybridKit, of_states  # noqa: F401
from promises.test_other_families import VariantKit
from promises.traffic import Chat, Pooling
from promises.workloads import Kit, draw_formats, draw_machinery, draw_requests
from server.conftest import live_server
from support.gates import wait_until
from support.random_embedders import NORMALIZE, pooling, save_embedder, save_modules, save_reranker

from fleetwing import LLM
from fleetwing.backends.step import BODY
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.ir.ops import Experts
from fleetwing.server import handler
from fleetwing.server.service import Service

WORKLOADS = int(os.environ.get("FLEETWING_WORKLOADS", "0"))
FIRST_SEED, TRIES = 100, 12  # That seed alone is usually enough.
CLIENTS = 16
CROWD = 8  # chats for one model
POOLINGS = 8  # for each model that pools
TASKS = {"experts": "embed", "embedder": "embed", "reranker": "rerank"}


class EmbeddingExpertsKit(VariantKit):
    """Its embeddings share their steps with its chats."""

    drafters = ("lookup", "draft", "off")  # An EAGLE head would leave it unable to embed.

    def __init__(self, folder):
        super().__init__(folder, "Qwen3 MoE")
        save_modules(self.model, pooling("lasttoken"), NORMALIZE)


@pytest.fixture(scope="module")
def kits(tmp_path_factory, convert):  # noqa: F811
    made = {
        "dense": Kit(tmp_path_factory.mktemp("dense")),
        "experts": EmbeddingExpertsKit(tmp_path_factory.mktemp("experts")),
        "hybrid": HybridKit(tmp_path_factory.mktemp("hybrid"), "Nemotron-H"),
        "gguf": GGUFKit(tmp_path_factory.mktemp("gguf"), convert),
    }
    for name, kit in made.items():  # A server's adapters have names of their own.
        kit.adapters = {f"{name}-{adapter}": path for adapter, path in kit.adapters.items()}
    return made


@pytest.fixture(scope="module")
def folders(kits, tmp_path_factory):
    saved = {name: kit.model for name, kit in kits.items()}
    saved["embedder"] = save_embedder(tmp_path_factory.mktemp("embedder"))
    saved["reranker"] = save_reranker(tmp_path_factory.mktemp("reranker"))
    gc.freeze()  # Each swap collects garbage, which need not walk all that pytest has imported.
    yield saved
    gc.unfreeze()


class Witness:
    """Reads the engines' own counters, as each text is pooled and before each model is unloaded."""

    def __init__(self, monkeypatch):
        self.seen, self.held_blocks = Counter(), 0
        self.processors = {}  # by seed
        self.engines = weakref.WeakSet()
        prepare, on_finish = handler.prepare, Service._on_finish

        def prepare_and_keep(runtime, request):
            prepared = _, [self.processors[request.params.seed]] = prepare(runtime, request)
            return prepared

        def note_and_finish(service, future):
            self._note_company(service, service._open[future][1].model, future.result())
            on_finish(service, future)

        monkeypatch.setattr(handler, "prepare", prepare_and_keep)
        monkeypatch.setattr(Service, "_on_finish", note_and_finish)

    def watch(self, loader):
        unload = loader.unload
        loader.unload = lambda model: (self.read(model), unload(model))

    def read(self, model):
        if not model.runtime:
            return
        engine, name = model.runtime.engine, model.name
        self.engines.add(engine)
        stats = engine.cache_stats()
        self.held_blocks += stats.held_blocks
        self.seen.update({counter: getattr(stats, counter) for counter in CACHE_COUNTERS})
        self.seen.update({f"{name} preempted": stats.preemptions, f"{name} came back warm": stats.disk_hits})
        self.seen[f"{name} accepted drafts"] += engine.current_profile().accepted_tokens
        if model.facts.file_format == "gguf" and "stored_as" in model.runtime.settings:
            self.seen["steps on a GGUF file's own bytes"] += engine.status().steps
        body = engine.runner.passes[BODY]
        if ops := [op for op in body.graph.body if isinstance(op, Experts)]:
            scores = body.arrays[ops[-1].scores][:, : ops[-1].count]  # as the last steps left them
            self.seen["rows at different experts"] += len(set(scores[scores.any(axis=1)].argmax(axis=1))) > 1

    def _note_company(self, service, model, result):
        if getattr(result, "pooled", None) is None:
            return
        chats = [
            ticket for handle, ticket in list(service._open.values()) if isinstance(handle, OutputProcessor)
        ]
        for other in {ticket.model for ticket in chats if ticket.runtime.engine.status().running}:
            self.seen[f"{model.name} beside {'its own' if other is model else 'other'} chats"] += 1


def draw_settings(rng, kits, folders, folder):
    """For each model, the settings that may change an answer and those that must not."""
    formats = {name: {"quantization": rng.choice(["none", "int8"])} for name in folders}
    machinery = {name: {"max_batch_size": rng.choice([3, 64]), "max_model_len": 200} for name in folders}
    for name, kit in kits.items():
        formats[name] = draw_formats(rng, kit)
        machinery[name] = draw_machinery(rng, kit, rng.choice(kit.drafters), folder)  # They share the folder.
        del machinery[name]["threads"]  # A server has one pool of them.
    return formats, machinery


def draw_calls(rng, kits):
    """A model's chats come in two crowds, between which it may be unloaded. Pooling comes at any time."""
    crowds, seeds = [], itertools.count()

    def chat(name, request):
        seeded = replace(request, params=replace(request.params, seed=next(seeds)))
        return Chat(name, seeded, prefers_stream=rng.random() < 0.5)

    for name, kit in kits.items():
        requests = draw_requests(rng, kit, CROWD + CROWD // 2)  # Half of a crowd's prompts come again.
        crowds.append([[chat(name, each) for each in part] for part in (requests[:CROWD], requests[-CROWD:])])
    rng.shuffle(crowds)
    calls = [each for visit in zip(*crowds, strict=True) for crowd in visit for each in crowd]
    for name, task in [*TASKS.items()] * POOLINGS:
        call = Pooling.draw(rng, name, task, kits[name].adapters if name in kits else ())
        calls.insert(rng.randrange(len(calls)), call)
    return calls


def draw_memory(rng, models, kits):
    """A budget with room for the embedder, the reranker, and one or two of the others."""
    with live_server(models=models, memory="8GiB") as server:
        shares = {model.name: model.share for model in server.service.catalog.models}
        largest = sorted((shares.pop(name) for name in kits), reverse=True)[: rng.choice([1, 2])]
        return server.service.loader.budget.holding("host", sum(largest) + sum(shares.values())).split()[1]


def unpacked(result):
    """A server keeps tokens and scores in arrays, where `LLM` gives lists."""

    def listed(value, *names):
        given = {name: getattr(value, name) for name in names}
        return replace(value, **{name: list(items) for name, items in given.items() if items is not None})

    outputs = [listed(output, "token_ids", "logprobs", "top_logprobs") for output in result.outputs]
    result = listed(replace(result, outputs=outputs), "prompt_logprobs", "prompt_top_logprobs")
    if result.prompt_top_logprobs:
        result.prompt_top_logprobs[0] = None
    return result


def serve(rng, models, kits, calls, witness):
    with live_server(models=models, memory=draw_memory(rng, models, kits), turn_seconds=(0, 0.05)) as server:
        service = server.service
        witness.watch(service.loader)
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda call: call.send(server), calls))
        wait_until(lambda: not server.uvicorn.server_state.tasks)
        for model in service.catalog.models:
            model.keep_alive = 0
        wait_until(lambda: all(model.state == "unloaded" for model in service.catalog.models))
        answered = partial(server.metric, "http_requests_total", route="/v1/chat/completions")
        assert answered() == answered(status="200") + answered(status="499")
        assert not (service._open or service._preparing or service._replying or service.bodies.held_bytes)
        assert witness.held_blocks == server.metric("model_load_failures_total") == 0
        witness.seen["loads"] += int(server.metric("model_loads_total"))
        witness.seen["waits for a model"] += int(server.metric("model_wait_seconds_count"))
        for name in models:
            witness.seen[f"{name} loaded again"] += server.metric("model_loads_total", model=name) > 1
    # A request that was prepared as its client left was never submitted.
    futures = {seed: each.future for seed, each in witness.processors.items() if each.request_id is not None}
    results = {seed: unpacked(future.result(0)) for seed, future in futures.items()}
    del futures
    witness.processors.clear()
    gc.collect()
    assert not witness.engines, "an engine outlived its model"
    return results


def run_workload(seed, kits, folders, folder, witness):
    rng, seen = random.Random(seed), witness.seen
    formats, machinery = draw_settings(rng, kits, folders, folder)
    models = {name: {"folder": folders[name], **machinery[name], **formats[name]} for name in folders}
    calls = draw_calls(rng, kits)
    results = serve(rng, models, kits, calls, witness)
    for name in models:
        plainly = {"prefix_caching": False, "speculation": "off"} if name in kits else {}
        with LLM(folders[name], threads=1, **plainly, **formats[name]) as plain:
            for call in (call for call in calls if call.model == name):
                if isinstance(call, Pooling):
                    call.assert_same(plain)
                    seen["pooled texts"] += len(call.texts)
                elif result := results.get(call.request.params.seed):
                    call.assert_said(alone := ask(plain, call.request))
                    seen.update(["chats", *checked(call.request, result, alone, plain, models[name])])
                    seen[f"{name} reused a prefix"] += bool(result.num_cached_tokens)
                else:
                    assert call.request.cancelled_after is not None
                    seen["left while waiting"] += 1


def not_engaged(seen, kits):
    wanted = {*CACHE_COUNTERS, *(name for group in PER_REQUEST for name in group), "cancelled", "batched"}
    wanted |= {"left while waiting", "waits for a model", "primary snapshot", "replayed path"}
    wanted |= {
        "rows at different experts",
        "steps on a GGUF file's own bytes",
        "experts beside its own chats",
    }
    wanted |= {"embedder beside other chats", "reranker beside other chats"}
    wanted |= {f"{name} {what}" for name in kits for what in ("loaded again", "reused a prefix")}
    if WORKLOADS:
        wanted |= {"lookup", "draft", "eagle", "disk snapshot", "preempted for a state"}
        for what in ("preempted", "accepted drafts", "came back warm"):
            wanted |= {f"{name} {what}" for name in kits}
    return sorted(name for name in wanted if not seen[name])


def test_every_feature_works_while_models_swap(kits, folders, of_states, tmp_path, monkeypatch, caplog):  # noqa: F811
    witness = Witness(monkeypatch)
    for seed in range(FIRST_SEED, FIRST_SEED + (WORKLOADS or TRIES)):
        try:
            run_workload(seed, kits, folders, tmp_path / str(seed), witness)
            assert not [message for message in caplog.messages if not message.startswith("Trees are cut")]
        except Exception as error:
            error.add_note(f"In the workload of seed {seed}")
            raise
        if not WORKLOADS and not not_engaged(witness.seen + of_states, kits):
            break
    assert not not_engaged(witness.seen + of_states, kits)
