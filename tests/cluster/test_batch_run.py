"""`fleetwing run --replicas` on Ray. `tests/cli/test_replicas.py` has the formats and the faults."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from cluster.local_replicas import wait_until

from fleetwing.cli.main import main
from fleetwing.errors import EngineError

JOURNAL = Path("out.jsonl.journal")
ERRORS = Path("stderr.txt")
REQUESTS = 24
CIRCUMSTANCES = re.compile(r'"(created|cached_tokens)": \d+')


@pytest.fixture
def flags(smol_folder, tmp_path, monkeypatch):
    """For a file in which every third request has no seed."""
    monkeypatch.chdir(tmp_path)
    with Path("in.jsonl").open("w") as file:
        for index in range(REQUESTS):
            body = {"prompt": f"Chapter {index}.", "max_tokens": 4 + index % 5, "logprobs": 1}
            body |= {"temperature": 1, "seed": index if index % 3 else None}
            print(json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body}), file=file)
    settings = ["--quantization", "none", "--threads", "1", "--max-batch-size", "2"]
    return ["run", "in.jsonl", "--model", str(smol_folder), *settings]


@contextmanager
def under_way(namespace, *flags):
    """Gives the command's process once it has its first answers."""
    with (
        ERRORS.open("w") as errors,
        namespace.popen(
            [sys.executable, "-m", "fleetwing", *flags, "-o", "out.jsonl", "--replicas", "2"],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        ) as process,
    ):
        try:
            while len(journaled()) < 2:
                assert process.poll() is None, ERRORS.read_text()
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


def journaled():
    lines = JOURNAL.read_text().split("\n")[1:-1] if JOURNAL.exists() else []
    return [json.loads(line)["record"]["response"] for line in lines]


def replicas_in(namespace):
    return [pid for pid, command in namespace.processes().items() if command.startswith("ray::ServeReplica")]


def check_against_one_engine(flags, kept):
    assert main([*flags, "-o", "alone.jsonl"]) == 0
    lines, alone = (Path(name).read_text().splitlines() for name in ("out.jsonl", "alone.jsonl"))
    records = [json.loads(line) for line in lines]
    assert [record["custom_id"] for record in records] == [str(index) for index in range(REQUESTS)]
    assert all(response in [record["response"] for record in records] for response in kept)
    for index in (index for index in range(REQUESTS) if index % 3):
        assert CIRCUMSTANCES.sub("", lines[index]) == CIRCUMSTANCES.sub("", alone[index])


@pytest.mark.parametrize("killed", [1, 2])
def test_a_killed_replica_loses_and_repeats_nothing(namespace, flags, killed):
    with under_way(namespace, *flags) as process, JOURNAL.open() as journal:
        replicas = replicas_in(namespace)
        for process_id in replicas[:killed]:
            os.kill(process_id, signal.SIGKILL)
        for process_id in replicas[killed:]:  # Alone, it could finish the file before the restart.
            os.kill(process_id, signal.SIGSTOP)
            try:
                wait_until(lambda: ERRORS.read_text().count(" is up: ") == 3, 300)
            finally:
                os.kill(process_id, signal.SIGCONT)
        out, err = process.communicate(timeout=300)[0], ERRORS.read_text()
        entries = [json.loads(line) for line in journal.readlines()[1:]]  # It is deleted, but still open.
    assert process.returncode == 0 and f"Answered {REQUESTS} of {REQUESTS}" in out, err
    assert 3 <= err.count(" is up: ") <= 2 + killed and err.count(" is down: ") == killed
    ours = r"replica-\d is up: |warning: replica-\d is down: |\d+ of \d+ requests done"
    assert [line for line in err.splitlines() if not re.match(ours, line)] == []
    assert out.startswith("Replicas ") and "raylet" not in out
    assert len({entry["fingerprint"] for entry in entries}) == len(entries) == REQUESTS
    check_against_one_engine(flags, [entry["record"]["response"] for entry in entries])
    assert namespace.attempts_to_leave() == 0
    assert namespace.processes_left() == {}


def test_a_run_on_two_nodes_is_interrupted_and_resumed_on_none(two_nodes, flags):
    sides = (two_nodes.head, two_nodes.worker)
    with under_way(two_nodes.head, *flags, "--ray-address", two_nodes.address) as process:
        assert [len(replicas_in(side)) for side in sides] == [1, 1]
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=120)
    kept, err = journaled(), ERRORS.read_text()
    assert process.returncode == 130 and "Traceback" not in err
    assert "add --resume" in err and len(kept) < REQUESTS
    assert main([*flags, "-o", "out.jsonl", "--resume"]) == 0
    check_against_one_engine(flags, kept)
    wait_until(lambda: not any(map(replicas_in, sides)))


def test_too_few_processors(two_nodes, flags):
    cluster = ["--replicas", "9", "--ray-address", two_nodes.address]
    ran = two_nodes.head.run([sys.executable, "-m", "fleetwing", *flags, "-o", "out", *cluster], check=False)
    [line] = ran.stderr.splitlines()
    assert ran.returncode == 1 and "too few free processors" in line


def error_of_a_shrunken_cluster():
    from fleetwing.cluster import deployment

    with mock.patch.object(deployment, "serve"), mock.patch.object(deployment, "ray") as ray:
        handle = deployment.ServeHandle("replica-0", fleet_cpus=4)
        ray.cluster_resources.return_value = {"CPU": 4.0}
        handle.check_room()
        ray.cluster_resources.return_value = {"CPU": 2.0}
        with pytest.raises(EngineError) as raised:
            handle.check_room()
    return str(raised.value)


def test_a_replica_has_no_room_once_the_cluster_is_smaller_than_its_fleet(namespace):
    assert "leaving 2 of the 4 processors" in namespace.call(error_of_a_shrunken_cluster)
