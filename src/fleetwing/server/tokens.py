"""`/tokenize` and `/detokenize`."""

from contextlib import closing
from typing import Annotated

from fastapi import FastAPI, Request, Response
from pydantic import Field
from starlette.types import Send

from fleetwing.frontend.inputs import as_token_ids
from fleetwing.protocols.openai import unsupported
from fleetwing.protocols.openai.requests import Conversation
from fleetwing.protocols.openai.responses import Json, spell
from fleetwing.protocols.openai.sections import Items, Section, Validator
from fleetwing.protocols.openai.values import Count
from fleetwing.server.description import takes
from fleetwing.server.errors import json_response
from fleetwing.server.exchange import WhileConnected
from fleetwing.server.limits import MAX_DETOKENIZED
from fleetwing.server.service import Service

_MOST_TOKENS = 131_072  # Clients count a text that is over the context, to learn how much to cut.


class TokenizeText(Section):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Conversation):
    model: str | None = None


class Detokenize(Section):
    model: str | None = None
    tokens: Annotated[Items[Count], Field(max_length=MAX_DETOKENIZED)]


def add_token_routes(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        body = await service.bodies.read(request)

        async def respond(send: Send) -> None:
            with closing(body), service.place():
                asked, messages = await service.parse(body, _to_tokenize)
                service.check_model(asked.model)
                messages = await service.runtime.prompter.with_pictures(messages)
                response = await service.off_loop(
                    lambda: json_response(_tokenize(service, asked, messages)), is_large=body.is_large
                )
            await response(request.scope, request.receive, send)

        return WhileConnected(respond)

    @app.post("/detokenize", openapi_extra=takes(Detokenize))
    async def detokenize(request: Request) -> Response:
        with closing(await service.bodies.read(request)) as body, service.place():
            return await service.parse(body, lambda fields: json_response(_detokenize(service, fields)))


def _to_tokenize(fields: object) -> tuple[TokenizeText | TokenizeChat, list[Json]]:
    """The checked body, and any messages of it."""
    places: dict[type[Section], str] = {
        TokenizeText: "a body with a prompt",
        TokenizeChat: "a body with messages",
    }
    validator = Validator(places, unsupported.KEYS)
    if isinstance(fields, dict) and "messages" in fields:
        chat = validator.validate(TokenizeChat, fields)
        return chat, chat.plain_messages()
    return validator.validate(TokenizeText, fields), []


def _tokenize(service: Service, asked: TokenizeText | TokenizeChat, messages: list[Json]) -> Json:
    runtime = service.runtime
    if isinstance(asked, TokenizeChat):
        prompt = runtime.prompter.of_chat(messages, asked.chat_options(), most_tokens=_MOST_TOKENS)
        ids = [*prompt.ids, *prompt.answer_start]
    else:
        ids = runtime.prompter.encode(
            asked.prompt, add_special_tokens=asked.add_special_tokens, most_tokens=_MOST_TOKENS
        )
    return {"tokens": ids, "count": len(ids), "max_model_len": runtime.engine.max_model_len}


def _detokenize(service: Service, fields: object) -> Json:
    body = Validator({}, unsupported.KEYS).validate(Detokenize, fields)
    service.check_model(body.model)
    tokenizer = service.runtime.tokenizer
    ids = as_token_ids(body.tokens, service.runtime.vocab_size)
    text = spell(ids, tokenizer)
    return {"prompt": text.removeprefix(" ") if tokenizer.pads_first_word else text}
