"""Decides who may talk to the server, from the `Host`, `Origin` and `Authorization` headers.

It also names the cache scope of each request that it lets in.
"""

import hmac
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fleetwing.cache.keys import hash_fields
from fleetwing.server.errors import HttpError
from fleetwing.server.settings import ServerSettings

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def cache_scope_of(scope: Scope) -> str:
    """A name for the clients that may share cached prefixes with this one."""
    name: str = scope["fleetwing.cache_scope"]
    return name


def _bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _address(scope: Scope) -> str:
    """Empty if the client has already left."""
    return scope["client"][0] if scope["client"] else ""


def _is_local(scope: Scope, headers: Headers) -> bool:
    if not (address := _address(scope)) or any(name in headers for name in _PROXY_HEADERS):
        return False
    return address == scope["server"][0] or ipaddress.ip_address(address).is_loopback


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, keyless_paths: Collection[str]) -> None:
        self._app = app
        names = ("localhost", socket.gethostname(), settings.host, *settings.allowed_hosts)
        self._hosts = {name.lower() for name in names}
        self._origins = set(settings.allowed_origins)
        self._keys = settings.api_keys
        self._manages = settings.management
        self._keyless_paths = keyless_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http":
            refusal, scope["fleetwing.cache_scope"] = self._refusal(scope), self._cache_scope(scope)
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, scope: Scope) -> HttpError | None:
        headers = Headers(scope=scope)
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
                return HttpError(
                    403, "With no --api-key, only programs on the server's machine may use /admin"
                )
            return None
        if scope["path"] in self._keyless_paths:
            return None
        matches = [hmac.compare_digest(_bearer(headers).encode(), key.encode()) for key in self._keys]
        if not any(matches):
            message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            return HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if is_admin and not matches[0]:
            return HttpError(403, "Only the server's first API key may use the routes under /admin")
        return None

    def _cache_scope(self, scope: Scope) -> str:
        headers = Headers(scope=scope)
        if self._keys:
            return hash_fields(key=_bearer(headers)).hex()
        # Headers can be forged, but beside the address they only ever split a scope, as behind a proxy.
        forwarded = ",".join(headers.getlist("x-forwarded-for"))
        return hash_fields(address=_address(scope), forwarded=forwarded, key=_bearer(headers)).hex()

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
