"""The ASGI application, and its run under Uvicorn from taking the port to draining."""

import _thread
import asyncio
import ipaddress
import logging
import os
import signal
import socket
import threading
from contextlib import ExitStack, closing, suppress
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from uvicorn.server import HANDLED_SIGNALS

from fleetwing import __version__
from fleetwing.errors import ConfigError, EngineError, FleetwingError
from fleetwing.frontend.inputs import PromptTooLongError
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.protocols.common.validation import FieldError
from fleetwing.server.middleware import AccessLogMiddleware, AuthMiddleware
from fleetwing.server.page.routes import PAGE_FILES
from fleetwing.server.routes import add_routes
from fleetwing.server.service import Service
from fleetwing.server.settings import ServerSettings
from fleetwing.server.transport import error_response
from fleetwing.system import keep_little_freed_memory, tune_for_serving

log = logging.getLogger("fleetwing")

_LAST_WORDS_SECONDS = 5  # after the drain, for cancelled requests to be sent their errors
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so they close it first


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
                expose_headers=["Retry-After", "X-Request-Id", "Request-Id"],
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
    if path.startswith(("/v1/api/", "/api/api/")):
        return "The base URL of an Ollama client is the server's address alone"
    if path in ("/api/create", "/api/copy", "/api/delete", "/api/push"):
        return "Clients cannot change the models; `fleetwing pull` and `fleetwing rm` do that"
    if path.startswith("/admin/"):
        return "Routes under /admin need --management, and /openapi.json then lists them"
    return "/openapi.json lists the routes"


class _Abandoned(BaseException):
    """Ends a load that no request waits for any more, since the server has stopped."""


def serve(service: Service) -> bool:
    """Serves until a signal. Returns whether the engine was still well.

    HTTP has a thread of its own, and this one loads the models. So `/health` answers from the first moment,
    and a signal during the start ends it as it would any command.
    """
    # The port is taken first, so that a clash shows before the models load.
    with closing(service), bind(service.settings) as listener, ExitStack() as stack:
        server, has_stopped = Server(service), threading.Event()

        def run_http() -> None:
            try:
                server.run([listener])
            finally:
                has_stopped.set()
                service.loader.stop()
                if service.has_started and service.loader.is_loading:
                    _thread.interrupt_main()

        def on_signal(number: int, frame: FrameType | None) -> None:
            if has_stopped.is_set() and service.loader.is_loading:
                raise _Abandoned
            server.handle_exit(number, frame)

        address, thread = listener.getsockname()[:2], threading.Thread(target=run_http, name="fleetwing-http")
        if not service.is_lone:
            keep_little_freed_memory()
        thread.start()
        try:
            service.start()
            tune_for_serving()
            for number in HANDLED_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
            _announce(service, *address)
            with suppress(_Abandoned):
                service.loader.work()
        finally:
            server.abort()
            thread.join()
        return service.failure is None and server.started


def _announce(service: Service, host: str, port: int) -> None:
    if not ipaddress.ip_address(host).is_loopback and not service.settings.api_keys:
        log.warning("Other machines can reach this server, and it has no --api-key")
    names = ", ".join(model.name for model in service.catalog.models)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("Serving %s at %s", names, url)
    log.info(
        "That is the chat page, and the base URL for Anthropic's and Ollama's clients. OpenAI's take %s/v1",
        url,
    )


def bind(settings: ServerSettings) -> socket.socket:
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        # asyncio turns Nagle's delay off only for sockets whose protocol is spelled out.
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # On Windows this would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", error)
        where = f"{settings.host} port {settings.port}"
        raise ConfigError(f"Cannot listen on {where}: {cause}; change --host or --port") from None
    return listener


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Uvicorn answers each offer of HTTP/2 with two warnings, one of which says to install WebSockets."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


class Server(uvicorn.Server):
    """Uvicorn's server, which drains: a signal lets open requests finish, and a second one cancels them."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            http="h11",  # Left to choose, Uvicorn takes httptools, which drops a body that offers an upgrade.
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
        self._service = service
        self._impatient = False
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # bytes, and since when just so many

    async def on_tick(self, counter: int) -> bool:
        self._drop_stalled_readers()
        self._service.tick()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._impatient = self.should_exit
        self.should_exit = True

    def abort(self) -> None:
        """Stops without letting open requests finish."""
        self._impatient = self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.has_started and self.server_state.tasks:
            log.info("Finishing open requests; signal again to cancel them")
        self._service.draining = True
        deadline = asyncio.create_task(self._cut_short())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    def _drop_stalled_readers(self) -> None:
        """Aborts each connection that has read nothing for too long. Closing would wait for its bytes."""
        now, before, self._unsent = asyncio.get_running_loop().time(), self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                last_size, since = before.get(transport, (0, now))
                self._unsent[transport] = size, since if size == last_size else now
                if size == last_size and now - since > self._service.settings.stall_seconds:
                    transport.abort()

    async def _cut_short(self) -> None:
        now = asyncio.get_running_loop().time
        deadline = now() + self._service.settings.drain_seconds
        while now() < deadline and not self._impatient:
            await asyncio.sleep(0.05)
            self._service.tick()
            self._drop_stalled_readers()
        self._service.cancel_all()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
