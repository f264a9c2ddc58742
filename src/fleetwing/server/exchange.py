"""Reading a body and writing a stream, with a client that may be slow or may leave at any time."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fleetwing.openai_api.strict_json import JsonError, parse_json
from fleetwing.server.access_log import CLIENT_DEPARTED, notes_of
from fleetwing.server.errors import HttpError, queue_full
from fleetwing.server.settings import ServerSettings
from fleetwing.unicode import EncodingError, decode_text

_MOST_WHOLE_BODIES = 16
_TEXT_BODY_BYTES = 8 << 20
_IMAGE_BODY_BYTES = 48 << 20  # A chat resends all its photos each turn, and base64 adds a third.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class BodyReader:
    """Bodies that are still arriving hold no place in the queue, so they share a limit of their own."""

    def __init__(self, settings: ServerSettings, takes_images: bool) -> None:
        self.held_bytes = 0
        self._settings = settings
        self._takes_images = takes_images
        self._most = settings.max_body_bytes or (_IMAGE_BODY_BYTES if takes_images else _TEXT_BODY_BYTES)

    @contextmanager
    def keeping(self, body: bytes) -> Iterator[None]:
        """A request keeps its images until it ends, so until then they count towards the same limit."""
        size = len(body) if self._takes_images else 0
        self.held_bytes += size
        try:
            yield
        finally:
            self.held_bytes -= size

    async def read(self, request: Request) -> bytes:
        most = self._most
        too_large = f"The body is over the limit of {most} bytes, which --max-body-mib sets"
        if int(request.headers.get("content-length", 0)) > most:
            raise HttpError(413, too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self.held_bytes += len(chunk)
                    if len(body) > most:
                        raise HttpError(413, too_large)
                    if self.held_bytes > _MOST_WHOLE_BODIES * most:
                        raise queue_full()
        except TimeoutError:
            raise HttpError(
                408, "The body took too long to arrive", headers={"Connection": "close"}
            ) from None
        except ClientDisconnect:
            raise HttpError(CLIENT_DEPARTED, "The client left before its body had arrived") from None
        finally:
            self.held_bytes -= len(body)
        return bytes(body)


def parse_body(body: bytes) -> Any:
    try:
        return parse_json(decode_text(body))
    except (EncodingError, JsonError) as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from None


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
            notes_of(scope).status = CLIENT_DEPARTED
        else:
            responding.result()


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class EventSender:
    """Sends server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def send(self, events: str, *, last: bool = False) -> None:
        if events or last:
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not last})
