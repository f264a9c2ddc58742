"""Embedding and reranking calls: from many texts to one array.

All of a call's texts are checked and tokenized first, on as many threads as the model has, so a bad one costs
no work of the model's. They then go to the engine a batch at a time, as one fair share. So a waiting text
takes only its packed tokens and its row of the result.
"""

import reprlib
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fleetwing.checks import check_integer, check_name, check_unicode, refuse
from fleetwing.engine.pooling import unit_length
from fleetwing.engine.request import AdapterHandle, EngineRequest
from fleetwing.errors import EngineError, RequestError
from fleetwing.frontend.cancellation import check_cancelled
from fleetwing.frontend.handle import PoolingHandle
from fleetwing.frontend.pooling_renderer import (
    WHOLE_CHARS,
    CallLayout,
    Encode,
    PoolingPrompt,
    PoolingRenderer,
)
from fleetwing.ir.pooling import Dense, Pooling
from fleetwing.sources.pooling import PoolingTask

_TEXTS_AT_ONCE = 128  # for the tokenizer
_MOST_THREADS = 8  # Beyond this they wait for the GIL.
_LEAST_BATCH_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """What a caller asks of an embedding model or, with a `query`, of a reranker."""

    texts: Sequence[str]
    query: str | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    role: Literal["query", "document"] | None = None  # picks the model's prompt for that, if it has one
    truncate: bool = False
    max_tokens: int | None = None  # a limit below the model's
    max_text_tokens: int | None = None  # Each document is cut to so many, whatever `truncate` says.
    adapter: str | None = None
    cache_salt: str | None = None
    cache_user: str | None = None
    priority: int = 0
    field: str = "texts"  # how errors name `texts`

    def __post_init__(self) -> None:
        check_integer(self, "dimensions", 1)
        for name in ("prompt_name", "adapter", "cache_salt"):
            check_name(name, getattr(self, name))
        if not isinstance(self.truncate, bool):
            refuse("truncate", "True or False", self.truncate)

    @property
    def task(self) -> PoolingTask:
        return "embed" if self.query is None else "rerank"

    def name_of(self, index: int) -> str:
        return f"{self.field}[{index}]"


def as_texts(given: Any, name: str) -> list[str]:
    """The texts as a list. A lone text counts as a list of one."""
    if isinstance(given, str):
        return [given]
    if getattr(given, "ndim", 1) != 1:  # A data frame would give the names of its columns.
        shape = getattr(given, "shape", "unknown")
        raise RequestError(f"{name} must be one column of strings, but its shape is {shape}")
    if not isinstance(given, Iterable) or isinstance(given, bytes | bytearray | Mapping | set | frozenset):
        refuse(name, "a string or a list of strings", given)
    return list(given)


def rerank_request(query: object, documents: object, **options: Any) -> PoolingRequest:
    if not isinstance(query, str):
        refuse("query", "a string", query)
    return PoolingRequest(texts=as_texts(documents, "documents"), query=query, field="documents", **options)


class PoolingCall:
    """A `PoolingRequest` that is ready to run, and that gathers its results.

    Submit each of its `batches`, and give each to `take` once it has finished, in the same order.
    """

    def __init__(
        self,
        request: PoolingRequest,
        renderer: PoolingRenderer,
        pooling: Pooling,
        adapter: AdapterHandle | None,
        threads: int,
    ) -> None:
        if (request.dimensions or 0) > pooling.width:
            refuse("dimensions", f"an integer from 1 to this model's {pooling.width}", request.dimensions)
        if (request.max_tokens or 0) > renderer.max_tokens:
            wanted = f"at most this model's maximum context length of {renderer.max_tokens}"
            refuse("truncate_prompt_tokens", wanted, request.max_tokens)
        _check_texts(request)
        prompt = renderer.prompt(request.prompt_name, request.role)
        limit = request.max_tokens or renderer.max_tokens
        layout = CallLayout(prompt, request.query, limit, request.truncate, request.max_text_tokens)
        self._waiting = deque(_encode_all(renderer.encoder(layout, request.name_of), request.texts, threads))
        self._engine_request = partial(
            EngineRequest,
            max_tokens=0,
            pool_from=renderer.pool_from(prompt),
            adapter=adapter,
            cache_salt=request.cache_salt,
            cache_user=request.cache_user,
            priority=request.priority,
        )
        self._pooling, self._taken = pooling, 0
        self.request = request
        width = min(request.dimensions or renderer.files.dimensions or pooling.width, pooling.width)
        self.vectors = np.empty((len(request.texts), width), np.float32)
        self.prompt_tokens = sum(len(each.ids) for each in self._waiting)
        self.cached_tokens = 0
        self.cut_at = renderer.max_tokens if any(each.is_cut for each in self._waiting) else None

    def batches(self, size: int, call: str | None = None) -> Iterator[list[PoolingHandle]]:
        """The requests, so many at a time, or fewer if they are long. `call` names their fair share."""
        engine_request = partial(self._engine_request, call=call or secrets.token_hex(8))
        most_tokens = max(_LEAST_BATCH_TOKENS, size * 512)
        while self._waiting:
            batch: list[PoolingHandle] = []
            tokens = 0
            while self._waiting and len(batch) < size and tokens < most_tokens:
                ids, types, _ = self._waiting.popleft()
                tokens += len(ids)
                # No adapter's name: the texts of one call never take two different sets of weights.
                batch.append(PoolingHandle(engine_request(prompt=ids.tolist(), token_types=types), None))
            yield batch

    def take(self, batch: Sequence[PoolingHandle]) -> None:
        """Stores the vectors of a finished batch. Raises an EngineError if one is missing."""
        width = self.vectors.shape[1]
        rescales = self._pooling.normalizes and width < self._pooling.width
        for handle in batch:
            finished = handle.future.result()
            if finished.pooled is None:
                cause = finished.error or "The request was cancelled"
                raise EngineError(f"{self.request.name_of(self._taken)}: {cause}")
            vector = finished.pooled[:width]
            self.vectors[self._taken] = unit_length(vector) if rescales else vector
            self.cached_tokens += finished.num_cached_tokens
            self._taken += 1

    @property
    def scores(self) -> NDArray[np.float32]:
        """A reranker's scores, on the model's own scale."""
        return self.vectors[:, 0]

    def probabilities(self) -> NDArray[np.float64]:
        """A reranker's scores from 0 to 1: their sigmoid, unless the model itself ends with one."""
        last, scores = self._pooling.layers[-1:], self.scores.astype(np.float64)
        if last and isinstance(last[0], Dense) and last[0].activation == "sigmoid":
            return scores
        return np.exp(-np.logaddexp(0, -scores))


def _check_texts(request: PoolingRequest) -> None:
    if request.query is not None:
        _check_unicode(lambda: "query", request.query)
    for index, text in enumerate(request.texts):
        if not isinstance(text, str):
            raise RequestError(f"{request.name_of(index)} must be a string, not {reprlib.repr(text)}")
        if not text.isascii():
            _check_unicode(partial(request.name_of, index), text)


def _check_unicode(name: Callable[[], str], text: str) -> None:
    """A piece at a time, since checking makes a copy."""
    try:
        for start in range(0, len(text), WHOLE_CHARS):
            text[start : start + WHOLE_CHARS].encode()
    except UnicodeEncodeError:
        check_unicode(name(), text)


def _encode_all(encode: Encode, texts: Sequence[str], threads: int) -> Iterator[PoolingPrompt]:
    def encode_part(part: slice) -> list[PoolingPrompt]:
        check_cancelled()
        return encode(texts[part], part.start)

    parts = list(_parts(texts))
    if min(threads, len(parts)) <= 1:
        yield from (prompt for part in parts for prompt in encode_part(part))
        return
    context = copy_context()
    pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), thread_name_prefix="fleetwing-tokenize")
    try:
        for prompts in pool.map(lambda part: context.copy().run(encode_part, part), parts):
            yield from prompts
    finally:
        pool.shutdown(cancel_futures=True)


def _parts(texts: Sequence[str]) -> Iterator[slice]:
    """Runs of texts that are worth a call of the tokenizer, and take little memory in it."""
    start = chars = 0
    for end, text in enumerate(texts, 1):
        chars += len(text)
        if end - start == _TEXTS_AT_ONCE or chars >= WHOLE_CHARS or end == len(texts):
            yield slice(start, end)
            start, chars = end, 0
