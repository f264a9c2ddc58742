"""The edge/cloud split on real Ray processes."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from support.random_models import save_random_llama

from fleetwing import LLM, ConfigError, SamplingParams


def test_two_nodes_answer_as_one_engine_does_and_outlive_a_killed_cloud(two_nodes, smol_folder):
    from cluster.edge_scenario import survive_the_cloud

    seen = two_nodes.head.call(survive_the_cloud, smol_folder, two_nodes.address)
    assert seen["network"] == str(Path(f"/proc/{two_nodes.worker.pid}/ns/net").readlink())
    assert seen["split"] == seen["expected"]
    error, (tokens, _) = seen["expected"][0]
    assert (error, len(tokens)) == (None, 24)
    assert (seen["restarted"], seen["resumed"], seen["streamed"]) == (True, seen["expected"][0], tokens)
    assert "did not come back" in seen["error"]
    assert (seen["held"], seen["connected"], seen["on_sigterm"]) == (0, False, "")


def test_a_command_starts_its_own_ray_and_leaves_nothing_behind(namespace, smol_folder, tmp_path):
    model = save_random_llama(
        tmp_path / "model", tokenizer_from=smol_folder, vocab_size=49152, num_hidden_layers=3
    )
    request = {"messages": [{"role": "user", "content": "Hello"}]}
    (tmp_path / "in.json").write_text(json.dumps({"max_generate_length": 8, "requests": [request]}))
    command = [sys.executable, "-m", "fleetwing", "run", tmp_path / "in.json", "-o", tmp_path / "out.json"]
    flags = ["--quantization", "none", "--threads", 1, "--edge-first-layers", 1, "--cloud-threads", 1]
    done = namespace.run([*command, "--model", model, *flags])
    assert "cloud_threads=1" in done.stdout + done.stderr
    [response] = json.loads((tmp_path / "out.json").read_text())["responses"]
    assert response["output_text"]
    assert (namespace.processes_left(), namespace.attempts_to_leave()) == ({}, 0)


def answer_around_a_fork(model):
    options, params = (
        {"quantization": "none", "threads": 1, "edge_first_layers": 1},
        SamplingParams(max_tokens=2),
    )
    llm = LLM(model, **options, cloud_timeout=10)
    if not (child := os.fork()):
        signal.alarm(30)
        with pytest.raises(ConfigError, match="fork"):
            LLM(model, **options)
        Path(model, "refused").touch()
        sys.exit()
    with llm:
        return os.waitpid(child, 0)[1] == signal.SIGALRM, llm.generate("a", params)[0].error


def test_the_exit_of_a_forked_child_leaves_its_parents_cloud_running(namespace, smol_folder, tmp_path):
    model = save_random_llama(tmp_path, tokenizer_from=smol_folder, vocab_size=49152, num_hidden_layers=3)
    assert namespace.call(answer_around_a_fork, model) == [False, None]
    assert (model / "refused").exists()
    assert namespace.processes_left() == {}
