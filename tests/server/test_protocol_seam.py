"""Another API needs only a protocol and a row of the registry. This one streams lines of JSON."""

import json

import pytest

from fleetwing import SamplingParams
from fleetwing.protocols.common.protocol import ApiProtocol, Finish, GenerationRequest, RequestBody, Text
from fleetwing.protocols.common.validation import Validator
from fleetwing.protocols.registry import PROTOCOLS

KEY = {"X-Key": "secret"}


class LinesBody(RequestBody):
    ask: str
    live: bool = False

    def request(self):
        params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
        return GenerationRequest(params=params, prompts=[self.ask], stream=self.live)


class LinesProtocol(ApiProtocol):
    operation, body, stream_type = "lines", LinesBody, "application/x-ndjson"
    api_key = staticmethod(lambda headers: headers.get("x-key", ""))
    validator = staticmethod(lambda: Validator({}, {}))
    error_body = staticmethod(lambda error: {"fault": str(error)})

    def whole_reply(self, choices, usage):
        [(_, events)] = choices
        return self._fields(events) | {"count": usage.generated_tokens}

    def stream_start(self):
        return iter(())

    def stream_update(self, index, events):
        yield json.dumps(self._fields(events)) + "\n"

    def stream_heartbeat(self):
        return "\n"

    def stream_end(self, choices, usage):
        yield json.dumps(self.whole_reply(choices, usage)) + "\n"

    def stream_error(self, error):
        return json.dumps(self.error_body(error)) + "\n"

    def _fields(self, events):
        said = "".join(event.text for event in events if isinstance(event, Text))
        return {"said": said, "done": any(isinstance(event, Finish) for event in events)}


@pytest.fixture
def lines(start, monkeypatch):
    monkeypatch.setitem(PROTOCOLS, "/lines", LinesProtocol)
    return start(api_keys=["secret"], max_model_len=256)


def test_its_replies_have_the_tokens_of_any_other_protocol(lines):
    body = {"prompt": "Once", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    [choice] = lines.call("POST", "/v1/completions", body, {"Authorization": "Bearer secret"}).body["choices"]
    whole = lines.call("POST", "/lines", {"ask": "Once"}, KEY).body
    assert whole == {"said": choice["text"], "done": True, "count": 5}

    stream = lines.call("POST", "/lines", {"ask": "Once", "live": True}, KEY)
    *parts, last = map(json.loads, stream.text.splitlines())
    assert stream.getheader("content-type") == "application/x-ndjson"
    assert ("".join(part["said"] for part in parts), parts[-1]["done"], last) == (choice["text"], True, whole)


def test_it_words_every_error_on_its_route(lines):
    for method, body, headers, status in (
        ("POST", {"ask": "Once"}, {}, 401),
        ("POST", {"aks": "Once"}, KEY, 400),
        ("POST", {"ask": "word " * 300}, KEY, 400),
        ("GET", None, KEY, 405),
    ):
        response = lines.call(method, "/lines", body, headers)
        assert (response.status, list(response.body)) == (status, ["fault"])

    lines.gate.failure = RuntimeError("broken")
    stream = lines.call("POST", "/lines", {"ask": "Once", "live": True}, KEY)
    assert "broken" in json.loads(stream.text)["fault"]
