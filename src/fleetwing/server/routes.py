"""The server's routes, by group. Those for generation are all one handler, which is in `handler.py`.

A route's function has no docstring, since FastAPI would publish it in `/openapi.json`.
"""

import asyncio
import dataclasses
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field
from starlette.types import Send

from fleetwing.cache.events import CacheEvent
from fleetwing.frontend.async_bridge import load_images
from fleetwing.frontend.inputs import as_token_ids
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import ApiProtocol, HttpError, server_sent_event, spell
from fleetwing.protocols.common.validation import Count, Items, JsonObject, Validator
from fleetwing.protocols.openai.dialects import UNSUPPORTED_KEYS
from fleetwing.protocols.openai.messages import ConversationBody
from fleetwing.protocols.registry import PROTOCOLS
from fleetwing.server.handler import generate
from fleetwing.server.limits import MAX_DETOKENIZED
from fleetwing.server.service import Service
from fleetwing.server.transport import ChunkSender, WhileConnected, json_response

_COUNT_TO = 131_072  # Clients count a text that is over the context, to learn how much to cut.
# One step of a path on every system: no separator, no drive, and no leading dot.
_ADAPTER_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_EVENT_POLL_SECONDS = 0.05

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/chat.css": ("chat.css", "text/css"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
}

_PAGE_POLICY = (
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
_PAGE_HEADERS = {
    "Content-Security-Policy": "; ".join(_PAGE_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_routes(app: FastAPI, service: Service) -> None:
    for path, protocol in PROTOCOLS.items():
        _add_generation_route(app, service, path, protocol)
    _add_token_routes(app, service)
    _add_status_routes(app, service)
    _add_page_routes(app)
    if service.settings.management:
        _add_management_routes(app, service)


def _add_generation_route(app: FastAPI, service: Service, path: str, protocol: type[ApiProtocol]) -> None:
    @app.post(path, name=protocol.operation, openapi_extra=_takes(protocol.body))
    async def route(request: Request) -> Response:
        return await generate(service, protocol, request)


def _add_status_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [_model_card(service, name) for name in service.model_names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        service.check_model(name)
        return json_response(_model_card(service, name or service.name))

    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        if outage := service.runtime.outage():  # Requests are still taken, and wait for its end.
            raise HttpError(503, outage, code="cloud_lost")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "fleetwing",
        "parent": None if name == service.name else service.name,
        "max_model_len": service.runtime.engine.max_model_len,
        "input_modalities": ["text", "image"] if service.runtime.renderer.takes_images else ["text"],
    }


class TokenizeText(JsonObject):
    """A body of `/tokenize` with a prompt."""

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ConversationBody):
    """A body of `/tokenize` with messages."""

    model: str | None = None


class Detokenize(JsonObject):
    """The body of `/detokenize`."""

    model: str | None = None
    tokens: Annotated[Items[Count], Field(max_length=MAX_DETOKENIZED)]


def _add_token_routes(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize", openapi_extra=_takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        body = await service.bodies.read(request)

        async def respond(send: Send) -> None:
            with closing(body), service.queue_slot():
                asked, messages = await service.parse(body, _to_tokenize)
                service.check_model(asked.model)
                messages = await load_images(service.runtime.renderer, messages)
                response = await service.off_loop(
                    lambda: json_response(_tokenize(service, asked, messages)), is_large=body.is_large
                )
            await response(request.scope, request.receive, send)

        return WhileConnected(respond)

    @app.post("/detokenize", openapi_extra=_takes(Detokenize))
    async def detokenize(request: Request) -> Response:
        with closing(await service.bodies.read(request)) as body, service.queue_slot():
            return await service.parse(body, lambda fields: json_response(_detokenize(service, fields)))


def _to_tokenize(fields: object) -> tuple[TokenizeText | TokenizeChat, list[Json]]:
    """The checked body, and any messages of it."""
    places: dict[Any, str] = {TokenizeText: "a body with a prompt", TokenizeChat: "a body with messages"}
    validator = Validator(places, UNSUPPORTED_KEYS)
    if isinstance(fields, dict) and "messages" in fields:
        chat = validator.validate(TokenizeChat, fields)
        return chat, chat.plain_messages()
    return validator.validate(TokenizeText, fields), []


def _tokenize(service: Service, asked: TokenizeText | TokenizeChat, messages: list[Json]) -> Json:
    renderer = service.runtime.renderer
    if isinstance(asked, TokenizeChat):
        ids = renderer.tokenize_chat(messages, asked.chat_options(), count_to=_COUNT_TO).given_ids
    else:
        ids = renderer.encode(asked.prompt, add_special_tokens=asked.add_special_tokens, count_to=_COUNT_TO)
    return {"tokens": ids, "count": len(ids), "max_model_len": renderer.max_model_len}


def _detokenize(service: Service, fields: object) -> Json:
    body = Validator({}, UNSUPPORTED_KEYS).validate(Detokenize, fields)
    service.check_model(body.model)
    tokenizer = service.runtime.tokenizer
    ids = as_token_ids(body.tokens, service.runtime.vocab_size)
    text = spell(ids, tokenizer)
    return {"prompt": text.removeprefix(" ") if tokenizer.pads_first_word else text}


def _add_management_routes(app: FastAPI, service: Service) -> None:
    """Adds the routes under `/admin`, which exist only with `--management`."""
    runtime = service.runtime
    changing_adapters = asyncio.Lock()
    reading_events = asyncio.Lock()

    @app.get("/admin/adapters")
    async def list_adapters() -> Response:
        available = await service.off_loop(_available, service.settings.adapter_dir)
        return json_response({"loaded": runtime.adapters.names(), "available": sorted(available)})

    @app.put("/admin/adapters/{name}")
    async def load_adapter(name: str) -> Response:
        async with changing_adapters:
            if name in service.model_names:
                raise HttpError(409, f"The name {name!r} is taken; unload that adapter, or rename this one")
            # The name is only ever looked up in a listing, and never joined to a path.
            available = await service.off_loop(_available, service.settings.adapter_dir)
            if name not in available:
                raise HttpError(404, f"The folder given as --adapter-dir has no adapter {name[:200]!r}")
            await service.off_loop(runtime.adapters.load, name, available[name])
        return json_response(_model_card(service, name))

    @app.delete("/admin/adapters/{name}")
    async def unload_adapter(name: str) -> Response:
        async with changing_adapters:
            if name not in runtime.adapters.names():
                raise HttpError(404, f"No adapter {name[:200]!r} is loaded")
            await service.off_loop(runtime.adapters.unload, name)
        return json_response({"id": name, "object": "model", "deleted": True})

    @app.get("/admin/cache")
    async def cache_stats() -> Response:
        stats = runtime.engine.cache_stats()
        return json_response(dataclasses.asdict(stats) | {"hit_rate": stats.hit_rate})

    @app.get("/admin/cache/events")
    async def cache_events() -> Response:
        async def respond(send: Send) -> None:
            if reading_events.locked():
                raise HttpError(409, "Another client is reading the events, and each is given out once")
            async with reading_events:
                await _send_events(service, ChunkSender(send))

        return WhileConnected(respond)


def _available(folder: Path | None) -> dict[str, Path]:
    """PEFT folders by their names, and single files by their stems."""
    entries = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    found = {
        path.stem: path for path in entries if path.suffix in (".safetensors", ".gguf") and path.is_file()
    }
    found |= {path.name: path for path in entries if path.is_dir()}
    return {name: path for name, path in found.items() if _ADAPTER_NAME.fullmatch(name)}


async def _send_events(service: Service, sender: ChunkSender) -> None:
    """The cache keeps a bounded backlog, so a slow reader loses the oldest and sees a gap in the ids."""
    engine = service.runtime.engine
    await sender.start_stream()
    while not service.draining and engine.status().failure is None:
        if events := engine.cache_events(0):
            await sender.send(await service.off_loop(_as_text, events))
        await asyncio.sleep(_EVENT_POLL_SECONDS)
    await sender.send("", last=True)


def _as_text(events: Sequence[CacheEvent | dict[str, Any]]) -> str:
    bodies = (each if isinstance(each, dict) else dataclasses.asdict(each) for each in events)
    return "".join(map(server_sent_event, bodies))


def _add_page_routes(app: FastAPI) -> None:
    """Serves the chat page. Its files are the same for everyone, so they need no key; its requests do."""
    for path, (name, media_type) in PAGE_FILES.items():
        content = files("fleetwing.server").joinpath("page", name).read_bytes()
        app.get(path, include_in_schema=False)(_serving(content, media_type))


def _serving(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def page_file() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return page_file


def _takes(*bodies: type[JsonObject]) -> dict[str, Any]:
    """The `openapi_extra` of a route that accepts any of these. FastAPI cannot tell, as we parse them."""
    schemas = [body.model_json_schema() for body in bodies]
    schemas = [_inline(schema, schema.pop("$defs", {})) for schema in schemas]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inline(node: Any, definitions: dict[str, Any]) -> Any:
    """Pydantic's references start at the schema's root, but a reader's would start at the document's."""
    if isinstance(node, list):
        return [_inline(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(definitions[node["$ref"].removeprefix("#/$defs/")], definitions)
    return {key: _inline(value, definitions) for key, value in node.items()}
