"""Which status each fault gets. Every one is answered with OpenAI's error body."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from fleetwing.errors import EngineError, FleetwingError
from fleetwing.frontend.inputs import PromptTooLongError
from fleetwing.protocols.common.json_text import to_json
from fleetwing.protocols.common.validation import FieldError
from fleetwing.protocols.openai.responses import error_body


class HttpError(FleetwingError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body(status, message, param=param, code=code)
        self.headers = headers

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def as_http_error(error: Exception, request: Request) -> HttpError:
    """For our own exceptions and the router's."""
    match error:
        case HttpError():
            return error
        case HTTPException():
            message = f"{error.detail}. {_routing_advice(error, request)}."
            return HttpError(error.status_code, message, headers=error.headers)
        case EngineError():
            return HttpError(503, str(error), code="engine_stopped")
        case FieldError():
            return HttpError(400, str(error), param=error.field or None)
        case PromptTooLongError():  # Agents shorten their history when they see this code.
            return HttpError(400, str(error), code="context_length_exceeded")
    return HttpError(400, str(error))


def _routing_advice(error: HTTPException, request: Request) -> str:
    if allowed := (error.headers or {}).get("Allow"):
        return f"This route takes {allowed}"
    path = request.scope["path"]
    if any(route.path == f"/v1{path}" for route in request.app.routes):
        return "The client's base URL must end in /v1"
    if path.startswith("/v1/v1/"):
        return "This client adds /v1 by itself, so its base URL must not end in that"
    if path.startswith("/v1/responses"):
        return "The Responses API is not supported; use /v1/chat/completions"
    if path.startswith("/admin/"):
        return "Routes under /admin need --management, and /openapi.json then lists them"
    return "/openapi.json lists the routes"


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def queue_full() -> HttpError:
    message = "The server's queue is full; try again shortly"
    return HttpError(429, message, code="queue_full", headers={"Retry-After": "1"})
