"""Clients that leave, lag or crowd in, and a server that fails or is told to stop."""

import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest

from benchmarks.shared import soaking
from fleetwing.server import handler

TEXT = "/v1/completions"
LONG = {"prompt": "Once", "max_tokens": 1500, "ignore_eos": True}
SHORT = {"prompt": "Once", "max_tokens": 2}


def events(connection):
    with closing(connection):
        lines = connection.getresponse().read().decode().split("\n\n")[:-1]
    return [line.removeprefix("data: ") for line in lines]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [[5], [5] * 400], ids=["decode", "prefill"])
def test_work_stops_within_a_step_of_the_client_leaving(start, monkeypatch, prompt, stream):
    server, cancelled = start(max_step_tokens=16), []
    cancel = server.engine.cancel
    monkeypatch.setattr(server.engine, "cancel", lambda id: cancelled.append(cancel(id)))
    server.gate.hold_after(3)
    with closing(server.send("POST", TEXT, LONG | {"prompt": prompt, "stream": stream})):
        server.wait_until(server.gate.holding.is_set)
        assert server.call("GET", "/health").status == 200
    server.wait_until(lambda: cancelled)
    server.gate.open()
    server.wait_until_idle()
    assert server.gate.steps == 4
    assert server.metric("http_requests_total", status="499") == 1


def test_a_full_queue_answers_429_until_it_has_room(start):
    server = start(max_batch_size=1, max_queue=1)
    server.gate.hold_after(0)
    streams = [server.client.completions.create(model="tiny", stream=True, **SHORT) for _ in range(2)]
    with pytest.raises(openai.RateLimitError) as caught:
        server.client.completions.create(model="tiny", **SHORT)
    assert caught.value.response.headers["Retry-After"] == "1"
    server.gate.open()
    assert all(list(stream)[-1].choices[0].finish_reason for stream in streams)
    assert server.call("POST", TEXT, SHORT).status == 200


def test_bodies_read_together_cannot_overfill_the_queue_with_their_prompts(start, monkeypatch):
    server, all_read = start(max_batch_size=1, max_queue=3), threading.Barrier(3, timeout=60)
    prepare = handler.prepare

    def prepare_together(*arguments):
        all_read.wait()
        return prepare(*arguments)

    monkeypatch.setattr(handler, "prepare", prepare_together)
    server.gate.hold_after(0)
    body = SHORT | {"prompt": ["Once"] * 5, "stream": True}
    with ExitStack() as stack:
        sent = [stack.enter_context(closing(server.send("POST", TEXT, body))) for _ in range(3)]
        assert sorted(each.getresponse().status for each in sent) == [200, 200, 429]


@pytest.mark.parametrize("heavy", [{"n": 64}, {"prompt": ["Once"] * 256}], ids=["choices", "prompts"])
def test_a_short_request_gets_the_next_step_beside_a_heavy_one(start, heavy):
    server = start(max_queue=64, speculation="off")
    server.gate.hold_after(3)
    with closing(server.send("POST", TEXT, LONG | heavy | {"max_tokens": 40})):
        server.wait_until(server.gate.holding.is_set)
        short = server.send("POST", TEXT, SHORT | {"max_tokens": 1, "stream": True})
        with closing(short), short.getresponse() as response:
            assert response.status == 200
            ended_after = []
            [*server.service._open][-1].add_done_callback(lambda _: ended_after.append(server.gate.steps))
            server.gate.open()
            server.wait_until(lambda: ended_after)
    assert ended_after == [3 + 2]  # the step that was under way, and its own


def test_a_body_with_many_prompts_fills_no_queue_while_it_is_cancelled(start, monkeypatch):
    server, cancelled = start(max_queue=64), threading.Event()
    cancel = server.runtime.cancel
    monkeypatch.setattr(server.runtime, "cancel", lambda processors: (cancel(processors), cancelled.set()))
    server.gate.hold_after(0)
    with closing(server.send("POST", TEXT, LONG | {"prompt": ["Once"] * 256})):
        server.wait_until(server.gate.holding.is_set)
    server.wait_until(cancelled.is_set)
    with closing(server.send("POST", TEXT, SHORT | {"stream": True})) as short:
        assert short.getresponse().status == 200
        server.gate.open()


def clogged_stream(server, stream=True):
    """A stream that no one reads, with far more in it than the buffers on its way can hold."""
    server.gate.hold_after(0)
    connection = server.send("POST", TEXT, LONG | {"stream": stream, "logprobs": 20, "max_tokens": 800})
    server.wait_until(server.gate.holding.is_set)
    for accepted in list(server.uvicorn.server_state.connections):
        accepted.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    server.gate.open()
    return connection


def test_a_slow_reader_holds_no_place_and_loses_nothing(start):
    server = start(max_batch_size=1, max_queue=0)
    connection = clogged_stream(server)
    server.wait_until(lambda: server.metric("generated_tokens_total") == 800)
    assert server.call("POST", TEXT, SHORT).status == 200
    server.wait_until(lambda: server.metric("http_requests_total", route=TEXT))  # counted after its response
    assert server.metric("http_requests_total", route=TEXT) == 1  # The first is still being sent.
    *chunks, last = events(connection)
    assert (len(chunks), last) == (801, "[DONE]")


@pytest.mark.parametrize("stream", [True, False])
def test_a_reader_that_stalls_is_dropped(start, stream):
    server = start(stall_seconds=0.1)
    with closing(clogged_stream(server, stream)):
        server.wait_until(lambda: not server.uvicorn.server_state.connections)
    server.wait_until_idle()


def test_bodies_that_are_still_arriving_share_a_limit(start):
    server = start(max_body_bytes=1000)
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(closing(server.send("POST", TEXT, b" " * 999, {"Content-Length": "1000"})))
        server.wait_until(lambda: server.service.bodies.held_bytes == 16 * 999)
        assert server.call("POST", TEXT, SHORT).status == 429
    server.wait_until(lambda: not server.service.bodies.held_bytes)
    assert server.call("POST", TEXT, SHORT).status == 200


def test_a_failed_engine_answers_everyone_and_turns_health_red(start):
    server = start()
    server.gate.hold_after(2)
    stream = server.client.completions.create(model="tiny", prompt="Once", max_tokens=99, stream=True)
    server.wait_until(server.gate.holding.is_set)
    with closing(server.send("POST", TEXT, LONG)) as unstreamed:
        server.wait_until(lambda: len(server.service._open) == 2)
        server.gate.failure = OSError("the device is gone")
        server.gate.open()
        with pytest.raises(openai.APIError, match="the device is gone"):
            list(stream)
        assert unstreamed.getresponse().status == 503
    assert server.call("GET", "/health").status == server.call("POST", TEXT, SHORT).status == 503
    assert server.metric("engine_up") == 0


def test_a_bug_in_a_route_is_a_500_with_an_error_body(server, monkeypatch):
    monkeypatch.setattr(handler, "prepare", lambda *_: 1 / 0)
    response = server.call("POST", TEXT, SHORT)
    assert (response.status, response.body["error"]["type"]) == (500, "server_error")
    assert response.getheader("X-Request-Id") in response.body["error"]["message"]


def test_a_drain_that_runs_out_of_time_ends_streams_with_an_error(start, monkeypatch):
    server = start(drain_seconds=0)
    cancel = server.engine.cancel
    monkeypatch.setattr(server.engine, "cancel", lambda id: (cancel(id), server.gate.open()))
    server.gate.hold_after(2)
    connection = server.send("POST", TEXT, LONG | {"stream": True})
    server.wait_until(server.gate.holding.is_set)
    server.uvicorn.handle_exit(signal.SIGTERM, None)
    assert json.loads(events(connection)[-1])["error"]["code"] == "shutting_down"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_the_command_drains_on_sigterm(tiny_folder):
    command = [sys.executable, "-m", "fleetwing", "serve", "-m", tiny_folder, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line))
            )
            with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
                stream = client.completions.create(
                    model=str(tiny_folder), prompt="", extra_body=LONG, stream=True
                )
                process.terminate()
                assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(60) == 0
            assert "generated=1500" in process.stderr.read()
        finally:
            process.kill()


def test_a_request_leaves_metrics_and_one_log_line_without_its_text(start, caplog):
    server = start()
    body = {"prompt": "zebra " * 40, "max_tokens": 5, "ignore_eos": True, "stream": True, "store": False}
    with caplog.at_level(logging.INFO, "fleetwing"):
        caplog.clear()
        ids = [server.call("POST", TEXT, body).getheader("X-Request-Id") for _ in range(2)]
        server.wait_until_idle()
    first, second = caplog.messages
    assert re.fullmatch(
        rf"POST {TEXT} 200 \S+ id={ids[0]} ignored=store model=tiny prompt=\d+ cached=0 generated=5 .*", first
    )
    assert "cached=0" not in second
    assert "zebra" not in caplog.text
    for name, value in {
        "generated_tokens_total": 10,
        "queue_seconds_count": 2,
        "first_token_seconds_count": 2,
        "between_tokens_seconds_count": 8,
        "batch_size_count": server.gate.steps,
    }.items():
        assert server.metric(name) == value, name
    assert server.metric("cache_reused_tokens_total") >= 32
    assert server.metric("cache_blocks", state="cached") > 0


def benchmark(*words):
    command = [sys.executable, "-m", "benchmarks", *map(str, words), "--threads", "1"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads memory from /proc")
def test_a_short_soak_through_every_protocol(tiny_folder, tmp_path):
    # A run this short is all warm-up, so only a gross leak could show.
    flags = ["--requests", 200, "--clients", 16, "--most-growth-mib", 64, "--json", tmp_path / "soak.json"]
    run = benchmark("soak", "--model", tiny_folder, *flags)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "soak.json").read_text())
    assert len(report["measured"]["requests"]) == 8
    assert [row[0] for row in report["tables"][0][1:]] == [
        "Chat completions",
        "Responses",
        "Messages",
        "Ollama",
    ]


@pytest.mark.parametrize(
    ("texts", "holds"),
    [("aa", True), (["a", None, "a"], True), ("aab", False), ("a", False), (["", ""], False)],
)
def test_a_soak_fails_unless_it_has_compared_texts_and_found_them_equal(texts, holds):
    assert soaking.same_answers((0, text) for text in texts).holds == holds


def test_stored_responses_show_in_the_metrics(start):
    server = start()
    id = server.client.responses.create(model="tiny", input="Hello", max_output_tokens=2).id
    assert server.metric("stored_response_bytes") > 1000
    server.client.responses.delete(id)
    assert server.metric("stored_response_bytes") == 0


@pytest.mark.skipif(sys.platform != "linux", reason="It reads peak memory from /proc")
def test_the_soak_of_heavy_requests_gives_a_row_and_an_exit_code(tiny_folder):
    run = benchmark("heavy-requests", "--model", tiny_folder, "--cases", "choices", "--stretch", 0.1)
    # Whether it passes depends on the time that it takes, which is for the benchmark to judge.
    row = re.fullmatch(r"\| choices \| (200|cut off) \|.* MiB \| (pass|FAIL.*) \|", run.stdout.split("\n")[2])
    assert row and run.returncode == (row[2] != "pass"), run.stdout + run.stderr
