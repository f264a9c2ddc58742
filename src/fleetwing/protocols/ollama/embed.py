"""The bodies and replies of `/api/embed`, and of `/api/embeddings`, its older form for one text."""

from array import array
from typing import Annotated

from pydantic import BeforeValidator, Field

from fleetwing.frontend.pooling import PoolingCall, PoolingRequest
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.validation import Items, Positive
from fleetwing.protocols.ollama.keep_alive import KeepAlive
from fleetwing.protocols.pooling import MAX_TEXTS, PoolingBody

_Texts = Annotated[Items[str], Field(max_length=MAX_TEXTS)]


def _listed(given: object) -> object:
    """No text at all only loads the model."""
    return [given] * bool(given) if isinstance(given, str) else given


class _OllamaPoolingBody(PoolingBody):
    """The fields of both bodies."""

    keep_alive: KeepAlive | None = None

    @property
    def idle_seconds(self) -> float | None:
        return self.keep_alive


class OllamaEmbedBody(_OllamaPoolingBody):
    """The body of `/api/embed`."""

    operation, list_key = "ollama_embed", "embeddings"

    input: Annotated[_Texts, BeforeValidator(_listed, json_schema_input_type=str | _Texts)] | None = None
    dimensions: Positive | None = None

    def request(self) -> PoolingRequest:
        return self._request(texts=self.input or [], field="input", dimensions=self.dimensions)

    def reply(self, call: PoolingCall, id: str, model: str) -> Json:
        vectors = [array("f", vector.tobytes()) for vector in call.vectors]
        return {"model": self.model or model, "prompt_eval_count": call.prompt_tokens, "embeddings": vectors}


class OllamaEmbeddingsBody(_OllamaPoolingBody):
    """The body of `/api/embeddings`."""

    operation, list_key = "ollama_embeddings", "embedding"

    prompt: str = ""

    def request(self) -> PoolingRequest:
        return self._request(texts=[self.prompt] * bool(self.prompt), field="prompt")

    def reply(self, call: PoolingCall, id: str, model: str) -> Json:
        return {"model": self.model or model, "embedding": call.vectors.ravel().tolist()}
