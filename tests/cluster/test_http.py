"""The server's routes over replicas, through the official clients."""

import http.client
import json
import threading
from contextlib import closing, contextmanager

import openai
import pytest
from cluster.local_cloud import LocalTransport
from cluster.local_replicas import PATIENCE, LocalReplicas, wait_until
from support.api_clients import CHATS
from support.random_models import save_random_llama
from support.random_vision_models import save_tokenizer

from fleetwing.backends.split import runner as split_runner
from fleetwing.cluster.runtime import FleetService
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.config import EngineConfig
from fleetwing.server.app import Server, bind
from fleetwing.server.models import ModelOffer
from fleetwing.server.settings import ServerSettings

HELLO = [{"role": "user", "content": "Hello " * 40}]


class Served:
    def __init__(self, port, chat, replicas):
        self.port, self.chat, self.replicas = port, chat, replicas

    @contextmanager
    def response(self, path, method="GET", key="key"):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, headers={"Authorization": f"Bearer {key}"})
            yield connection.getresponse()

    def status(self, *request):
        with self.response(*request) as response:
            return response.status

    def text(self, path):
        with self.response(path) as response:
            return response.read().decode()


@contextmanager
def serving(folder, adapter_dir=None, **options):
    settings = ServerSettings(port=0, api_keys=["key"], management=True, adapter_dir=adapter_dir)
    replicas, cluster = LocalReplicas(), ClusterSettings(replicas=2, router="round-robin")
    config = EngineConfig.resolve(threads=1, **options)
    with replicas.in_place_of_ray():
        service = FleetService(ModelOffer("tiny", str(folder), config), settings, cluster)
        service.start()
    with bind(settings) as listener, closing(service):
        server, port = Server(service), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0
            ) as client:
                yield Served(port, client.chat.completions.create, replicas)
        finally:
            service.cancel_all()
            server.should_exit = True
            thread.join(PATIENCE)


@pytest.fixture
def served(tiny_folder, adapter_dir, shared_tokenizers):
    with serving(tiny_folder, adapter_dir) as running:
        yield running


def texts_of_both_replicas(served, model):
    replies = [served.chat(model=model, messages=HELLO, max_tokens=6, temperature=0) for _ in range(2)]
    return {reply.choices[0].message.content for reply in replies}


def test_management_reaches_every_replica_and_metrics_add_them_up(served):
    assert served.status("/admin/adapters/poet", "PUT") == 200
    [plain], [adapted] = (texts_of_both_replicas(served, model) for model in ("tiny", "poet"))
    assert plain != adapted
    assert served.status("/admin/adapters/poet", "DELETE") == 200
    with pytest.raises(openai.NotFoundError):
        served.chat(model="poet", messages=HELLO)

    engines = [served.replicas.engine(name) for name in served.replicas.handles]
    queried = sum(engine.cache_stats().queried_tokens for engine in engines)
    assert json.loads(served.text("/admin/cache"))["queried_tokens"] == queried
    metrics = served.text("/metrics")
    assert f"fleetwing_batch_size_count {float(sum(engine.status().steps for engine in engines))}" in metrics
    assert 'fleetwing_replica_up{replica="replica-1",role="both"} 1.0' in metrics

    with served.response("/admin/cache/events") as response:
        unseen = {(name, kind) for name in served.replicas.handles for kind in ("created", "stored")}
        events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())
        while unseen:
            event = next(events)
            unseen.discard((event["replica"], event["kind"]))


def test_every_protocol_has_the_same_conversation_on_either_replica(served):
    conversations = []
    for kind in CHATS:
        with kind(f"http://127.0.0.1:{served.port}", key="key", most=8) as chat:
            chat.say("Hello")
            first = chat.ask(stream=True)
            chat.say("Again")
            conversations.append((first, chat.ask(stream=False)))
    assert conversations == [conversations[0]] * len(CHATS) and conversations[0][1].text
    assert all(served.replicas.engine(name).status().steps for name in served.replicas.handles)


def test_a_client_that_leaves_frees_its_replica(served):
    with served.chat(
        model="tiny", messages=HELLO, stream=True, extra_body={"ignore_eos": True, "speculate": False}
    ) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    served.replicas.wait_until_nothing_is_held()
    assert served.replicas.engine("replica-0").status().steps < 1900  # The context has room for more.
    wait_until(lambda: 'fleetwing_outputs_total{finish_reason="cancelled"} 1.0' in served.text("/metrics"))


def test_refusals_come_from_the_driver_and_health_from_the_replicas(served):
    assert served.status("/v1/models", "GET", "wrong") == 401
    with pytest.raises(openai.BadRequestError, match="regex"):
        served.chat(model="tiny", messages=HELLO, extra_body={"regex": "("})
    served.replicas.break_engine("replica-0")
    assert len(texts_of_both_replicas(served, "tiny")) == 1
    assert served.status("/health") == 200
    served.replicas.break_engine("replica-1")
    wait_until(lambda: served.status("/health") == 503)
    served.replicas.handles["replica-1"].restart()
    wait_until(lambda: served.status("/health") == 200)


def test_a_lost_cloud_is_not_blamed_on_the_request(tmp_path, monkeypatch):
    save_tokenizer(folder := save_random_llama(tmp_path, num_hidden_layers=3, vocab_size=320), "smolvlm")
    transports = []
    monkeypatch.setattr(
        split_runner, "open_transport", lambda *_: transports.append(LocalTransport()) or transports[-1]
    )
    with serving(folder, quantization="none", edge_first_layers=1, cloud_timeout=0.1) as served:
        assert served.status("/health") == 200
        for transport in transports:
            transport.failure = ConnectionError("The node is gone")
        wait_until(lambda: served.status("/health") == 503)
        hello = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}
        with pytest.raises(openai.InternalServerError, match=r"503.*did not come back"):
            served.chat(**hello)
        with pytest.raises(openai.APIError) as raised:
            list(served.chat(**hello, stream=True))
        assert raised.value.code == "cloud_lost"
        transports[0].restart()
        wait_until(lambda: served.status("/health") == 200)


def test_each_replica_keeps_users_apart(served):
    def cached(user):
        messages = [{"role": "system", "content": "rule " * 70}, {"role": "user", "content": "mine " * 70}]
        replies = [served.chat(model="tiny", messages=messages, max_tokens=1, user=user) for _ in range(2)]
        return {reply.usage.prompt_tokens_details.cached_tokens for reply in replies}

    assert [cached(user) for user in ("one", "one", "other")] == [{0}, {128}, {64}]
