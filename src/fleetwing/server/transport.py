"""Reading a body and writing a response, with a client that may be slow or may leave at any time."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fleetwing.protocols.common.json_text import JsonError, parse_json, to_json
from fleetwing.protocols.common.protocol import ApiProtocol, HttpError
from fleetwing.protocols.common.validation import JsonObject
from fleetwing.protocols.registry import protocol_at
from fleetwing.server.limits import check_json_size
from fleetwing.server.settings import ServerSettings
from fleetwing.unicode import EncodingError, decode_text

CLIENT_DEPARTED = 499  # nginx's code for it, which no client is ever sent
_SMALL_BODY_BYTES = 256 << 10
_MOST_WHOLE_BODIES = 16
_MAX_TEXT_BODY = 8 << 20
_MAX_IMAGE_BODY = 48 << 20  # A chat resends all its photos each turn, and base64 adds a third.
_JSON_VALUE_BYTES = 100


@dataclass
class RequestContext:
    """What the middleware and the route of one HTTP request tell each other."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    cache_scope: str = ""  # names the clients that may share cached prefixes with this one
    status: int = CLIENT_DEPARTED  # until a response starts
    log_fields: dict[str, Any] = field(default_factory=dict)


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope.get("fleetwing") or scope.setdefault("fleetwing", RequestContext())
    return context


@dataclass
class RawBody:
    """A request's bytes. Parsing drops them, but its images live on, so it holds its memory until closed."""

    data: bytearray
    is_large: bool
    close: Callable[[], None]


class BodyReader:
    """Reads bodies within a limit on their total size, since those still arriving hold no place in the queue.

    With a model that takes images, `image_bytes` of the memory budget are for bodies, until their requests
    end. A large body then waits for room before it is read.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.held_bytes = 0
        self._settings = settings
        self._waiting = 0
        self._reserving = asyncio.Lock()
        self._freed = asyncio.Event()
        # Until the models are known, there is room for one body of any model's.
        self.set_limits(settings.max_body_bytes or _MAX_IMAGE_BODY)

    def set_limits(self, image_bytes: int | None) -> None:
        self.takes_images = image_bytes is not None
        most = self._settings.max_body_bytes or (_MAX_TEXT_BODY if image_bytes is None else _MAX_IMAGE_BODY)
        self.room = _MOST_WHOLE_BODIES * most if image_bytes is None else max(image_bytes, _SMALL_BODY_BYTES)
        self._most = min(most, self.room)
        self._cause = "follows from --memory" if self.room < most else "--max-body-mib sets"

    def check_size(self, size: int) -> None:
        if size > self._most:
            raise HttpError(413, f"The body is over the limit of {self._most} bytes, which {self._cause}")

    async def read(self, request: Request) -> RawBody:
        declared, data, held = int(request.headers.get("content-length", 0)), bytearray(), 0
        self.check_size(declared)
        if self.takes_images and declared > _SMALL_BODY_BYTES:
            await self._reserve(declared)
            held = declared
        with ExitStack() as stack:
            stack.callback(lambda: self._release(held))
            try:
                async with asyncio.timeout(self._settings.stall_seconds):
                    async for chunk in request.stream():
                        data += chunk
                        more = max(len(data) - held, 0)
                        held, self.held_bytes = held + more, self.held_bytes + more
                        self.check_size(held)
                        # Others' photos must not keep out a short request.
                        is_spared = self.takes_images and held <= _SMALL_BODY_BYTES
                        if more and self.held_bytes > self.room and not is_spared:
                            raise queue_full()
            except TimeoutError:
                closing = {"Connection": "close"}
                raise HttpError(408, "The body took too long to arrive", headers=closing) from None
            except ClientDisconnect:
                raise HttpError(CLIENT_DEPARTED, "The client left before its body had arrived") from None
            close = stack.pop_all().close if self.takes_images else lambda: None
            return RawBody(data, len(data) > _SMALL_BODY_BYTES, close)

    async def _reserve(self, size: int) -> None:
        if self._waiting > self._settings.max_queue:
            raise queue_full()
        self._waiting += 1
        try:
            async with self._reserving:
                while self.held_bytes + size > self.room:
                    self._freed.clear()
                    await self._freed.wait()
                    self.check_size(size)  # The limits may have been set meanwhile.
                self.held_bytes += size
        finally:
            self._waiting -= 1

    def _release(self, size: int) -> None:
        self.held_bytes -= size
        self._freed.set()


def parsing_bytes(body: RawBody) -> int:
    """The most memory that `parse_body` takes. One emoji makes all of the text four bytes a character."""
    data = body.data
    return (3 if data.isascii() else 6) * len(data) + _JSON_VALUE_BYTES * data.count(b",")


def parse_body(body: RawBody) -> Any:
    try:
        text = decode_text(body.data)
        body.data = bytearray()
        check_json_size(text)
        return parse_json(text)
    except (EncodingError, JsonError) as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from None


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def protocol_of(scope: Scope) -> type[ApiProtocol]:
    return protocol_at(scope["path"], Headers(scope=scope))


def error_response(error: HttpError, scope: Scope) -> Response:
    """The error in the words of the protocol that the request's path speaks."""
    if error.code:  # Agents often hide the reply. The message may quote a prompt, so it is not logged.
        context_of(scope).log_fields["error"] = error.code
    return json_response(protocol_of(scope).error_body(error), error.status, error.headers)


def queue_full() -> HttpError:
    message = "The server's queue is full; try again shortly"
    return HttpError(429, message, code="queue_full", headers={"Retry-After": "1"})


class WhileConnected(Response):
    """A response that a coroutine sends by itself. It is cancelled as soon as the client leaves."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(send))
        watching = asyncio.create_task(_departure(receive))
        try:
            await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            responding.cancel()
            await asyncio.wait([responding])
        if responding.cancelled():
            context_of(scope).status = CLIENT_DEPARTED
            return
        try:
            responding.result()
        finally:
            del responding  # It holds its error, whose frames would hold it and the body, in a cycle.


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class ChunkSender:
    """Sends a response's body as it is made."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.last_sent = time.monotonic()

    async def start(self, headers: Mapping[str, str]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})

    async def start_stream(self, content_type: str = ApiProtocol.stream_type) -> None:
        unbuffered = {"cache-control": "no-store", "x-accel-buffering": "no"}  # or nginx holds tokens back
        await self.start({"content-type": content_type, **unbuffered})

    async def send(self, text: str, *, last: bool = False) -> None:
        if text or last:
            self.last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})


def takes(*bodies: type[JsonObject]) -> dict[str, Any]:
    """The `openapi_extra` of a route that accepts any of these. FastAPI cannot tell, as we parse them."""
    schemas = [body.model_json_schema() for body in bodies]
    schemas = [_inline(schema, schema.pop("$defs", {})) for schema in schemas]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inline(node: Any, definitions: dict[str, Any]) -> Any:
    """Pydantic's references start at the schema's root, but a reader's would start at the document's."""
    if isinstance(node, list):
        return [_inline(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(definitions[node["$ref"].removeprefix("#/$defs/")], definitions)
    return {key: _inline(value, definitions) for key, value in node.items()}
