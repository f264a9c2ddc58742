"""Puts the routes and the middleware together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from fleetwing import __version__
from fleetwing.errors import FleetwingError
from fleetwing.server.errors import as_http_error
from fleetwing.server.handler import add_generation_routes
from fleetwing.server.middleware import AccessLogMiddleware, AuthMiddleware
from fleetwing.server.routes import (
    PAGE_FILES,
    add_management_routes,
    add_page_routes,
    add_status_routes,
    add_token_routes,
)
from fleetwing.server.service import Service


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    middleware = [Middleware(AccessLogMiddleware, service.metrics)]
    if settings.allowed_origins:
        # Outside the guard, because a browser sends no key with its preflight.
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
    add_generation_routes(app, service)
    add_token_routes(app, service)
    add_status_routes(app, service)
    add_page_routes(app)
    if settings.management:
        add_management_routes(app, service)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    return as_http_error(error, request).response()
