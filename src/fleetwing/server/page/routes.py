"""The chat page's routes. Its files are the same for everyone, so they need no key; its requests do."""

from contextlib import closing
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from fleetwing.protocols.common.protocol import HttpError
from fleetwing.server.page.renderer import MarkdownRenderer
from fleetwing.server.transport import BodyReader

MAX_MARKDOWN_BYTES = 256 << 10

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).with_name("static")
_ASSETS = [path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES]

PAGE_FILES = ("/", *(f"/page/{path.name}" for path in _ASSETS))

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser itself then refuses to turn a string into markup.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link's host name could carry a chat's text out, with no click
    "Cache-Control": "no-cache",
}


def add_page_routes(app: FastAPI, bodies: BodyReader) -> None:
    index = (_STATIC / "index.html").read_bytes()
    assets = {path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix]) for path in _ASSETS}
    renderer = MarkdownRenderer()

    # Ollama's clients learn by a HEAD that the server is up.
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return Response(index, headers=_HEADERS, media_type="text/html")

    @app.get("/page/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        content, media_type = assets[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    # It takes no ticket, so that answers are still formatted while the queue is full.
    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        with closing(await bodies.read(request)) as body:
            if len(body.data) > MAX_MARKDOWN_BYTES:
                raise HttpError(413, f"The text is over the limit of {MAX_MARKDOWN_BYTES} bytes")
            return Response(await renderer.render(bytes(body.data)), media_type="application/json")
