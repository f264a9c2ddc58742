"""The bodies and replies of `/v1/embeddings`, as OpenAI has it, and of `/v1/rerank`, as Cohere and Jina do.

Neither streams nor generates, so a body gives a `PoolingRequest`, and later writes its own reply from the
finished `PoolingCall`. The server and batch files both use them. Errors have OpenAI's form.
"""

import base64
from abc import abstractmethod
from array import array
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NoReturn

import numpy as np
from pydantic import Field, field_validator

from fleetwing.frontend.pooling import PoolingCall, PoolingRequest
from fleetwing.protocols.common.json_text import Json, to_json
from fleetwing.protocols.common.validation import (
    FieldError,
    Integer,
    Items,
    JsonObject,
    Positive,
    Translation,
    Unsupported,
    Validator,
)

MAX_TEXTS = 2048  # in one body, as at OpenAI

_NO_TOKEN_IDS = (
    "should be text, not token ids, since a client's ids are seldom this model's and would give wrong "
    "vectors. LangChain's OpenAIEmbeddings sends text with check_embedding_ctx_length=False"
)
_ROLES = {"passage": "document", "search_document": "document", "search_query": "query"}


def _left_to_the_model(value: Any, body: Json) -> NoReturn:
    raise ValueError("the model's own files decide that; remove it")


_COMMON: dict[str, Translation] = {
    **dict.fromkeys(("normalize", "embd_normalize", "use_activation"), _left_to_the_model),
    "extra_body": lambda value, _: value if isinstance(value, dict) else None,
    "truncation": lambda value, _: {"truncate": value},  # Voyage's
    "truncate": lambda value, _: (
        {"truncate": value == "END"} if value in ("END", "NONE") else None
    ),  # NVIDIA's
}
_UNSUPPORTED = {
    "stream": Unsupported("streaming vectors or scores"),
    "messages": Unsupported("messages here", instead="text"),
    "add_special_tokens": Unsupported("leaving out the special tokens", (True,)),
    "truncation_side": Unsupported("choosing the side to cut"),
    "truncation_direction": Unsupported("choosing the side to cut"),
    "raw_scores": Unsupported("scores without their sigmoid"),
    "embed_dtype": Unsupported("vectors of another type", ("float32",)),
    "output_dtype": Unsupported("vectors of another type", ("float",)),
    "endianness": Unsupported("big-endian vectors", ("little", "native")),
    "instruction": Unsupported("a request's own instruction", instead="prompt_name, or put it in the text"),
    "task": Unsupported("this key", instead="prompt_name"),
    "late_chunking": Unsupported("late chunking"),
    "rank_fields": Unsupported("ranking by other fields", (["text"],), "documents that are strings"),
    "max_chunks_per_doc": Unsupported("splitting documents", (1,), "truncate"),
}


class PoolingBody(JsonObject):
    """The fields of both bodies."""

    operation: ClassVar[str]  # its name in `/openapi.json`
    list_key: ClassVar[str]  # that of the reply's list, which can be long

    model: str | None = None
    user: Any = None  # It is only compared.
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None  # vLLM's; -1 is the model's limit
    prompt_name: str | None = None
    adapter: str | None = None
    priority: Integer = 0
    cache_salt: str | None = None

    @staticmethod
    def validator(outer_places: Mapping[type[JsonObject], str] | None = None) -> Validator:
        """A validator for both bodies. `outer_places` names the objects around one, such as a file's line."""
        return Validator(outer_places or {}, _UNSUPPORTED)

    @abstractmethod
    def request(self) -> PoolingRequest:
        """What the body asks for. Raises `RequestError` if its fields conflict."""

    @property
    def layout(self) -> tuple[str, ...]:
        """What shapes the reply besides the request's results."""
        return ()

    @property
    def idle_seconds(self) -> float | None:
        """How long its model may then lie idle, if that is not left to the server."""
        return None

    @abstractmethod
    def reply(self, call: PoolingCall, id: str, model: str) -> Json:
        """The reply, in which a vector of floats is an `array`."""

    def reply_pieces(self, call: PoolingCall, id: str, model: str) -> Iterator[str]:
        """The reply's text, an item at a time. Writing all at once would hold the GIL for seconds."""
        reply = self.reply(call, id, model)
        items = reply.pop(self.list_key)
        yield f'{to_json(reply)[:-1]},"{self.list_key}":['
        for number, item in enumerate(items):
            yield "," * bool(number) + to_json(_without_arrays(item))
        yield "]}"

    def _request(self, *, implies_cut: bool = False, **own: Any) -> PoolingRequest:
        limit = self.truncate_prompt_tokens
        if limit == 0:
            raise FieldError(
                "truncate_prompt_tokens", "should be a positive number, or -1 for the model's limit"
            )
        if limit and self.truncate is False:
            raise FieldError("truncate_prompt_tokens", "asks for a cut, but truncate is false; keep one")
        return PoolingRequest(
            truncate=bool(limit or implies_cut) if self.truncate is None else self.truncate,
            max_tokens=None if limit == -1 else limit,
            prompt_name=self.prompt_name or None,
            adapter=self.adapter or None,
            priority=self.priority,
            cache_salt=self.cache_salt or None,
            cache_user=None if self.user in (None, "") else ascii(self.user),
            **own,
        )


class EmbeddingBody(PoolingBody):
    """The body of a request for embeddings."""

    operation, list_key = "embed", "data"
    translations = _COMMON | {"output_dimension": lambda value, _: {"dimensions": value}}

    input: Annotated[Items[str], Field(min_length=1, max_length=MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    input_type: Literal["query", "document"] | None = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        match given:
            case [int(), *_] | [[int(), *_], *_]:
                raise ValueError(_NO_TOKEN_IDS)
        return [given] if isinstance(given, str) else given

    @field_validator("input_type", mode="before")
    @classmethod
    def _as_role(cls, given: Any) -> Any:
        return _ROLES.get(given, given) if isinstance(given, str) else given

    def request(self) -> PoolingRequest:
        if self.input_type and self.prompt_name:
            raise FieldError("input_type", "picks a prompt, as prompt_name does; keep one")
        return self._request(
            texts=self.input, field="input", dimensions=self.dimensions, role=self.input_type
        )

    @property
    def layout(self) -> tuple[str, ...]:
        return (self.encoding_format,)

    def reply(self, call: PoolingCall, id: str, model: str) -> Json:
        def written(vector: Any) -> "str | array[float]":
            if self.encoding_format == "float":
                return array("f", vector.tobytes())
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        rows = enumerate(map(written, call.vectors))
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in rows]
        return {"object": "list", "data": data, "model": model, "usage": _usage(call)}


class RerankBody(PoolingBody):
    """The body of a request to rank documents."""

    operation, list_key = "rerank", "results"
    translations = _COMMON | {"top_k": lambda value, _: {"top_n": value}}  # Voyage's

    query: str
    documents: Annotated[Items[str], Field(max_length=MAX_TEXTS)]
    top_n: Annotated[Integer, Field(ge=-1)] = 0  # 0 and -1 are all
    return_documents: bool = False
    max_tokens_per_doc: Positive | None = None  # Cohere's

    @field_validator("documents", mode="before", json_schema_input_type=list[str | dict[str, Any]])
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        if not isinstance(given, list) or len(given) > MAX_TEXTS:
            return given
        return [each.get("text", each) if isinstance(each, dict) else each for each in given]

    def request(self) -> PoolingRequest:
        most = self.max_tokens_per_doc
        return self._request(
            texts=self.documents,
            field="documents",
            query=self.query,
            max_text_tokens=most,
            implies_cut=bool(most),
        )

    @property
    def layout(self) -> tuple[str, ...]:
        return (f"top_n={max(self.top_n, 0)}", f"return_documents={self.return_documents}")

    def reply(self, call: PoolingCall, id: str, model: str) -> Json:
        best = np.argsort(-call.scores, kind="stable").tolist()[: self.top_n if self.top_n > 0 else None]
        scores = call.probabilities().tolist()
        results = data = [{"index": index, "relevance_score": scores[index]} for index in best]
        if self.return_documents:
            results = [each | {"document": {"text": self.documents[each["index"]]}} for each in data]
        # Clients that follow Voyage, as Continue does, read the ranking from `data`.
        return {"id": f"rerank-{id}", "model": model, "results": results, "data": data, "usage": _usage(call)}


def _without_arrays(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _without_arrays(value) for key, value in item.items()}
    return item.tolist() if isinstance(item, array) else item


def _usage(call: PoolingCall) -> Json:
    return {"prompt_tokens": call.prompt_tokens, "total_tokens": call.prompt_tokens}
