"""Several models in one server. The pool's clock is the tests' own, so no test depends on time."""

import gc
import json
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest
from support.chat_models import save_chat_model
from support.gates import PATIENCE, Gate, wait_until
from support.pictures import file_bytes, turn, url_part
from support.random_embedders import edit_json, save_causal_reranker, save_embedder, save_reranker
from support.random_vision_models import random_image, save_random_smolvlm

from fleetwing.errors import ConfigError
from fleetwing.server import handler
from fleetwing.server.budget import MemoryBudget
from fleetwing.sources.vocab_map import write_vocab_map

TEXT = "/v1/completions"
MIB = 1 << 20
OPTIONS = {"kv_cache_tokens": 1024, "max_model_len": 256, "max_step_tokens": 64, "quantization": "none"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several models")
    return {name: save_chat_model(root / name, seed=seed) for seed, name in enumerate("abcd")}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each swap collects garbage, which need not walk all that pytest has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def memory_for(serve, folders):
    """The budget that holds so many of the models."""
    with serve(models=folders, memory="1GiB", **OPTIONS) as server:
        own = (1 << 30) - server.service.loader.budget.rooms["host"]
        share = server.service.catalog.models[0].share
    return lambda count: own + count * share + share // 2


@pytest.fixture
def several(start, folders, memory_for):
    def several(room=2, models=None, **keywords):
        server = start(models=models or folders, memory=memory_for(room), **OPTIONS | keywords)
        server.now = 0.0
        server.service.pool.clock = lambda: server.now
        server.models = {model.name: model for model in server.service.catalog.models}
        return server

    return several


def body(model, **fields):
    return {"model": model, "prompt": "Once upon a time", "max_tokens": 4, "temperature": 0} | fields


def ask(server, model, **fields):
    """Asks, and then lets a minute pass."""
    response = server.call("POST", TEXT, body(model, **fields))
    wait_until(lambda: not server.uvicorn.server_state.tasks)
    server.now += 60
    return response


def loaded(server):
    return "".join(card["id"] for card in server.call("GET", "/v1/models").body["data"] if card["loaded"])


def waiting(server, name):
    return server.service.pool.waiting_for(server.models[name])


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def send(server, cleanup, model, **fields):
    return cleanup.enter_context(closing(server.send("POST", TEXT, body(model, **fields))))


def under_way(server, cleanup, name):
    """A request that stays in the model's engine until the gate is opened."""
    gate = Gate(server.models[name].runtime.engine.runner)
    cleanup.callback(gate.open)
    gate.hold_after(0)
    connection = send(server, cleanup, name)
    wait_until(gate.holding.is_set)
    return gate, connection


def hold_loads(server, cleanup):
    """Each load then waits until the semaphore is released."""
    loader, allowed = server.service.loader, threading.Semaphore(0)
    load = loader.load
    loader.load = lambda model: (allowed.acquire(timeout=PATIENCE), load(model))
    cleanup.callback(allowed.release, 10)
    return allowed


def test_models_load_on_first_use_and_the_least_recently_used_makes_room(several):
    server = several()
    cards = server.call("GET", "/v1/models").body["data"]
    assert {(card["loaded"], *card["tasks"], card["max_model_len"]) for card in cards} == {
        (False, "generate", 256)
    }
    answers = {}
    for name, expected in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), ("a", "ab")]:
        reply = ask(server, name, logprobs=1).body
        assert (reply["model"], loaded(server)) == (name, expected)
        assert answers.setdefault(name, reply["choices"]) == reply["choices"]
    assert answers["a"] != answers["b"] != answers["c"]
    assert [server.metric("model_loads_total", model=name) for name in "abcd"] == [2, 2, 1, 0]
    # Counters go on from one engine to the next, and stay while there is none.
    queried = [server.metric("cache_queried_tokens_total", model=name) for name in "abc"]
    assert queried == [3 * queried[2], 2 * queried[2], queried[2]] and queried[2] > 0
    assert [server.metric("model_loaded", model=name) for name in "abc"] == [1, 1, 0]


def test_an_idle_model_goes_with_its_threads_unless_it_is_to_stay(several, folders):
    server = several(models=folders | {"d": {"folder": folders["d"], "keep_loaded": True}}, idle_seconds=100)
    assert loaded(server) == "d"
    for name in "abc":
        ask(server, name)
    assert loaded(server) == "cd"
    runtime = server.models["c"].runtime
    gone = [weakref.ref(each) for each in (runtime, runtime.engine, runtime.tokenizer, runtime.engine.runner)]
    del runtime
    server.now += 1000
    wait_until(lambda: server.models["c"].state == "unloaded")
    assert loaded(server) == "d"
    assert [each() for each in gone] == [None] * 4


def test_a_lone_model_unloads_only_if_asked_and_comes_back_the_same(start, folders):
    stays, goes = start(folder=folders["a"]), start(folder=folders["a"], idle_seconds=100)
    first = goes.call("POST", TEXT, body("tiny")).body
    for server in (stays, goes):
        wait_until(lambda server=server: server.service.catalog.models[0].last_used > 0)
        server.service.pool.clock = lambda: 1e12
    wait_until(lambda: not loaded(goes))
    assert (loaded(stays), goes.call("GET", "/health").body) == ("tiny", {"status": "ok"})
    assert goes.call("POST", TEXT, body("tiny")).body["choices"] == first["choices"]
    assert "model=" not in goes.call("GET", "/metrics").text


def test_neither_a_reload_nor_a_shared_length_lifts_the_limit_on_texts(start, folders, tmp_path):
    edit_json(save_causal_reranker(tmp_path) / "sentence_bert_config.json", max_seq_length=200)
    lone = start(folder=tmp_path, quantization="none")
    lone.service.loader.load(model := lone.service.catalog.models[0])
    lone.runtime.close()
    assert (model.runtime.engine.max_model_len, model.runtime.pooling_renderer.max_tokens) == (256, 200)
    both = start(models={"r": tmp_path, "a": folders["a"]}, max_model_len=230, quantization="none")
    assert [card["max_model_len"] for card in both.call("GET", "/v1/models").body["data"]] == [200, 230]


def test_a_busy_victim_drains_and_its_new_requests_wait_their_turn(several, cleanup, caplog):
    caplog.set_level("INFO", "fleetwing")
    server = several(room=1)
    ask(server, "a")
    gate, running = under_way(server, cleanup, "a")
    for_b = send(server, cleanup, "b")
    wait_until(lambda: server.service.pool.is_victim(server.models["a"]))
    for_a = send(server, cleanup, "a")
    wait_until(lambda: waiting(server, "a"))
    assert loaded(server) == "a"
    gate.open()
    assert running.getresponse().status == for_b.getresponse().status == 200
    wait_until(lambda: len(server.uvicorn.server_state.tasks) == 1)
    # Within its turn, b takes new requests though a is waited for.
    assert server.call("POST", TEXT, body("b")).status == 200
    assert (loaded(server), waiting(server, "a")) == ("b", 1)
    wait_until(lambda: len(server.uvicorn.server_state.tasks) == 1)
    server.now += 0.5  # It has fallen idle.
    assert for_a.getresponse().status == 200
    assert server.metric("model_loads_total") == 3
    assert caplog.messages.count("b waits until a ends its open requests") == 1


def test_a_request_that_is_being_prepared_holds_its_model(several, cleanup, monkeypatch):
    server, entered, released, prepare = (
        several(room=1),
        threading.Event(),
        threading.Event(),
        handler.prepare,
    )
    cleanup.callback(released.set)
    monkeypatch.setattr(
        handler, "prepare", lambda *given: (entered.set(), released.wait(60), prepare(*given))[2]
    )
    preparing = send(server, cleanup, "a")
    assert entered.wait(PATIENCE)
    server.now += 1000
    other = send(server, cleanup, "b")
    wait_until(lambda: server.service.pool.is_victim(server.models["a"]))
    assert loaded(server) == "a"
    released.set()
    assert preparing.getresponse().status == other.getresponse().status == 200


def test_a_slow_reader_holds_its_model_for_a_while_and_loses_nothing(several, cleanup):
    server = several(room=1)
    ask(server, "a")
    gate = Gate(server.models["a"].runtime.engine.runner)
    gate.hold_after(0)
    slow = send(server, cleanup, "a", stream=True, logprobs=20, max_tokens=200, ignore_eos=True, n=3)
    wait_until(gate.holding.is_set)
    for accepted in list(server.uvicorn.server_state.connections):
        accepted.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    gate.open()
    wait_until(lambda: not server.service._open)
    other = send(server, cleanup, "b")
    wait_until(lambda: server.service.pool.is_victim(server.models["a"]))
    assert loaded(server) == "a"
    server.now += 61
    assert other.getresponse().status == 200
    assert slow.getresponse().read().count(b"data: ") == 3 * 200 + 3 + 1


def test_waiters_fill_the_queue_and_one_that_leaves_frees_its_place_and_its_victim(several, cleanup):
    server = several(room=1, max_batch_size=1, max_queue=2)
    ask(server, "a")
    gate, running = under_way(server, cleanup, "a")
    waiters = [send(server, cleanup, name) for name in "bc"]
    wait_until(lambda: waiting(server, "b") and waiting(server, "c"))
    assert server.call("POST", TEXT, body("d")).status == 429
    for each in waiters:
        each.close()
    wait_until(lambda: not server.service._preparing)
    again = send(server, cleanup, "a")
    wait_until(lambda: len(server.service._open) == 2)
    gate.open()
    assert running.getresponse().status == again.getresponse().status == 200
    assert server.metric("model_loads_total") == 1


def test_health_and_loaded_models_answer_during_a_load_and_a_drain_ends_the_wait(several, cleanup):
    server = several(drain_seconds=0)
    ask(server, "a")
    hold_loads(server, cleanup)
    waiter = send(server, cleanup, "b")
    wait_until(lambda: server.models["b"].state == "loading")
    health = server.call("GET", "/health")
    assert (health.status, health.body) == (200, {"status": "loading"})
    assert server.call("POST", TEXT, body("a")).status == 200
    server.uvicorn.handle_exit(signal.SIGTERM, None)
    assert json.load(waiter.getresponse())["error"]["code"] == "shutting_down"


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_model_that_cannot_load_fails_only_its_own_requests_until_it_is_mended(
    several, folders, tmp_path, file
):
    folder = shutil.copytree(folders["b"], tmp_path / "a secret place" / "b")
    (folder / file).write_text("damaged")
    server = several(models={"a": folders["a"], "b": folder}, retry_seconds=100)
    for _ in range(2):
        refusal = ask(server, "b")
        assert (refusal.status, refusal.body["error"]["code"]) == (503, "model_load_failed")
        assert file in refusal.text and "secret" not in refusal.text and "place" not in refusal.text
        assert int(refusal.getheader("Retry-After")) <= 100
    assert server.metric("model_load_failures_total", model="b") == 1
    assert server.call("POST", TEXT, body("a")).status == server.call("GET", "/health").status == 200
    shutil.copy(folders["b"] / file, folder)
    assert ask(server, "b").status == 200


def test_a_failed_engine_is_replaced(several, cleanup):
    server = several()
    expected = ask(server, "a").body["choices"]
    gate, running = under_way(server, cleanup, "a")
    gate.failure = OSError("the device is gone")
    gate.open()
    assert running.getresponse().status == 503
    assert ask(server, "a").body["choices"] == expected
    assert server.call("GET", "/health").status == 200


def test_a_request_can_name_only_what_was_offered(several, folders):
    server = several(models={"owner/a": folders["a"], "b": folders["b"]})
    assert [ask(server, name).body["model"] for name in ("a", "owner/a", None)] == ["owner/a"] * 3
    assert server.call("GET", "/v1/models/a").body["aliases"] == ["a"]
    for name in (str(folders["c"]), str(folders["a"]), "../c", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        assert ask(server, name).status == 404
    assert server.call("POST", "/tokenize", {"model": "b", "prompt": "Hi"}).body["count"] == 2
    assert server.call("POST", "/detokenize", {"model": "nobody", "tokens": [20]}).status == 404


def test_a_model_comes_back_with_its_prompts_on_disk_within_one_cap(several, tmp_path):
    cap = 400_000
    server = several(room=20, kv_cache_dir=tmp_path, kv_disk_size=cap)
    server.service.loader.budget.rooms["host"] = server.models["a"].share
    first = {name: ask(server, name, prompt=list(range(20, 150))).body for name in "abc"}
    for name in "abc":
        again = ask(server, name, prompt=list(range(20, 150))).body
        assert (loaded(server), again["choices"]) == (name, first[name]["choices"])
        assert first[name]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    server.service.loader.budget.rooms["host"] *= 4
    sizes = []
    for number in range(24):
        ask(server, "abcd"[number % 4], prompt=[20 + number] * 100)
        with suppress(FileNotFoundError):
            sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert cap / 2 < max(sizes) <= cap


def test_a_share_pays_for_a_reduced_head_and_for_adapters(start, folders, adapter_dir, tmp_path, caplog):
    (tmp_path / "map.safetensors").write_bytes(write_vocab_map(range(200)))
    reduced = {"folder": folders["a"], "vocab_map": tmp_path / "map.safetensors"}
    adapted = {"folder": folders["b"], "adapters": {"pirate": adapter_dir / "pirate"}}
    server = start(models={"a": reduced, "b": adapted}, memory="1GiB", **OPTIONS)
    assert [server.call("POST", TEXT, body(name)).status for name in ("a", "pirate")] == [200, 200]
    assert not caplog.messages


def test_adapters_stay_with_their_model_across_swaps(several, folders, adapter_dir):
    models = folders | {"b": {"folder": folders["b"], "adapters": {"pirate": adapter_dir / "pirate"}}}
    server = several(room=1, models=models, management=True, adapter_dir=adapter_dir)
    assert server.call("PUT", "/admin/adapters/poet").status == 400
    assert server.call("PUT", "/admin/adapters/poet?model=c").body["parent"] == "c"
    server.now += 60
    poem = ask(server, "poet", logprobs=1).body["choices"]
    assert ask(server, None, adapter="pirate").body["model"] == "pirate" and loaded(server) == "bpirate"
    assert ask(server, "b", adapter="poet").status == 400
    assert [server.call("GET", f"/admin/cache?model={name}").status for name in "bc"] == [200, 409]
    assert (
        ask(server, "poet", logprobs=1).body["choices"]
        == poem
        != ask(server, "c", logprobs=1).body["choices"]
    )
    assert server.call("DELETE", "/admin/adapters/pirate").status == 200
    assert (ask(server, "pirate").status, ask(server, "b", adapter="pirate").status) == (404, 400)


def test_a_context_follows_from_the_budget_and_not_from_what_is_loaded(
    start, tmp_path, memory_for, monkeypatch
):
    models = {name: save_chat_model(tmp_path / name, max_position_embeddings=1 << 20) for name in "ab"}
    server = start(models=models, memory=memory_for(0) + 64 * MIB, quantization="none", turn_seconds=(0, 0))
    listed = [card["max_model_len"] for card in server.call("GET", "/v1/models").body["data"]]
    monkeypatch.setattr("fleetwing.system.available_memory", lambda: MIB)
    counted = [server.call("POST", "/tokenize", {"model": name, "prompt": ""}).body for name in "ab"]
    assert [each["max_model_len"] for each in counted] == listed
    assert 8192 < min(listed) <= max(listed) < 1 << 20 and loaded(server) == "ab"


def test_models_of_each_kind_sit_together_under_shared_options(start, tmp_path):
    models = {
        "embedder": save_embedder(tmp_path / "embedder"),
        "reranker": save_reranker(tmp_path / "reranker"),
        "seeing": save_random_smolvlm(tmp_path / "seeing"),
    }
    server = start(
        models=models, memory="800MiB", max_model_len=300, speculation="lookup", quantization="none"
    )
    listed = server.call("GET", "/v1/models").body["data"]
    assert [(*card["tasks"], card["max_model_len"]) for card in listed] == [
        ("embed", 200),
        ("rerank", 256),
        ("generate", 300),
    ]
    refusal = server.call("POST", TEXT, body("embedder"))
    assert (refusal.status, loaded(server)) == (400, "") and "is an embedding model" in refusal.text
    photo = url_part(file_bytes(random_image(48, 48)) + bytes(1 << 20))
    for name, path, asked in [
        ("embedder", "/v1/embeddings", {"input": "a"}),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("seeing", "/v1/chat/completions", {"messages": [turn(photo, "What?")], "max_tokens": 1}),
    ]:
        assert server.call("POST", path, asked).body["model"] == name
    assert server.call("GET", "/v1/models").body["data"] == [card | {"loaded": True} for card in listed]


def test_wrong_names_and_settings_stop_the_start(several, folders, adapter_dir, tmp_path):
    a = {"a": folders["a"]}
    with pytest.raises(ConfigError, match=r"Cannot serve b: .* does not exist"):
        several(models=a | {"b": tmp_path / "none"})
    with pytest.raises(ConfigError, match="Cannot serve b: max_model_len=9999 exceeds"):
        several(models=a | {"b": {"folder": folders["b"], "max_model_len": 9999}})
    with pytest.raises(ConfigError, match="'poet' fits a and b and c and d"):
        several(adapters={"poet": adapter_dir / "poet"})
    with pytest.raises(ConfigError, match="before it loads any"):
        MemoryBudget(100 * MIB, None)


def test_the_budgets_that_the_start_advises_are_enough(start, several, folders, caplog):
    caplog.set_level("INFO", "fleetwing")
    with pytest.raises(ConfigError, match=r"Cannot serve a: .* its share of the memory") as refusal:
        several(room=0)
    start(models=folders, memory=re.search(r"--memory (\w+) has ample", str(refusal.value))[1], **OPTIONS)
    service = start(
        models=folders, memory=re.search(r"--memory (\w+) holds", caplog.text)[1], **OPTIONS
    ).service
    assert sum(model.share for model in service.catalog.models) <= service.loader.budget.rooms["host"]
    assert caplog.text.count("wait for swaps") == 1


def test_a_soak_over_four_models_with_room_for_two(start, folders, memory_for):
    server = start(models=folders, memory=memory_for(2), turn_seconds=(0, 0), **OPTIONS)
    models, together, load = server.service.catalog.models, [], server.service.loader.load
    server.service.loader.load = lambda model: (
        load(model),
        together.append(sum(bool(m.runtime) for m in models)),
    )

    def client(seed):
        rng, answers = random.Random(seed), set()
        for _ in range(8):
            name, stream = rng.choice("abcd"), rng.random() < 0.5
            if rng.random() < 0.15:
                server.send("POST", TEXT, body(name, max_tokens=200)).close()
                continue
            response = server.call("POST", TEXT, body(name, stream=stream))
            assert response.status == 200 and '"error"' not in response.text, response.text
            answers |= set() if stream else {(name, response.body["choices"][0]["text"])}
        return answers

    with ThreadPoolExecutor(6) as clients:
        answers = set().union(*clients.map(client, range(6)))
    assert sorted(name for name, _ in answers) == list("abcd")
    assert max(together) == 2 and len(together) > 4
    wait_until(lambda: not server.uvicorn.server_state.tasks)
    assert not any(use.holders or use.waiters for use in server.service.pool._uses.values())


# The command, with loads that last until its standard input gets a line.
SLOW_LOADS = """
import sys
from fleetwing.cli.main import main
from fleetwing.server.service import Service
import select

def slow(self, *given, load=Service._open_runtime):
    print("loading", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        pass
    input()
    return load(self, *given)

Service._open_runtime = slow
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.parametrize("has_started", [False, True])
def test_the_command_answers_and_stops_while_it_loads(folders, tmp_path, cleanup, has_started):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    file = tmp_path / "models.toml"
    file.write_text(f"[server]\nport = {port}\n[models.a]\nmodel = '{folders['a']}'\nkeep_loaded = true")
    command = [
        sys.executable,
        "-c",
        SLOW_LOADS,
        "serve",
        folders["b"],
        "--config",
        file,
        "--drain-seconds",
        "0",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = cleanup.enter_context(subprocess.Popen(command, text=True, **pipes))
    cleanup.callback(process.kill)

    def request(*given):
        connection = cleanup.enter_context(closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)))
        connection.request(*given)
        return connection

    assert process.stdout.readline() == "loading\n"
    waiter = request("POST", TEXT, json.dumps(body("b")))
    health = request("GET", "/health").getresponse()
    assert (health.status, json.load(health)["error"]["code"]) == (503, "starting")
    if has_started:
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "loading\n"
        assert json.load(request("GET", "/health").getresponse()) == {"status": "loading"}
    process.terminate()
    assert json.load(waiter.getresponse())["error"]["code"] == "shutting_down"
    assert process.wait(PATIENCE) == (0 if has_started else 128 + signal.SIGTERM)
    assert "Traceback" not in process.stderr.read()
