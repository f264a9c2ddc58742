"""The server's routes, by group. Those for generation are all one handler, which is in `handler.py`.
Those that embed and rerank have theirs in `pooling.py`. Those under /admin are in `management.py`, and
Ollama's for models in `ollama.py`.

A route's function has no docstring, since FastAPI would publish it in `/openapi.json`.
"""

from contextlib import closing
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field
from starlette.types import Send

from fleetwing.engine.request import EngineClient
from fleetwing.frontend.async_bridge import load_images
from fleetwing.frontend.inputs import as_token_ids
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.protocols.anthropic.protocol import MessagesProtocol, model_fields
from fleetwing.protocols.common.dialects import UNSUPPORTED_KEYS
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import ApiProtocol, HttpError, spell
from fleetwing.protocols.common.validation import Count, Items, JsonObject, Validator
from fleetwing.protocols.openai.messages import ConversationBody
from fleetwing.protocols.pooling import PoolingBody
from fleetwing.protocols.registry import POOLING_BODIES, PROTOCOLS
from fleetwing.protocols.responses.history import stored_reply
from fleetwing.protocols.responses.protocol import ResponsesProtocol
from fleetwing.server.handler import count_tokens, generate
from fleetwing.server.limits import MAX_COUNTED_TOKENS, MAX_DETOKENIZED
from fleetwing.server.management import add_management_routes
from fleetwing.server.ollama import add_ollama_routes
from fleetwing.server.page.routes import add_page_routes
from fleetwing.server.pooling import pool
from fleetwing.server.service import Service, Ticket
from fleetwing.server.transport import WhileConnected, context_of, json_response, protocol_of, takes


def add_routes(app: FastAPI, service: Service) -> None:
    for path, protocol in PROTOCOLS.items():
        _add_generation_route(app, service, path, protocol)
    for path, body in POOLING_BODIES.items():
        _add_pooling_route(app, service, path, body)
    _add_stored_response_routes(app, service)
    _add_counting_routes(app, service)
    _add_token_routes(app, service)
    add_ollama_routes(app, service)
    _add_status_routes(app, service)
    add_page_routes(app, service.bodies)
    if service.settings.management:
        add_management_routes(app, service)


def _add_generation_route(app: FastAPI, service: Service, path: str, protocol: type[ApiProtocol]) -> None:
    @app.post(path, name=protocol.operation, openapi_extra=takes(protocol.body))
    async def route(request: Request) -> Response:
        return await generate(service, protocol, request)


def _add_pooling_route(app: FastAPI, service: Service, path: str, body: type[PoolingBody]) -> None:
    @app.post(path, name=body.operation, openapi_extra=takes(body))
    async def route(request: Request) -> Response:
        return await pool(service, body, request)


def _add_stored_response_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{id}")
    async def retrieve_response(id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise HttpError(400, "A stored response cannot be streamed again", param="stream")
        store = service.store.of(context_of(request.scope).cache_scope)
        return Response(stored_reply(store, id), media_type="application/json")

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str, request: Request) -> Response:
        store = service.store.of(context_of(request.scope).cache_scope)
        stored_reply(store, id)
        store.delete(id)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})


def _add_counting_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages/count_tokens", openapi_extra=takes(MessagesProtocol.body))
    async def count_message_tokens(request: Request) -> Response:
        return await count_tokens(service, MessagesProtocol, {}, request)

    @app.post("/v1/responses/input_tokens", openapi_extra=takes(ResponsesProtocol.body))
    async def count_response_tokens(request: Request) -> Response:
        return await count_tokens(service, ResponsesProtocol, {"object": "response.input_tokens"}, request)


def _add_status_routes(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    def card(name: str, request: Request) -> Json:
        usual = catalog.card(name)
        return usual | model_fields(usual) if protocol_of(request.scope) is MessagesProtocol else usual

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        await service.until_started()
        cards = [card(name, request) for name in catalog.names]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str, request: Request) -> Response:
        await service.until_started()
        return json_response(card(name, request))

    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        if not service.has_started:
            raise HttpError(
                503, "The server is loading its models", code="starting", headers={"Retry-After": "1"}
            )
        # In these two states requests are still taken, and wait.
        if (runtime := service.lone_runtime) and (outage := runtime.outage()):
            raise HttpError(503, outage, code="cloud_lost")
        is_loading = any(model.state == "loading" for model in catalog.models)
        return json_response({"status": "loading" if is_loading else "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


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
    async def hold(ticket: Ticket, name: str | None) -> BaseRuntime[EngineClient]:
        """A model of any kind by name. Among several, the default is the first that generates."""
        return await ticket.hold(name, None if name or service.is_lone else "generate")

    @app.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        body = await service.bodies.read(request)

        async def respond(send: Send) -> None:
            with closing(body), service.ticket() as ticket:
                asked, messages = await ticket.parse(body, _to_tokenize)
                runtime = await hold(ticket, asked.model)
                messages = await load_images(runtime.renderer, messages) if messages else []
                response = await service.off_loop(
                    lambda: json_response(_tokenize(runtime, asked, messages)), is_large=body.is_large
                )
            await response(request.scope, request.receive, send)

        return WhileConnected(respond)

    @app.post("/detokenize", openapi_extra=takes(Detokenize))
    async def detokenize(request: Request) -> Response:
        body = await service.bodies.read(request)

        async def respond(send: Send) -> None:
            with closing(body), service.ticket() as ticket:
                asked = await ticket.parse(
                    body, partial(Validator({}, UNSUPPORTED_KEYS).validate, Detokenize)
                )
                runtime = await hold(ticket, asked.model)
                response = await service.off_loop(
                    lambda: json_response(_detokenize(runtime, asked)), is_large=body.is_large
                )
            await response(request.scope, request.receive, send)

        return WhileConnected(respond)


def _to_tokenize(fields: object) -> tuple[TokenizeText | TokenizeChat, list[Json]]:
    """The checked body, and any messages of it."""
    places: dict[Any, str] = {TokenizeText: "a body with a prompt", TokenizeChat: "a body with messages"}
    validator = Validator(places, UNSUPPORTED_KEYS)
    if isinstance(fields, dict) and "messages" in fields:
        chat = validator.validate(TokenizeChat, fields)
        return chat, chat.plain_messages()
    return validator.validate(TokenizeText, fields), []


def _tokenize(
    runtime: BaseRuntime[EngineClient], asked: TokenizeText | TokenizeChat, messages: list[Json]
) -> Json:
    if (
        isinstance(asked, TokenizeText)
        and "generate" not in runtime.tasks
        and (texts := runtime.pooling_renderer)
    ):
        ids = texts.tokenize(asked.prompt, add_special_tokens=asked.add_special_tokens)
        return {"tokens": ids, "count": len(ids), "max_model_len": texts.max_tokens}
    renderer = runtime.renderer
    if isinstance(asked, TokenizeChat):
        ids = renderer.tokenize_chat(messages, asked.chat_options(), count_to=MAX_COUNTED_TOKENS).given_ids
    else:
        ids = renderer.encode(
            asked.prompt, add_special_tokens=asked.add_special_tokens, count_to=MAX_COUNTED_TOKENS
        )
    return {"tokens": ids, "count": len(ids), "max_model_len": renderer.max_model_len}


def _detokenize(runtime: BaseRuntime[EngineClient], asked: Detokenize) -> Json:
    if "generate" not in runtime.tasks:
        raise HttpError(400, "This model generates no text, so its tokenizer only encodes; use /tokenize")
    tokenizer, ids = runtime.tokenizer, as_token_ids(asked.tokens, runtime.vocab_size)
    text = spell(ids, tokenizer)
    return {"prompt": text.removeprefix(" ") if tokenizer.pads_first_word else text}
