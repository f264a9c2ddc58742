"""Decides who may talk to the server, from the `Host`, `Origin` and `Authorization` headers."""

import hmac
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fleetwing.server.errors import HttpError
from fleetwing.server.settings import ServerSettings


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, keyless_paths: Collection[str]) -> None:
        self._app = app
        names = ("localhost", socket.gethostname(), settings.host, *settings.allowed_hosts)
        self._hosts = {name.lower() for name in names}
        self._origins = set(settings.allowed_origins)
        self._key = settings.api_key
        self._keyless_paths = keyless_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, scope: Scope) -> HttpError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows_host(host):
            return HttpError(403, f"The host {host[:100]!r} is not allowed; the server needs --allow-host")
        if origin is not None and not self._trusts_origin(origin, host):
            message = f"The origin {origin[:100]!r} is not allowed; the server needs --allow-origin"
            return HttpError(403, message)
        if self._key is None or scope["path"] in self._keyless_paths:
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key.encode()):
            return None
        message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        return HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _knows_host(self, host: str) -> bool:
        """A web page can point a name of its own at this machine, but it cannot do so with an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if not self._hosts & {name, "*"}:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _trusts_origin(self, origin: str, host: str | None) -> bool:
        return bool(self._origins & {origin, "*"}) or origin in (f"http://{host}", f"https://{host}")
