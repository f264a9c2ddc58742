"""Real servers on loopback. They run on a thread of the test's process, so a test can hold their engine."""

import http.client
import json
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from functools import partial

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families
from support.gates import PATIENCE, Gate, wait_until

from fleetwing import LLM
from fleetwing.config import EngineConfig
from fleetwing.server.app import Server, bind
from fleetwing.server.models import ModelOffer
from fleetwing.server.service import Service
from fleetwing.server.settings import ServerSettings

THINKING_TAGS = ("<think>", "</think>")


def pytest_configure(config):
    # The client marks /v1/completions so, and evaluation harnesses depend on it all the same.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    scores = choice.logprobs and [entry.model_dump() for entry in choice.logprobs.content]
    reasoning = getattr(message, "reasoning_content", None)
    return choice.index, message.role, message.content or "", reasoning, calls, scores, choice.finish_reason


class LiveServer:
    wait_until = staticmethod(wait_until)

    def __init__(self, service, server, port, key):
        self.service, self.uvicorn, self.port = service, server, port
        self.runtime = service.lone_runtime
        self.engine = self.runtime and self.runtime.engine
        self.gate = self.engine and Gate(self.engine.runner)
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def send(self, method, path, body=None, headers=None):
        """Gives the connection, with the response still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def call(self, *request, **options):
        """Gives the response, with its whole body as `text`, and parsed as `body` if it is JSON."""
        with closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        if response.getheader("content-type") == "application/json":
            response.body = json.loads(response.text, parse_constant=pytest.fail)
        return response

    def chat_both_ways(self, messages, model="tiny", **fields):
        """The unstreamed completion, having checked that the client's own joining of the stream equals it."""
        create = partial(
            self.client.chat.completions.create, model=model, messages=messages, extra_body=fields
        )
        plain, state = create(), ChatCompletionStreamState()
        for chunk in create(stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot
        assert list(map(summary, streamed.choices)) == list(map(summary, plain.choices))
        assert (streamed.model, streamed.usage.total_tokens) == (plain.model, plain.usage.total_tokens)
        return plain

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == f"fleetwing_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_until_idle(self):
        wait_until(lambda: not self.uvicorn.server_state.tasks)
        wait_until(lambda: self.engine.cache_stats().held_blocks == 0)


@contextmanager
def live_server(folder=None, *, models=None, **keywords):
    """`models` are several to serve, by name. Each is a folder, or a dict of that and its own settings."""
    own = {field.name: keywords.pop(field.name) for field in fields(ServerSettings) if field.name in keywords}
    settings, offers = ServerSettings(**{"port": 0} | own), []
    for name, given in (models or {"tiny": folder}).items():
        options = dict(given) if isinstance(given, dict) else {"folder": given}
        location, stays = str(options.pop("folder")), options.pop("keep_loaded", False)
        config = EngineConfig.resolve(threads=1, **keywords | options)
        offers.append(ModelOffer(name, location, config, keep_loaded=stays, own_options=frozenset(options)))
    with bind(settings) as listener, closing(Service(offers, settings)) as service:
        service.start()
        server = Server(service)
        live = LiveServer(service, server, listener.getsockname()[1], own.get("api_keys", ["unused"])[0])
        threads = [
            threading.Thread(target=service.loader.work),
            threading.Thread(target=server.run, args=([listener],)),
        ]
        for thread in threads:
            thread.start()
        try:
            wait_until(lambda: server.started)
            yield live
        finally:
            if live.gate:
                live.gate.open()
            live.client.close()
            server.abort()
            threads[1].join(PATIENCE)
            service.loader.stop()
            threads[0].join(PATIENCE)


@pytest.fixture(scope="session")
def engine_options(adapter_dir):
    return {
        "adapters": {"pirate": adapter_dir / "pirate"},
        "thinking_tags": THINKING_TAGS,
        "max_model_len": 256,
    }


@pytest.fixture(scope="session")
def serve(tiny_folder):
    return partial(live_server, folder=tiny_folder)


@pytest.fixture(scope="module")
def server(serve, engine_options):
    with serve(**engine_options) as server:
        yield server


@pytest.fixture(scope="module")
def llm(tiny_folder, engine_options):
    """The same model and options as `server`, through the Python API."""
    with LLM(tiny_folder, threads=1, **engine_options) as llm:
        yield llm


@pytest.fixture
def start(serve):
    """Starts a server for this test alone. It takes server settings and the keywords of `LLM` together."""
    with ExitStack() as stack:
        yield lambda **keywords: stack.enter_context(serve(**keywords))
