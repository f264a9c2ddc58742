"""Beside requests with images, the server goes on answering and keeps to its memory."""

import gc
import json
import os
import threading
import tracemalloc
from contextlib import ExitStack, closing

import pytest
from PIL import PngImagePlugin
from support.pictures import file_bytes, turn, url_part
from support.random_vision_models import random_image, save_random_smolvlm

from fleetwing.engine.memory import INTERPRETER_BYTES, STORED_RESPONSE_BYTES

CHAT = "/v1/chat/completions"
FIXED_BYTES = INTERPRETER_BYTES + STORED_RESPONSE_BYTES + 140_000_000  # with the room for preparing a request
CAT = random_image(48, 48, 1)


def asking(*items):
    return {"messages": [turn(*items)], "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_smolvlm(tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize(("passing", "requests"), [(0, 4), (1, 1)], ids=["to check it", "to encode it"])
def test_short_requests_do_not_wait_while_a_large_image_is_decoded(
    start, folder, monkeypatch, passing, requests
):
    server = start(folder=folder, memory=FIXED_BYTES + (256 << 20))
    load, decoded, stuck, go_on = PngImagePlugin.PngImageFile.load, [], threading.Event(), threading.Event()

    def slow_load(image):
        if image.tile and image.width > 1000:
            decoded.append(image.size)
            if len(decoded) > passing:
                stuck.set()
                go_on.wait(30)
                stuck.clear()
        return load(image)

    large = asking(url_part(CAT.resize((2400, 2000), 0)))
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", slow_load)
    with ExitStack() as stack:
        stack.callback(go_on.set)
        waiting = [stack.enter_context(closing(server.send("POST", CHAT, large))) for _ in range(requests)]
        assert stuck.wait(30)
        server.wait_until(lambda: len(server.service._preparing) + len(server.service._open) == requests)
        assert server.call("GET", "/health").status == 200
        for short in (asking("Hi"), asking(url_part(CAT))):
            assert server.call("POST", CHAT, short).status == 200
        assert stuck.is_set()
        go_on.set()
        assert {each.getresponse().status for each in waiting} == {200}


def test_bodies_beyond_the_budget_wait_unread_and_are_all_answered(start, folder):
    server = start(folder=folder, memory=FIXED_BYTES + (64 << 20))
    bodies, statuses = server.service.bodies, []
    photo = json.dumps(asking(url_part(file_bytes(CAT, "JPEG") + os.urandom(3 << 20))))
    clients = [
        threading.Thread(target=lambda: statuses.append(server.call("POST", CHAT, photo).status))
        for _ in range(18)
    ]
    server.gate.hold_after(0)
    for client in clients:
        client.start()
    server.wait_until(lambda: len(server.service._open) + getattr(bodies, "_waiting", 0) == len(clients))
    assert 0 < bodies.held_bytes < 32 << 20
    assert server.call("POST", "/tokenize", {"prompt": "Hi"}).status == 200
    server.gate.open()
    for client in clients:
        client.join()
    assert statuses == [200] * len(clients)
    server.wait_until(lambda: bodies.held_bytes == 0)

    refusal = server.call("POST", CHAT, "", {"Content-Length": str(40 << 20)})
    assert refusal.status == 413 and "--memory" in refusal.text


def test_a_request_that_has_ended_leaves_nothing_for_the_collector(start, folder):
    server, padding = start(folder=folder), os.urandom(3 << 20)
    sound, damaged = (url_part(file + padding) for file in (file_bytes(CAT), b"GIF"))
    bodies = [asking(sound), asking(sound, damaged), asking(sound) | {"n": 0}, asking(sound, "word " * 9999)]
    bodies = [*map(json.dumps, bodies), json.dumps(asking(sound))[:-1]]
    gc.disable()
    tracemalloc.start()
    try:
        assert [server.call("POST", CHAT, body).status for body in bodies] == [200, 400, 400, 400, 400]
        assert server.call("POST", CHAT, asking("Hi")).status == 200
        server.wait_until_idle()
        assert max(trace.size for trace in tracemalloc.take_snapshot().traces) < len(padding)
    finally:
        tracemalloc.stop()
        gc.enable()
