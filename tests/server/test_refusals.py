"""Bad input, and callers that should not be served."""

import json
import os
from contextlib import closing

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.server.app import bind
from fleetwing.server.models import ModelOffer
from fleetwing.server.service import Service
from fleetwing.server.settings import ServerSettings

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b"\xff", "not valid UTF-8"),
        (CHAT, b'{"temperature": NaN}', "NaN is not a finite number"),
        (CHAT, b'{"n": 1, "n": 2}', "appears twice"),
        (CHAT, b"[" * 100_000, "nested deeper"),
        (CHAT, b'{"seed": ' + b"9" * 5000 + b"}", "not a finite number"),
        (CHAT, HELLO | {"n": 129}, "n: should be less than or equal to 128"),
        (CHAT, HELLO | {"temprature": 0}, "did you mean 'temperature'"),
        (CHAT, HELLO | {"chat_template": "{{ 1 }}"}, "a template in a request"),
        (CHAT, HELLO | {"adapter": "../poet"}, "No adapter is named"),
        (CHAT, HELLO | {"json_schema": {"description": "x" * 300_000}}, "characters long"),
        (CHAT, HELLO | {"regex": "(", "stream": True}, "regex"),
        (CHAT, HELLO | {"tool_choice": "required"}, "there are no tools"),
        (CHAT, HELLO | {"\ud800": 1, "stop": "\ud800"}, "Unicode"),
        (TEXT, {"prompt": "\ud800"}, "Unicode"),
        (TEXT, {"prompt": ["fine", [10**6]]}, "this model's ids"),
        (TEXT, {"prompt": []}, "empty"),
        ("/detokenize", {"tokens": [10**6]}, "this model's ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_400_and_its_cause(server, path, body, message):
    response = server.call("POST", path, body)
    assert response.status == 400
    assert response.body["error"]["type"] == "invalid_request_error"
    assert message.lower() in response.body["error"]["message"].lower()


def test_a_long_prompt_is_refused_before_any_stream_starts(server):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 256 .* has 300 tokens"
    ) as caught:
        server.client.completions.create(model="tiny", prompt=[5] * 300, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/admin/cache", 404), ("GET", CHAT, 405)])
def test_the_router_answers_with_an_error_body_too(server, method, path, status):
    response = server.call(method, path)
    assert (response.status, set(response.body["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize(
    ("method", "path", "advice"),
    [
        ("POST", "/chat/completions", "must end in /v1"),
        ("GET", "/v1/v1/models", "must not end in"),
        ("GET", CHAT, "takes POST"),
        ("POST", "/v1/moderations", "/openapi.json"),
        ("GET", "/admin/cache", "--management"),
    ],
)
def test_a_wrong_route_gets_advice(server, method, path, advice):
    assert advice in server.call(method, path).body["error"]["message"]


def test_a_large_body_is_refused_whether_or_not_it_declares_its_length(start):
    server = start(max_body_bytes=1000)
    assert server.call("POST", CHAT, b"", {"Content-Length": str(10**12)}).status == 413
    assert server.call("POST", CHAT, iter([b" " * 600] * 2)).status == 413
    assert server.call("POST", CHAT, iter([b" " * 600, json.dumps(HELLO).encode()])).status == 200


def test_a_body_that_never_arrives_times_out(start):
    assert start(stall_seconds=0.05).call("POST", CHAT, b"{", {"Content-Length": "9"}).status == 408


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(server, headers, status):
    assert server.call("POST", CHAT, HELLO, headers).status == status


def test_a_key_guards_all_but_health_and_the_page(start):
    origin = {"Origin": "https://app.example"}
    server = start(
        api_keys=["sesame"],
        management=True,
        allowed_origins=[origin["Origin"]],
        allowed_hosts=["llm.example"],
    )
    routes = server.call("GET", "/openapi.json", headers={"Authorization": "Bearer sesame"}).body["paths"]
    for path, methods in {**routes, "/openapi.json": ["get"]}.items():
        for method in methods:
            for headers in ({}, {"Authorization": "Bearer sesamé"}):
                status = server.call(method.upper(), path, headers=headers).status
                assert status == (200 if path == "/health" else 401), path
    for host in ("LLM.example", "host.docker.internal:8000"):
        assert server.call("GET", "/", headers={"Host": host}).status == 200
    assert server.client.chat.completions.create(model="tiny", **HELLO).choices

    preflight = server.call("OPTIONS", CHAT, headers=origin | {"Access-Control-Request-Method": "POST"})
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Origin")) == (200, origin["Origin"])
    assert server.call("GET", "/health", headers=origin).status == 200
    assert server.call("GET", "/health", headers={"Origin": "https://other.example"}).status == 403


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"api_keys": [""]}, "--api-key"),
        ({"allowed_origins": ["app.example"]}, "--allow-origin"),
        ({"allowed_hosts": ["llm.example:80"]}, "--allow-host"),
        ({"adapter_dir": "."}, "needs --management"),
        ({"pace": True}, "needs tpot_target"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(keywords, message):
    with pytest.raises(ConfigError, match=message):
        Service([ModelOffer("tiny", "no-such-folder", EngineConfig())], ServerSettings(**keywords))


def test_a_port_in_use_is_explained(server):
    with (
        pytest.raises(ConfigError, match="change --host or --port"),
        closing(bind(ServerSettings(port=server.port))),
    ):
        pass


def fuzz(operation, check):
    """`SCHEMATHESIS_EXAMPLES` makes it a long run."""
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])
    examples = int(os.environ.get("SCHEMATHESIS_EXAMPLES", "12"))
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    has_inputs = operation.path_parameters or operation.body
    send = given(case=cases if has_inputs else operation.as_strategy())(check)
    seed(0)(settings(max_examples=examples, phases=[Phase.generate], **quiet)(send))()


@pytest.mark.parametrize(
    ("path", "sound"),
    [
        (CHAT, HELLO),
        (TEXT, {"prompt": "Once", "max_tokens": 1}),
        ("/tokenize", {"messages": HELLO["messages"]}),
        ("/detokenize", {"tokens": [1]}),
    ],
)
def test_no_generated_request_gets_a_server_error(server, path, sound):
    statuses = set()

    def send(case):
        # A body that is random all through fails its first check, so each field is also tried alone.
        fields = case.body.items() if isinstance(case.body, dict) else ()
        for body in (case.body, *(sound | {key: value} for key, value in fields)):
            case.body = body
            statuses.add(case.call_and_validate(checks=[not_a_server_error]).status_code)

    fuzz(schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"], send)
    assert statuses >= {200, 400}


def test_nor_does_any_other_route(start, adapter_dir):
    server, paths = start(management=True, adapter_dir=adapter_dir), set()

    def send(case):
        paths.add(case.path)
        case.call_and_validate(checks=[not_a_server_error])

    for found in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations():
        if found.ok().method.upper() != "POST" and not found.ok().path.endswith(
            "/events"
        ):  # That never ends.
            fuzz(found.ok(), send)
    assert paths >= {"/v1/models/{name}", "/admin/adapters/{name}", "/admin/cache", "/metrics"}


def test_the_log_has_the_code_of_a_refusal(server, caplog):
    with caplog.at_level("INFO", "fleetwing"):
        assert server.call("POST", "/v1/responses", {"model": "gpt-4o", "input": "Hi"}).status == 404
        server.wait_until(lambda: "error=model_not_found" in caplog.text)
    assert "gpt-4o" not in caplog.text
