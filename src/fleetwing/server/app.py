"""The ASGI application: its middleware, its routes, and the status that each kind of fault gets."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from fleetwing import __version__
from fleetwing.errors import EngineError, FleetwingError
from fleetwing.frontend.inputs import PromptTooLongError
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.protocols.common.validation import FieldError
from fleetwing.server.middleware import AccessLogMiddleware, AuthMiddleware
from fleetwing.server.routes import PAGE_FILES, add_routes
from fleetwing.server.service import Service
from fleetwing.server.transport import error_response


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    middleware = [Middleware(AccessLogMiddleware, service.metrics)]
    if settings.allowed_origins:
        # Outside the key check, because a browser sends no key with its preflight.
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=settings.allowed_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        )
    middleware.append(Middleware(AuthMiddleware, settings, keyless_paths={"/health", *PAGE_FILES}))

    app = FastAPI(
        title="Fleetwing",
        version=__version__,
        middleware=middleware,
        exception_handlers={FleetwingError: _answer_error, HTTPException: _answer_error},
        docs_url=None,  # Both of these pages load their scripts from a CDN.
        redoc_url=None,
    )
    add_routes(app, service)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(_as_http_error(error, request), request.scope)


def _as_http_error(error: Exception, request: Request) -> HttpError:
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
