"""`fleetwing run --replicas`, with replicas in this process. `tests/cluster/test_batch_run.py` has Ray."""

import json
import re
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster.local_replicas import LocalReplicas
from support.random_vision_models import random_image, save_random_smolvlm

from fleetwing.cluster import messages, runtime
from fleetwing.cluster.dispatcher import Dispatcher
from fleetwing.cluster.fleet import Fleet
from fleetwing.cluster.replica import Replica
from fleetwing.engine.stats import Profile
from fleetwing.errors import EngineError

JOURNAL = Path("out.json.journal")


class Fleets:
    """Deploys replicas in this process, and counts the requests of the latest fleet."""

    def __init__(self):
        self.on_start = lambda replicas: None
        self.sent = self.most_unanswered = 0

    @contextmanager
    def deploy(self, spec, cluster):
        self.sent = self.most_unanswered = 0
        self.replicas = LocalReplicas()
        with self.replicas.deploy(spec, cluster) as handles:
            self.on_start(self.replicas)
            yield handles


@pytest.fixture(autouse=True)
def fleets(monkeypatch):
    fleets, add = Fleets(), Dispatcher.add

    def counting(dispatcher, request):
        add(dispatcher, request)
        fleets.sent += 1
        fleets.most_unanswered = max(fleets.most_unanswered, len(dispatcher.requests))

    monkeypatch.setattr(Dispatcher, "add", counting)
    monkeypatch.setattr(runtime, "deploy", fleets.deploy)
    return fleets


@pytest.fixture
def both_ways(run):
    """Checks that two replicas write and show what one engine does, and gives the output."""

    def outcome(*flags):
        ran = run("--show", *flags)
        errors = sorted(line for line in ran.err.splitlines() if line.startswith("error"))
        written = re.sub(r'"(created|cached_tokens)": \d+', "", Path("out.json").read_text())
        return ran.code, errors, re.split("\n(Replicas|Images|Prefill) ", ran.out)[0], written

    def both_ways(*flags):
        assert outcome("--replicas", 2, *flags) == outcome(*flags)
        return Path("out.json").read_text()

    return both_ways


def write_lines(*bodies):
    lines = (
        {"custom_id": f"#{i}", "url": f"/v1/{'chat/' * ('messages' in body)}completions", "body": body}
        for i, body in enumerate({"max_tokens": 6, "seed": 3} | body for body in bodies)
    )
    Path("in.json").write_text("\n".join(map(json.dumps, lines)))


def said(content, **keys):
    return {"messages": [{"role": "user", "content": content}], **keys}


def test_an_edge_llm_file(both_ways, write_requests, save_adapter, thinking_flags):
    system = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    write_requests(
        "Caf\u00e9 \U0001f600",
        *[said("Hello", lora_name=name) for name in ("", "own", "own", "flagged", "broken", "absent")],
        {"messages": system, "save_system_prompt_kv_cache": True},
        said("Hello", context_cache_lookup_policy="bypass", stop=["e"], logit_bias={"42": 5}),
        said("Think", enable_thinking=True, thinking_budget=2),
        said("word " * 3000),
        {"messages": []},
        available_lora_weights={"own": save_adapter("own"), "broken": "in.json"},
        num_logprobs=2,
    )
    flags = ("--adapters", f"flagged={save_adapter('other', 1)}", "--max-model-len", 256, *thinking_flags)
    responses = json.loads(both_ways(*flags))["responses"]
    assert [index for index, each in enumerate(responses) if each["error"]] == [5, 6, 10, 11]
    assert len({each["output_text"] for each in responses[1:5]}) == 3
    assert responses[0]["logprobs"] and responses[9]["reasoning"]


def test_an_openai_batch(both_ways):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "ring", "parameters": empty, "strict": True}}]
    write_lines(
        said("Hello", n=2, logprobs=True, top_logprobs=3, logit_bias={"7": 2.5}),
        said("Ring", tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=80),
        said("Pick", response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": empty}}),
        {"prompt": "Once upon", "logprobs": 0, "prompt_logprobs": 2},
        {"prompt": [5, 6, 7], "beam_width": 3, "n": 2, "temperature": 0, "priority": 5},
        {"prompt": [10**6]},
        {"prompt": "Half a character: \ud83d"},
    )
    records = [json.loads(line) for line in both_ways().splitlines()]
    assert [each["response"]["status_code"] for each in records] == [200] * 5 + [400] * 2
    assert records[1]["response"]["body"]["choices"][0]["message"]["tool_calls"]


@pytest.fixture
def seeing(tmp_path, write_requests):
    for seed in (0, 1):
        random_image(40, 30, seed).save(f"{seed}.png")
    write_requests(*(said([{"type": "image", "image": f"{name}.png"}]) for name in (0, 1, "absent")))
    return "--model", save_random_smolvlm(tmp_path / "seeing")


def test_images(both_ways, seeing):
    responses = json.loads(both_ways(*seeing))["responses"]
    assert [each["error"] is None for each in responses] == [True, True, False]


def test_images_without_a_template(both_ways, seeing, write_requests):
    parts = [{"type": "text", "text": "Look: "}, {"type": "image", "image": "0.png"}]
    write_requests(said(parts), "Hello", apply_chat_template=False)
    assert not any(each["error"] for each in json.loads(both_ways(*seeing))["responses"])


def test_a_saved_system_prompt_is_pinned_on_each_replica(run, write_requests, fleets, monkeypatch):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    write_requests(*[{"messages": chat, "save_system_prompt_kv_cache": True}] * 6)
    held, profile = [], Fleet.profile

    def at_the_end(fleet):
        held.extend(fleets.replicas.engine(each.name).cache_stats().held_blocks for each in fleet.replicas)
        return profile(fleet)

    monkeypatch.setattr(Fleet, "profile", at_the_end)
    assert run("--replicas", 2).code == 0
    assert held == [1, 1]


def test_requests_go_where_their_prefix_is(run):
    prefixes = [[100 + group] * 256 for group in (0, 1, 1, 0, 0, 1, 1, 0)]
    write_lines(*({"prompt": [*prefix, 9 + index]} for index, prefix in enumerate(prefixes)))
    run("--replicas", 2, "--profile", "profile.json")
    assert json.loads(Path("profile.json").read_text())["prefill"]["reused_tokens"] == 6 * 256


def test_the_requests_of_a_lost_replica_are_answered_by_another(both_ways, fleets):
    write_lines(*({"prompt": [9 + index], "temperature": 1, "logprobs": 1} for index in range(8)))
    fleets.on_start = lambda replicas: setattr(replicas.handles["replica-0"], "events_left", 3)
    both_ways()
    assert fleets.replicas.handles["replica-0"].is_cut


def test_a_run_stops_if_replicas_keep_dying_under_a_request(run, fleets):
    write_lines(*[{"prompt": "Once", "ignore_eos": True}] * 3)

    def doom(replicas):
        handle = replicas.handles["replica-0"]

        async def restart_and_die_again():
            handle.is_cut, handle.events_left = False, 0

        handle.before["reports"] = restart_and_die_again

    fleets.on_start = doom
    assert "9 replicas were lost" in run("--replicas", 1).error  # the first attempt, and eight retries
    assert JOURNAL.exists() and not Path("out.json").exists()
    assert "3 of 3" in run("--resume").out


def test_a_run_stops_if_too_few_processors_are_left(run, fleets):
    write_lines(*[{"prompt": "Once", "ignore_eos": True}] * 3)

    def no_room():
        raise EngineError("A node has gone")

    def vanish(replicas):
        handle = replicas.handles["replica-0"]
        handle.events_left, handle.check_room = 0, no_room

    fleets.on_start = vanish
    assert "A node has gone" in run("--replicas", 1).error
    assert "3 of 3" in run("--resume").out


def test_a_run_stops_if_a_replica_restarts_on_a_node_with_other_files(run, fleets):
    write_lines(*[{"prompt": "Once", "ignore_eos": True}] * 3)
    Path("chat.jinja").write_text("{{ messages[0].content }}")

    def move(replicas):
        handle = replicas.handles["replica-0"]

        async def restart_elsewhere():
            if handle.is_cut:
                Path("chat.jinja").write_text("Other")
                handle.restart()

        handle.events_left, handle.before["reports"] = 0, restart_elsewhere

    fleets.on_start = move
    error = run("--replicas", 1, "--chat-template", "chat.jinja").error
    assert re.search(r"the chat template is missing or different.* \(in a replica on", error)


def test_batches_stay_full_while_only_a_window_is_out(run, fleets, monkeypatch):
    rows, add_step = [], Profile.add_step
    monkeypatch.setattr(Profile, "add_step", lambda *args: rows.append(args[3]) or add_step(*args))
    write_lines(*({"prompt": [9], "max_tokens": 20 + 37 * i % 60, "ignore_eos": True} for i in range(60)))
    assert run("--replicas", 1, "--max-batch-size", 4, "--speculation", "off").code == 0
    assert fleets.most_unanswered == 8
    assert sum(rows) / len(rows) > 3.4  # Draining after each four would give about 2.8.


def test_the_profile_counts_all_replicas(run):
    write_lines(*({"prompt": [9 + i] * 5, "max_tokens": 3 + i, "ignore_eos": True} for i in range(9)))
    ran = run("--replicas", 3, "--profile", "three.json")
    run("--profile", "one.json")
    three, one = (json.loads(Path(name).read_text()) for name in ("three.json", "one.json"))
    assert three.pop("replicas") == 3 and "Replicas     3" in ran.out
    assert three.keys() == one.keys()
    for section, key in (("prefill", "computed_tokens"), ("generation", "generated_tokens")):
        assert (three[section][key], three[section]["total_runs"]) == (one[section][key], 9)


@pytest.mark.parametrize("flags", [(), ("--replicas", 2), ("--replicas", 3)])
def test_any_number_of_replicas_resumes(run, fleets, monkeypatch, flags):
    write_lines(*[{"prompt": "Once", "seed": None, "temperature": 2}] * 12)
    outcome, received = runtime.FleetRunner._outcome, []

    def interrupt(runner, prepared):
        if len(received) == 5:
            raise KeyboardInterrupt
        received.append(prepared)
        return outcome(runner, prepared)

    with monkeypatch.context() as patch:
        patch.setattr(runtime.FleetRunner, "_outcome", interrupt)
        stopped = run("--replicas", 2)
    assert stopped.code == 130 and "5 of 12 answered" in stopped.err
    kept = [json.loads(line)["record"]["response"] for line in JOURNAL.read_text().splitlines()[1:]]

    assert "12 of 12" in run("--resume", *flags).out
    responses = [json.loads(line)["response"] for line in Path("out.json").read_text().splitlines()]
    assert len(kept) == 5 and all(each in responses for each in kept)
    assert not flags or fleets.sent == 7


def test_a_reply_that_a_replicas_context_cut_is_redone(run):
    write_lines({"prompt": "Once"}, {"prompt": "Twice", "max_tokens": 80, "ignore_eos": True})
    run("--replicas", 2, "--kv-cache-tokens", 64)
    assert "2 of them kept" in run("--resume", "--replicas", 2, "--kv-cache-tokens", 64).out
    assert "1 of them kept" in run("--resume", "--replicas", 2).out
    assert '"completion_tokens": 80' in Path("out.json").read_text()


def test_unlike_hardware_is_mentioned_once(run, write_requests, responses, monkeypatch):
    write_requests(*"abcdef")
    assert "unlike" not in run("--replicas", 3).err
    chips, on_up = ["amx", "avx2", "neon"], Fleet.on_up

    def with_another_chip(fleet, replica, hello):
        settings = hello["settings"] | {"instruction_set": chips.pop()}
        on_up(fleet, replica, hello | {"settings": settings, "fingerprint": settings["instruction_set"]})

    monkeypatch.setattr(Fleet, "on_up", with_another_chip)
    err = run("--replicas", 3).err
    assert err.count("unlike hardware") == err.count("warning: ") == 1
    assert {each["origin"]["hardware"] for each in responses()} == {"amx", "avx2", "neon"}


def test_a_model_that_does_not_load_spares_the_journal(run, write_requests):
    write_requests("Hello", "Again")
    earlier = '{"format": "fleetwing-journal", "version": 2, "setup": {}}\n'
    JOURNAL.write_text(earlier)
    error = run("--replicas", 2, "--restart", "--kv-cache-tokens", 64, "--max-model-len", 512).error
    assert "--max-model-len 512 needs --kv-cache-tokens" in error and "in a replica on" in error
    assert JOURNAL.read_text() == earlier


@pytest.mark.parametrize("elsewhere", ["absent.png", "other.png"])
def test_an_image_that_a_node_sees_otherwise(run, seeing, write_requests, monkeypatch, elsewhere):
    write_requests(*(said([{"type": "image", "image": f"{name}.png"}]) for name in (0, 1)))
    random_image(40, 30, 2).save("other.png")
    digest = messages.digest_image

    def by_node(path):
        return digest(path if threading.current_thread() is threading.main_thread() else elsewhere)

    monkeypatch.setattr(messages, "digest_image", by_node)
    error = run("--replicas", 2, *seeing).error
    assert re.search(r"[01].png is missing or different.* same paths \(in a replica on", error)


def test_replicas_use_the_commands_adapter_whatever_their_nodes_have(
    run, write_requests, responses, save_adapter, monkeypatch
):
    write_requests(said("Hello", lora_name="own"), available_lora_weights={"own": save_adapter("own")})
    run()
    expected, load = responses(), Fleet.load_adapter
    monkeypatch.setattr(Fleet, "load_adapter", lambda *args: [save_adapter("own", 1), load(*args)][-1])
    assert run("--replicas", 2).code == 0 and responses() == expected
    run()
    assert responses()[0]["output_text"] != expected[0]["output_text"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("model/config.json").write_text("{}"), "the model is missing or different"),
        (lambda: Path("chat.jinja").unlink(), "the chat template is missing or different"),
        (lambda: shutil.rmtree("model"), "model does not exist"),
    ],
)
def test_a_node_with_other_files(run, write_requests, tiny_folder, monkeypatch, change, message):
    write_requests("Hello")
    folder = Path(shutil.copytree(tiny_folder, "model")).absolute()
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    start = Replica.__init__
    monkeypatch.setattr(Replica, "__init__", lambda *args: [change(), start(*args)][-1])
    assert message in run("--replicas", 1, "--model", folder, "--chat-template", "chat.jinja").error


def test_a_node_with_another_release(run, write_requests, monkeypatch):
    write_requests("Hello")
    monkeypatch.setattr(runtime, "__version__", "0.0.1")
    assert "this is Fleetwing 0.0.1, but a node has" in run("--replicas", 1).error


@pytest.mark.parametrize(
    ("flags", "message"), [(("--replicas", 0), "--replicas"), (("--ray-address", "a:1"), "needs --replicas")]
)
def test_wrong_flags(run, no_model, flags, message):
    assert message in run(*flags).error


def test_a_table_gets_the_same_labels_and_probabilities(fleetwing, fleets, tiny_folder, adapter_dir):
    Path("in.txt").write_text("".join(f"Review {index % 20}\n" for index in range(30)))
    flags = ("--prompt", "{text}", "--choices", "very good,very bad,1,10", "--adapter", adapter_dir / "poet")
    for name, more in (("one.csv", ()), ("two.csv", ("--replicas", 2))):
        assert fleetwing("run", "in.txt", "-o", name, "-m", tiny_folder, *flags, *more).code == 0
    assert fleets.sent == 20 and Path("two.csv").read_text() == Path("one.csv").read_text()
