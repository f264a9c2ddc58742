"""What one client can learn, through the prefix cache, of what another has sent."""

import http.client
import json
from contextlib import closing

import pytest

from fleetwing import SamplingParams

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SYSTEM = {"role": "system", "content": "rule " * 70}
PRIVATE = {"role": "user", "content": "mine " * 70}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "far " * 70}}]


def cached(server, messages=(SYSTEM, PRIVATE), *, address="127.0.0.1", headers=None, **fields):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, source_address=(address, 0))
    with closing(connection):
        body = {"messages": messages, "max_tokens": 1} | fields
        connection.request("POST", CHAT, json.dumps(body), headers or {})
        return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyless(serve):
    with serve(management=True, allowed_origins=["https://named.example", "*"]) as server:
        yield server


def test_a_guess_at_part_of_a_block_changes_nothing_that_a_client_can_see(start):
    server = start(management=True)
    opening, secret = list(range(100, 140)), list(range(200, 216))

    def seen_by(salt, guess):
        """Each guess has a cache of its own, with the secret in it."""
        server.call("POST", TEXT, {"prompt": opening + secret, "max_tokens": 1, "cache_salt": salt})
        before, replies = server.call("GET", "/admin/cache").body, []
        for ending in ([], [1], [1, 2]):
            body = {"prompt": opening + guess + ending, "max_tokens": 1, "cache_salt": salt}
            replies.append(server.call("POST", TEXT, body).body)
        after = server.call("GET", "/admin/cache").body
        counts = [{k: v for k, v in reply["metrics"].items() if "seconds" not in k} for reply in replies]
        changes = {name: after[name] - before[name] for name in after if name != "hit_rate"}
        return [reply["usage"] for reply in replies], counts, changes

    right, wrong = seen_by("a", secret[:3]), seen_by("b", [7, 8, 9])
    assert right == wrong
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in right[0]] == [32, 32, 32]
    assert server.metric("cache_reused_tokens_total") == 6 * 32


def test_the_next_turn_still_computes_only_what_is_new(start):
    server, prompt = start(), list(range(100, 145))
    server.call("POST", TEXT, {"prompt": prompt, "max_tokens": 1})
    server.call("POST", TEXT, {"prompt": [*prompt, 1, 2, 3], "max_tokens": 1})
    assert server.engine.profile()["prefill"]["computed_tokens"] == len(prompt) + 3


def test_without_a_key_hosts_share_nothing(start):
    server = start()
    others = [
        {"address": "127.0.0.2"},
        {"headers": {"X-Forwarded-For": "192.0.2.7"}},
        {"headers": bearer("not checked")},
    ]
    assert [cached(server, **client) for client in ({}, *others)] == [0, 0, 0, 0]
    assert [cached(server, **client) for client in ({}, *others)] == [128] * 4


def test_keys_share_nothing_and_only_the_first_manages(start):
    server = start(api_keys=["one", "two"], management=True)
    assert [cached(server, headers=bearer(key), cache_salt="same") for key in ("one", "two")] == [0, 0]
    assert cached(server, headers=bearer("two"), cache_salt="same", address="127.0.0.2") == 128
    for path in ("/admin/cache", "/admin/cache/events"):
        assert server.call("GET", path, headers=bearer("two")).status == 403
    assert server.call("GET", "/admin/cache", headers=bearer("one")).status == 200


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_users_share_only_the_leading_system_prompt(server, field):
    users = [{field: "one"}, {field: "one"}, {field: "other"}, {}]
    assert [cached(server, cache_salt=field, **user) for user in users] == [0, 128, 64, 64]


def test_users_share_tools_but_no_later_system_message(server):
    def second_user(salt, messages, **fields):
        return [cached(server, messages, cache_salt=salt, user=user, **fields) for user in "ab"][1]

    assert second_user("tools", [{"role": "user", "content": "Hi"}], tools=TOOLS) >= 64
    assert second_user("later", [PRIVATE, SYSTEM, {"role": "user", "content": "Hi"}]) == 0


def test_users_share_nothing_of_a_raw_prompt(server):
    bodies = [{"prompt": "raw " * 70, "max_tokens": 1, "user": user} for user in "aab"]
    usages = [server.call("POST", TEXT, body).body["usage"] for body in bodies]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64, 0]


def test_python_has_the_same_users_and_the_same_answers(llm):
    params = [SamplingParams(max_tokens=4, logprobs=0, cache_user=user) for user in ("a", "a", "b", None)]
    results = [llm.chat([SYSTEM, PRIVATE], each)[0] for each in params]
    assert [result.num_cached_tokens for result in results[:3]] == [0, 128, 64]
    assert all(result.outputs == results[0].outputs for result in results)


@pytest.mark.parametrize(
    ("address", "headers", "status"),
    [
        ("127.0.0.2", {}, 200),
        ("192.0.2.1", {}, 200),  # the server's own
        ("192.0.2.7", {}, 403),
        ("192.0.2.7", {"X-Forwarded-For": "127.0.0.1"}, 403),
        ("127.0.0.1", {"X-Forwarded-For": "192.0.2.7"}, 403),
        ("127.0.0.1", {"Forwarded": "for=192.0.2.7"}, 403),
        ("127.0.0.1", {"Origin": "https://any.example"}, 403),
        ("127.0.0.1", {"Origin": "https://named.example"}, 200),
    ],
)
def test_without_a_key_only_this_machine_manages(keyless, monkeypatch, address, headers, status):
    """The connection is on loopback, but the application is told of other addresses."""
    config = keyless.uvicorn.config
    app = config.loaded_app

    async def from_elsewhere(scope, receive, send):
        await app(scope | {"client": (address, 1), "server": ("192.0.2.1", 1)}, receive, send)

    monkeypatch.setattr(config, "loaded_app", from_elsewhere)
    for path in ("/admin/cache/events", "/admin/adapters"):
        with closing(keyless.send("GET", path, headers=headers)) as connection:
            assert connection.getresponse().status == status
    assert keyless.call("GET", "/v1/models", headers=headers).status == 200
    keyless.wait_until_idle()
