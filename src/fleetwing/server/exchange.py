"""Reading a body and writing a stream, with a client that may be slow or may leave at any time."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fleetwing.openai_api.strict_json import JsonError, parse_json
from fleetwing.server.access_log import CLIENT_DEPARTED, notes_of
from fleetwing.server.errors import HttpError
from fleetwing.server.settings import ServerSettings

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


async def read_body(request: Request, settings: ServerSettings) -> bytes:
    most = settings.max_body_bytes
    too_large = f"The body is over the limit of {most} bytes, which --max-body-mib sets"
    if int(request.headers.get("content-length", 0)) > most:
        raise HttpError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(settings.stall_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise HttpError(413, too_large)
    except TimeoutError:
        raise HttpError(408, "The body took too long to arrive", headers={"Connection": "close"}) from None
    except ClientDisconnect:
        raise HttpError(CLIENT_DEPARTED, "The client left before its body had arrived") from None
    return bytes(body)


def parse_body(body: bytes) -> Any:
    try:
        return parse_json(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise HttpError(400, f"The body is not valid UTF-8, at byte {error.start}") from None
    except JsonError as error:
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
        if responding.cancelled() or isinstance(responding.exception(), ClientDisconnect):
            notes_of(scope).status = CLIENT_DEPARTED
        else:
            responding.result()


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class EventSender:
    """Sends server-sent events. A client that stops reading for too long counts as one that left."""

    def __init__(self, send: Send, settings: ServerSettings) -> None:
        self._send = send
        self._stall_seconds = settings.stall_seconds

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def send(self, events: str, *, last: bool = False) -> None:
        if not events and not last:
            return
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._send(
                    {"type": "http.response.body", "body": events.encode(), "more_body": not last}
                )
        except TimeoutError:
            raise ClientDisconnect from None
