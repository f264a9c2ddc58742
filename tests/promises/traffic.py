"""The workloads' requests as a server's clients send them, and calls to embed and rerank beside them."""

import json
import time
from contextlib import closing
from dataclasses import asdict, dataclass

from promises.workloads import DIGITS, Request
from support.pictures import url_part

from fleetwing.frontend.inputs import unstreamable_field


@dataclass
class Chat:
    """A chat completion. No other of its workload has its seed."""

    model: str
    request: Request
    prefers_stream: bool
    said: list | None = None  # each choice's reasoning, text and scores, unless the client left

    def send(self, server):
        body, patience = self._body(), self.request.cancelled_after
        with closing(server.send("POST", "/v1/chat/completions", body)) as connection:
            if patience is not None and not body["stream"]:
                time.sleep(patience / 1000)  # Its model may be loading still.
                return
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                if not body["stream"]:
                    self.said = _joined(json.load(response)["choices"], "message")
                elif patience is None:
                    *events, last = response.read().decode().replace("data: ", "").split("\n\n")[:-1]
                    assert last == "[DONE]"
                    self.said = _joined([c for each in events for c in json.loads(each)["choices"]], "delta")
                else:
                    for _ in range(patience):
                        response.readline()

    def assert_said(self, alone):
        expected = [(each.reasoning or "", each.text, each.logprobs or []) for each in alone.outputs]
        assert self.said == (expected if self.request.cancelled_after is None else None)

    def _body(self):
        def part(given):
            return url_part(given["image"]) if "image" in given else given

        params = self.request.params
        return {
            **{name: value for name, value in asdict(params).items() if value is not None},
            **self.request.options,
            "model": self.model,
            "messages": [each | {"content": [*map(part, each["content"])]} for each in self.request.messages],
            "stream": self.prefers_stream and not unstreamable_field(params),
            "logprobs": params.logprobs is not None,
            "top_logprobs": params.logprobs or 0,
        }


def _joined(choices, key):
    said = {}
    for choice in choices:
        reasoning, text, scores = said.get(choice["index"], ("", "", []))
        said[choice["index"]] = (
            reasoning + choice[key].get("reasoning_content", ""),
            text + choice[key].get("content", ""),
            scores + [each["logprob"] for each in (choice["logprobs"] or {"content": []})["content"]],
        )
    return [said[index] for index in sorted(said)]


@dataclass
class Pooling:
    """A call that embeds texts or, if it has a query, reranks them."""

    model: str
    texts: list[str]
    query: str | None
    adapter: str | None
    values: list | None = None

    @classmethod
    def draw(cls, rng, model, task, adapters=()):
        """Texts share their starts, and some are as short as those that an int8 encoder treats apart."""

        def text():
            return "12345" * rng.choice([0, 0, 14]) + " ".join(rng.choices(DIGITS, k=rng.choice([2, 9, 30])))

        texts = [text() for _ in range(rng.choice([1, 4, 12]))]
        return cls(model, texts, "4 2" if task == "rerank" else None, rng.choice([None, *adapters]))

    def send(self, server):
        body = {"model": self.model, "adapter": self.adapter}
        if self.query:
            reply = server.call("POST", "/v1/rerank", body | {"query": self.query, "documents": self.texts})
        else:
            reply = server.call("POST", "/v1/embeddings", body | {"input": self.texts})
        assert reply.status == 200, reply.text
        items = sorted(reply.body["data"], key=lambda item: item["index"])
        self.values = [item["relevance_score" if self.query else "embedding"] for item in items]

    def assert_same(self, plain):
        if self.query:
            assert self.values == [float(plain.rerank(self.query, text)[0]) for text in self.texts]
        else:
            assert self.values == [plain.embed(text, adapter=self.adapter)[0].tolist() for text in self.texts]
