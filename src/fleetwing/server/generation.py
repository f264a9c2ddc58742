"""`/v1/chat/completions` and `/v1/completions`."""

import dataclasses
from collections.abc import Sequence
from contextlib import aclosing, closing
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.types import Send

from fleetwing.llm.job import Job
from fleetwing.openai_api.chunks import ChunkWriter, event
from fleetwing.openai_api.query import Query
from fleetwing.openai_api.requests import ChatBody, CompletionBody, body_validator
from fleetwing.openai_api.responses import Json, Responder
from fleetwing.results import Result
from fleetwing.server.access_log import RequestNotes, notes_of
from fleetwing.server.description import takes
from fleetwing.server.errors import HttpError, json_response
from fleetwing.server.exchange import Body, EventSender, WhileConnected
from fleetwing.server.feed import Feed
from fleetwing.server.guard import cache_scope_of
from fleetwing.server.service import Service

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


async def _respond(service: Service, request: Request, body_type: BodyType, body: Body, send: Send) -> None:
    notes, cache_scope = notes_of(request.scope), cache_scope_of(request.scope)
    # All that can be wrong with a request is found here, while it can still be given a status.
    with service.place():
        query = await service.parse(body, partial(_query, body_type, notes))
        query = await service.read_pictures(query.within(cache_scope))
        query, jobs = await service.off_loop(service.prepare, query)
    responder = Responder(query, notes.id, service.name, service.runtime.tokenizer)
    running = service.running(jobs, stream=query.stream, on_end=partial(_note_results, notes, responder))

    if query.stream:
        sender = EventSender(send)
        async with running as feed:
            await sender.start()
            ending = await _stream(service, responder, jobs, feed, sender, notes)
        await sender.send(ending, last=True)
        return

    async with running as feed:
        results = await feed.results()
    for job, result in zip(jobs, results, strict=True):
        service.check_result(job, result)
    response = await service.off_loop(lambda: json_response(responder.response(results) | _metrics(results)))
    await response(request.scope, request.receive, send)


def _query(body_type: BodyType, notes: RequestNotes, fields: object) -> Query:
    validator = body_validator()
    checked: ChatBody | CompletionBody = validator.validate(body_type, fields)
    if validator.ignored_keys:
        keys = sorted(validator.ignored_keys)[:_MOST_KEYS_LOGGED]
        notes.fields["ignored"] = ",".join(ascii(key[:32])[1:-1] for key in keys)
    return checked.query()


async def _stream(
    service: Service,
    responder: Responder,
    jobs: list[Job],
    feed: Feed,
    sender: EventSender,
    notes: RequestNotes,
) -> str:
    """Sends the chunks as they come, and gives the events that end the stream."""
    writer = ChunkWriter(responder)
    await sender.send(writer.opening())
    try:
        async with aclosing(feed.pieces(service.pace)) as batches:
            async for pieces in batches:
                # A choice that was cut short has no finish reason of OpenAI's; the error event speaks for it.
                sound = (each for each in pieces if each[1].finish_reason not in ("error", "cancelled"))
                await sender.send("".join(writer.delta(*piece) for piece in sound))
                for index, delta in pieces:
                    if delta.result:
                        service.check_result(jobs[index], delta.result)
    except HttpError as error:
        notes.status = error.status
        return event(error.body)
    results = await feed.results()
    return writer.closing(results, _metrics(results))


def _metrics(results: Sequence[Result]) -> Json:
    return {"metrics": dataclasses.asdict(results[0].metrics)} if len(results) == 1 else {}


def _note_results(notes: RequestNotes, responder: Responder, results: Sequence[Result]) -> None:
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
