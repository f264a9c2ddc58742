"""`/tokenize` and `/detokenize`."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response

from fleetwing.llm.inputs import as_token_ids
from fleetwing.openai_api import unsupported
from fleetwing.openai_api.requests import Conversation
from fleetwing.openai_api.responses import Json
from fleetwing.openai_api.sections import Section, Validator
from fleetwing.openai_api.values import Count
from fleetwing.server.description import takes
from fleetwing.server.errors import json_response
from fleetwing.server.exchange import parse_body
from fleetwing.server.service import Service


class TokenizeText(Section):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Conversation):
    model: str | None = None


class Detokenize(Section):
    model: str | None = None
    tokens: list[Count]


def add_token_routes(app: FastAPI, service: Service) -> None:
    async def answer(request: Request, work: Callable[[Service, object], Json]) -> Response:
        body = await service.bodies.read(request)
        with service.place(), service.bodies.keeping(body):
            return await service.off_loop(lambda: json_response(work(service, parse_body(body))))

    @app.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        return await answer(request, _tokenize)

    @app.post("/detokenize", openapi_extra=takes(Detokenize))
    async def detokenize(request: Request) -> Response:
        return await answer(request, _detokenize)


def _tokenize(service: Service, fields: object) -> Json:
    runtime = service.runtime
    places: dict[type[Section], str] = {
        TokenizeText: "a body with a prompt",
        TokenizeChat: "a body with messages",
    }
    validator = Validator(places, unsupported.KEYS)
    if isinstance(fields, dict) and "messages" in fields:
        chat = validator.validate(TokenizeChat, fields)
        service.check_model(chat.model)
        prompt = runtime.prompter.of_chat(chat.plain_messages(), chat.chat_options())
        ids = [*prompt.ids, *prompt.answer_start]
    else:
        text = validator.validate(TokenizeText, fields)
        service.check_model(text.model)
        ids = runtime.prompter.encode(text.prompt, add_special_tokens=text.add_special_tokens)
    return {"tokens": ids, "count": len(ids), "max_model_len": runtime.engine.max_model_len}


def _detokenize(service: Service, fields: object) -> Json:
    body = Validator({}, unsupported.KEYS).validate(Detokenize, fields)
    service.check_model(body.model)
    tokenizer = service.runtime.tokenizer
    ids = as_token_ids(body.tokens, service.runtime.vocab_size)
    text = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")
    return {"prompt": text.removeprefix(" ") if tokenizer.pads_first_word else text}
