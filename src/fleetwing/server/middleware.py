"""What every HTTP request passes through: the access log, and the checks of its host, origin and key."""

import hmac
import ipaddress
import logging
import socket
import time
from collections.abc import Collection
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fleetwing.cache.hashing import hash_fields
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.server.metrics import ServerMetrics
from fleetwing.server.settings import ServerSettings
from fleetwing.server.transport import RequestContext, context_of, error_response, protocol_of

log = logging.getLogger("fleetwing")

_POLLED = ("/health", "/metrics", "/page/{name}", "/page/markdown")
# The second is how a container reaches its host. No web page can own either, as public DNS has neither.
_LOCAL_NAMES = ("localhost", "host.docker.internal")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class AccessLogMiddleware:
    """Gives each request an id, a count and one line in the log. No text of a prompt or a reply is logged."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        context = context_of(scope)
        began, responded = time.perf_counter(), False

        async def send_and_note(message: Message) -> None:
            nonlocal responded
            if message["type"] == "http.response.start":
                responded, context.status = True, message["status"]
                names = {"x-request-id", protocol_of(scope).id_header}
                message["headers"] = [
                    *message["headers"],
                    *((n.encode(), context.id.encode()) for n in names),
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            log.exception("Request %s met a bug", context.id)
            context.status = 500
            if not responded:
                error = HttpError(500, f"The server met a bug; its log has the details, under {context.id}")
                await error_response(error, scope)(scope, receive, send_and_note)
        finally:
            self._record(scope, context, time.perf_counter() - began)

    def _record(self, scope: Scope, context: RequestContext, seconds: float) -> None:
        # A label from the path itself would let clients grow the metrics without limit.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, context.status).inc()
        level = logging.DEBUG if route in _POLLED and context.status == 200 else logging.INFO
        path = quote(scope["path"][:100], errors="replace")
        details = "".join(f" {name}={value}" for name, value in context.log_fields.items())
        line = f"{scope['method']} {path} {context.status} {seconds:.3f}s id={context.id}{details}"
        log.log(level, "%s", line)


class AuthMiddleware:
    """Lets a request in or not, by its `Host`, `Origin` and API key, and names its cache scope."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, keyless_paths: Collection[str]) -> None:
        self._app = app
        names = (*_LOCAL_NAMES, socket.gethostname(), settings.host, *settings.allowed_hosts)
        self._hosts = {name.lower() for name in names}
        self._origins = set(settings.allowed_origins)
        self._keys = settings.api_keys
        self._manages = settings.management
        self._keyless_paths = keyless_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            key = protocol_of(scope).api_key(headers)
            context_of(scope).cache_scope = self._cache_scope(scope, headers, key)
            if refusal := self._refusal(scope, headers, key):
                app = error_response(refusal, scope)
        await app(scope, receive, send)

    def _refusal(self, scope: Scope, headers: Headers, key: str) -> HttpError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows_host(host):
            return HttpError(403, f"The host {host[:100]!r} is not allowed; the server needs --allow-host")
        if origin is not None and not self._trusts_origin(origin, host):
            message = f"The origin {origin[:100]!r} is not allowed; the server needs --allow-origin"
            return HttpError(403, message)
        # Cache events show everyone's prompts.
        is_admin = self._manages and scope["path"].startswith("/admin/")
        if not self._keys:
            # `--allow-origin *` lets in every page that a browser on this machine opens.
            if is_admin and not (_is_local(scope, headers) and origin in (None, *self._origins)):
                message = "With no --api-key, only programs on the server's machine may use /admin"
                return HttpError(403, message)
            return None
        if scope["path"] in self._keyless_paths:
            return None
        matches = [hmac.compare_digest(key.encode(), known.encode()) for known in self._keys]
        if not any(matches):
            message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            return HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if is_admin and not matches[0]:
            return HttpError(403, "Only the server's first API key may use the routes under /admin")
        return None

    def _cache_scope(self, scope: Scope, headers: Headers, key: str) -> str:
        if self._keys:
            return hash_fields(key=key).hex()
        # Headers can be forged, but beside the address they only ever split a scope, as behind a proxy.
        forwarded = ",".join(headers.getlist("x-forwarded-for"))
        return hash_fields(address=_address(scope), forwarded=forwarded, key=key).hex()

    def _knows_host(self, host: str) -> bool:
        """Whether it is an allowed name or any address. DNS rebinding needs a name of the page's own."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if not self._hosts & {name, "*"}:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _trusts_origin(self, origin: str, host: str | None) -> bool:
        return bool(self._origins & {origin, "*"}) or origin in (f"http://{host}", f"https://{host}")


def _address(scope: Scope) -> str:
    """The client's address, or an empty string if it has already left."""
    return scope["client"][0] if scope["client"] else ""


def _is_local(scope: Scope, headers: Headers) -> bool:
    if not (address := _address(scope)) or any(name in headers for name in _PROXY_HEADERS):
        return False
    return address == scope["server"][0] or ipaddress.ip_address(address).is_loopback
