"""`/v1/chat/completions` and `/v1/completions`."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing
from functools import partial
from itertools import chain, starmap
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import Send

from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.protocols.common.json_text import next_chunk
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.protocols.common.validation import JsonObject
from fleetwing.protocols.openai.bodies import ChatBody, CompletionBody, body_validator
from fleetwing.protocols.openai.chunks import ChunkWriter, event
from fleetwing.protocols.openai.responses import Json, Responder
from fleetwing.results import Result
from fleetwing.server.errors import HttpError
from fleetwing.server.feed import OutputCollector
from fleetwing.server.middleware import LogEntry, cache_scope_of, log_entry_of
from fleetwing.server.service import Service
from fleetwing.server.transport import ChunkSender, RawBody, WhileConnected

_MOST_KEYS_LOGGED = 8

BodyType = type[ChatBody] | type[CompletionBody]


def add_generation_routes(app: FastAPI, service: Service) -> None:
    async def generate(request: Request, body_type: BodyType) -> Response:
        body = await service.bodies.read(request)

        async def respond(send: Send) -> None:
            with closing(body):
                await _respond(service, request, body_type, body, send)

        return WhileConnected(respond)

    @app.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
    async def complete_chat(request: Request) -> Response:
        return await generate(request, ChatBody)

    @app.post("/v1/completions", openapi_extra=takes(CompletionBody))
    async def complete_text(request: Request) -> Response:
        return await generate(request, CompletionBody)


async def _respond(
    service: Service, request: Request, body_type: BodyType, body: RawBody, send: Send
) -> None:
    notes, cache_scope = log_entry_of(request.scope), cache_scope_of(request.scope)
    # All that can be wrong with a request is found here, while it can still be given a status.
    with service.place():
        query = await service.parse(body, partial(_query, body_type, notes))
        query = await service.read_pictures(query.within(cache_scope))
        query, processors = await service.off_loop(service.prepare, query, is_large=body.is_large)
    responder = Responder(query, notes.id, service.name, service.runtime.tokenizer)
    running = service.running(
        processors, stream=query.stream, on_end=partial(_note_results, notes, responder)
    )
    sender = ChunkSender(send)

    if query.stream:
        async with running as feed:
            await sender.start()
            ending = await _stream(service, responder, processors, feed, sender, notes)
        await _send_pieces(service, sender, ending, is_long=query.echo, last=True)
        return

    async with running as feed:
        results = await feed.results()
    for job, result in zip(processors, results, strict=True):
        service.check_result(job, result)
    pieces = responder.pieces(results, _metrics(results))
    text, has_more = await service.off_loop(next_chunk, pieces)
    length = [] if has_more else [(b"content-length", b"%d" % len(text))]
    await sender.start([(b"content-type", b"application/json"), *length])
    await sender.send(text, last=not has_more)
    if has_more:
        await _send_pieces(service, sender, pieces, is_long=True, last=True)


async def _send_pieces(
    service: Service, sender: ChunkSender, pieces: Iterator[str], *, is_long: bool, last: bool = False
) -> None:
    """What may be long is made off the loop, and no faster than the client reads it."""
    has_more = True
    while has_more:
        text, has_more = await service.off_loop(next_chunk, pieces) if is_long else next_chunk(pieces)
        await sender.send(text, last=last and not has_more)


def _query(body_type: BodyType, notes: LogEntry, fields: object) -> GenerationRequest:
    validator = body_validator()
    checked: ChatBody | CompletionBody = validator.validate(body_type, fields)
    if validator.ignored_keys:
        keys = sorted(validator.ignored_keys)[:_MOST_KEYS_LOGGED]
        notes.fields["ignored"] = ",".join(ascii(key[:32])[1:-1] for key in keys)
    return checked.query()


async def _stream(
    service: Service,
    responder: Responder,
    processors: list[OutputProcessor],
    feed: OutputCollector,
    sender: ChunkSender,
    notes: LogEntry,
) -> Iterator[str]:
    """Sends the chunks as they come, and gives the events that end the stream."""
    writer, query = ChunkWriter(responder), responder.query
    await _send_pieces(service, sender, writer.opening(), is_long=query.echo)
    try:
        async with aclosing(feed.pieces(service.pace)) as batches:
            async for pieces in batches:
                # A choice that was cut short has no finish reason of OpenAI's; the error event speaks for it.
                sound = (each for each in pieces if each[1].finish_reason not in ("error", "cancelled"))
                events = chain.from_iterable(starmap(writer.delta, sound))
                is_long = query.lists_prompt_logprobs and any(delta.result for _, delta in pieces)
                await _send_pieces(service, sender, events, is_long=is_long)
                for index, delta in pieces:
                    if delta.result:
                        service.check_result(processors[index], delta.result)
    except HttpError as error:
        notes.status = error.status
        return iter([event(error.body)])
    results = await feed.results()
    return writer.closing(results, _metrics(results))


def _metrics(results: Sequence[Result]) -> Json:
    return {"metrics": dataclasses.asdict(results[0].metrics)} if len(results) == 1 else {}


def _note_results(notes: LogEntry, responder: Responder, results: Sequence[Result]) -> None:
    usage = responder.usage(results)
    reasons = {output.finish_reason for result in results for output in result.outputs}
    notes.fields |= {
        "model": responder.header["model"],
        "prompt": usage["prompt_tokens"],
        "cached": usage["prompt_tokens_details"]["cached_tokens"],
        "generated": usage["completion_tokens"],
        "queue": f"{max(result.metrics.queue_seconds for result in results):.3f}s",
        "first_token": f"{max(result.metrics.first_token_seconds for result in results):.3f}s",
        "finish": ",".join(sorted(reasons)),
    }


# MERGED: Describes request bodies in `/openapi.json`. FastAPI cannot, since the routes parse them by themselves.


def takes(*bodies: type[JsonObject]) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes any one of these."""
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
