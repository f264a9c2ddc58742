"""`fleetwing run --replicas`, with threads in the place of Ray. `tests/cluster/test_batch_run.py` has Ray."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from queue import SimpleQueue

import pytest
from support.random_vision_models import random_image, save_random_smolvlm

from fleetwing.batch import fingerprints
from fleetwing.batch import runner as batch_runner
from fleetwing.cluster.request_files import runner
from fleetwing.cluster.request_files.replica import BatchReplica
from fleetwing.engine.stats import Profile

JOURNAL = Path("out.json.journal")


class ThreadFlow:
    def __init__(self, replicas, concurrency):
        self.pool = ThreadPoolExecutor(len(replicas) * concurrency)
        self.sent = self.received = self.most_unanswered = 0
        self._replicas = cycle(replicas)
        self._ended = SimpleQueue()

    def send(self, messages):
        for message in messages:
            self.pool.submit(next(self._replicas), message).add_done_callback(self._ended.put)
        self.sent += len(messages)
        self.most_unanswered = max(self.most_unanswered, self.sent - self.received)

    def receive(self):
        self.received += 1
        return self._ended.get().result()


@pytest.fixture(autouse=True)
def flows(monkeypatch):
    """Those that were opened."""
    opened = []

    @contextmanager
    def on_threads(orders, options, cluster, concurrency):
        replicas = [BatchReplica(orders, lambda: 1) for _ in range(cluster.replicas)]
        opened.append(ThreadFlow(replicas, concurrency))
        with opened[-1].pool:
            try:
                yield opened[-1]
            finally:
                for replica in replicas:
                    replica.close()

    monkeypatch.setattr(runner, "_flow_on_ray", on_threads)
    return opened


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


def test_batches_stay_full_while_only_a_window_is_out(run, flows, monkeypatch):
    rows, add_step = [], Profile.add_step
    monkeypatch.setattr(Profile, "add_step", lambda *args: rows.append(args[3]) or add_step(*args))
    write_lines(*({"prompt": [9], "max_tokens": 20 + 37 * i % 60, "ignore_eos": True} for i in range(60)))
    assert run("--replicas", 1, "--max-batch-size", 4, "--speculation", "off").code == 0
    assert flows[0].most_unanswered == 8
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
def test_any_number_of_replicas_resumes(run, flows, monkeypatch, flags):
    write_lines(*[{"prompt": "Once", "seed": None, "temperature": 2}] * 12)
    receive = ThreadFlow.receive

    def interrupt(flow):
        if flow.received == 2 + 5:
            raise KeyboardInterrupt
        return receive(flow)

    with monkeypatch.context() as patch:
        patch.setattr(ThreadFlow, "receive", interrupt)
        stopped = run("--replicas", 2)
    assert stopped.code == 130 and "5 of 12 answered" in stopped.err
    kept = [json.loads(line)["record"]["response"] for line in JOURNAL.read_text().splitlines()[1:]]

    assert "12 of 12" in run("--resume", *flags).out
    responses = [json.loads(line)["response"] for line in Path("out.json").read_text().splitlines()]
    assert len(kept) == 5 and all(each in responses for each in kept)
    assert not flags or flows[-1].sent == flags[1] + 7


def test_a_reply_that_a_replicas_context_cut_is_redone(run):
    write_lines({"prompt": "Once"}, {"prompt": "Twice", "max_tokens": 80, "ignore_eos": True})
    run("--replicas", 2, "--kv-cache-tokens", 64)
    assert "2 of them kept" in run("--resume", "--replicas", 2, "--kv-cache-tokens", 64).out
    assert "1 of them kept" in run("--resume", "--replicas", 2).out
    assert '"completion_tokens": 80' in Path("out.json").read_text()


def test_unlike_hardware_is_mentioned_once(run, write_requests, responses, monkeypatch):
    write_requests(*"abcdef")
    assert "unlike" not in run("--replicas", 3).err
    chips, usual = ["amx", "avx2", "neon"], batch_runner._engine_setup
    monkeypatch.setattr(batch_runner, "_engine_setup", lambda it: usual(it)._replace(hardware=chips.pop()))
    assert run("--replicas", 3).err.count("unlike hardware") == 1
    assert {each["origin"]["hardware"] for each in responses()} == {"amx", "avx2", "neon"}


def test_a_model_that_does_not_load_spares_the_journal(run, write_requests):
    write_requests("Hello", "Again")
    earlier = '{"format": "fleetwing-journal", "version": 2, "setup": {}}\n'
    JOURNAL.write_text(earlier)
    error = run("--replicas", 2, "--restart", "--kv-cache-tokens", 64, "--max-model-len", 512).error
    assert "--max-model-len 512 needs --kv-cache-tokens" in error and "in a replica on" in error
    assert JOURNAL.read_text() == earlier


@pytest.fixture
def only_here(monkeypatch):
    """Makes a function of `batch.fingerprints` find another file for the replicas, as on another node."""

    def only_here(name, elsewhere):
        digest = getattr(fingerprints, name)

        def by_node(path, **keys):
            is_here = threading.current_thread() is threading.main_thread()
            return digest(path if is_here else elsewhere, **keys)

        monkeypatch.setattr(fingerprints, name, by_node)

    return only_here


def test_an_image_that_a_node_cannot_see(run, seeing, only_here):
    only_here("digest_image", "absent.png")
    assert re.search(r"[01].png is missing or different.* same paths", run("--replicas", 2, *seeing).error)


def test_an_adapter_that_differs_on_a_node(run, write_requests, save_adapter, only_here):
    write_requests(said("Hello", lora_name="own"), available_lora_weights={"own": save_adapter("own")})
    only_here("_digest_adapter", Path(save_adapter("other", 1)))
    assert "own is missing or different" in run("--replicas", 2).error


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
    start = BatchReplica.__init__
    monkeypatch.setattr(BatchReplica, "__init__", lambda *args: [change(), start(*args)][-1])
    assert message in run("--replicas", 1, "--model", folder, "--chat-template", "chat.jinja").error


def test_a_node_with_another_release(run, write_requests, monkeypatch):
    write_requests("Hello")
    monkeypatch.setattr(runner, "__version__", "0.0.1")
    assert "this is Fleetwing 0.0.1, but a node has" in run("--replicas", 1).error


@pytest.mark.parametrize(
    ("flags", "message"), [(("--replicas", 0), "--replicas"), (("--ray-address", "a:1"), "needs --replicas")]
)
def test_wrong_flags(run, no_model, flags, message):
    assert message in run(*flags).error
