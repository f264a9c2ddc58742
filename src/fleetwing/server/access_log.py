"""Gives each request an id, a count and one line in the log. No text of a prompt or a reply is logged."""

import logging
import secrets
import time
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fleetwing.server.errors import HttpError
from fleetwing.server.metrics import ServerMetrics

log = logging.getLogger("fleetwing")

CLIENT_DEPARTED = 499  # nginx's code for it, which no client is ever sent
_POLLED = ("/health", "/metrics")


class RequestNotes:
    """What a route has to add to its request's line."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(12)
        self.status = CLIENT_DEPARTED  # until a response starts
        self.fields: dict[str, Any] = {}


def notes_of(scope: Scope) -> RequestNotes:
    notes: RequestNotes = scope["fleetwing.notes"]
    return notes


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        notes = scope["fleetwing.notes"] = RequestNotes()
        began, responded = time.perf_counter(), False

        async def send_and_note(message: Message) -> None:
            nonlocal responded
            if message["type"] == "http.response.start":
                responded, notes.status = True, message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", notes.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            log.exception("Request %s met a bug", notes.id)
            notes.status = 500
            if not responded:
                error = HttpError(500, f"The server met a bug; its log has the details, under {notes.id}")
                await error.response()(scope, receive, send_and_note)
        finally:
            self._record(scope, notes, time.perf_counter() - began)

    def _record(self, scope: Scope, notes: RequestNotes, seconds: float) -> None:
        # A label from the path itself would let clients grow the metrics without limit.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, notes.status).inc()
        level = logging.DEBUG if route in _POLLED and notes.status == 200 else logging.INFO
        path = quote(scope["path"][:100], errors="replace")
        details = "".join(f" {name}={value}" for name, value in notes.fields.items())
        log.log(
            level, "%s %s %d %.3fs id=%s%s", scope["method"], path, notes.status, seconds, notes.id, details
        )
