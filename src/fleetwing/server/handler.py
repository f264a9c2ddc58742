"""The one handler behind every generation route, whatever its protocol.

It takes a place in the queue, has the protocol parse the body, holds the model that it names, prepares the
prompts off the event loop, and submits them. Then it passes the reply's events to the protocol, and sends
what that writes, no faster than the client reads. A stream that has been silent for some seconds gets a
heartbeat. If the client leaves, the handler's task is cancelled, and the prompts with it.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, starmap

from fastapi import Request, Response
from starlette.types import Send

from fleetwing.engine.request import EngineClient
from fleetwing.frontend.async_bridge import OutputCollector, load_images, results_of
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.renderer import Renderer
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.protocols.common.json_text import Json, json_pieces, next_chunk
from fleetwing.protocols.common.protocol import (
    ApiProtocol,
    GenerationRequest,
    HttpError,
    LoadRequest,
    Update,
    Usage,
)
from fleetwing.protocols.common.validation import Validator
from fleetwing.results import Result
from fleetwing.server.limits import MAX_COUNTED_TOKENS, with_bounded_prompts, with_bounded_replies
from fleetwing.server.service import Service, Ticket
from fleetwing.server.transport import ChunkSender, RequestContext, WhileConnected, context_of

_MOST_KEYS_LOGGED = 8


async def generate(service: Service, protocol: type[ApiProtocol], http: Request) -> Response:
    body, context = await service.bodies.read(http), context_of(http.scope)

    async def respond(send: Send) -> None:
        with closing(body), service.ticket() as ticket:
            request = await ticket.parse(body, partial(_parse, service, protocol, context))
            if isinstance(request, LoadRequest):
                await _load_or_unload(service, ticket, request)
                await send_json(service, ChunkSender(send), json_pieces(request.reply))
                return
            runtime, request = await _hold_model(service, ticket, request)
            # All that can be wrong is found here, while the response can still be given a status.
            request, processors = await service.off_loop(prepare, runtime, request, is_large=body.is_large)
            prompt_tokens = sum(len(each.request.prompt) for each in processors)
            writer = protocol(request, context.id, ticket.model.name, runtime.tokenizer, prompt_tokens)
            reply = _Reply(service, ticket, writer, processors, context, ChunkSender(send))
            await (reply.stream() if request.stream else reply.send_whole())

    return WhileConnected(respond)


async def count_tokens(
    service: Service, protocol: type[ApiProtocol], envelope: Json, http: Request
) -> Response:
    """Answers a protocol's body with the length of its prompt, as `input_tokens` in the envelope."""
    body, context = await service.bodies.read(http), context_of(http.scope)

    async def respond(send: Send) -> None:
        with closing(body), service.ticket() as ticket:
            request = await ticket.parse(body, partial(_parse, service, protocol, context))
            runtime, request = await _hold_model(service, ticket, request)
            count = await service.off_loop(_count_prompt, runtime.renderer, request, is_large=body.is_large)
        await send_json(service, ChunkSender(send), json_pieces(envelope | {"input_tokens": count}))

    return WhileConnected(respond)


def _count_prompt(renderer: Renderer, request: GenerationRequest) -> int:
    messages, options = request.messages, request.chat_options
    toolset = renderer.toolset(options, request.params)
    with request.wording_errors():
        return len(renderer.tokenize_chat(messages, options, toolset, count_to=MAX_COUNTED_TOKENS).given_ids)


async def _hold_model(
    service: Service, ticket: Ticket, request: GenerationRequest
) -> tuple[BaseRuntime[EngineClient], GenerationRequest]:
    """The runtime of the model that it names, and the request with its adapter and its images loaded."""
    name = model_named(request.model, request.params.adapter, service)
    runtime = await ticket.hold(name, "generate", request.keep_alive)
    if ticket.adapter:
        request = request.with_adapter(ticket.adapter)
    with request.wording_errors():
        return runtime, replace(request, messages=await load_images(runtime.renderer, request.messages))


async def _load_or_unload(service: Service, ticket: Ticket, request: LoadRequest) -> None:
    if request.keep_alive != 0:
        await ticket.hold(request.model, None, request.keep_alive)
        return
    model, _ = service.catalog.find(request.model)
    if model.keep_loaded:
        raise HttpError(409, f"The server is set to keep {model.name} loaded; --idle-seconds lets it unload")
    model.keep_alive = 0


def _parse(
    service: Service, protocol: type[ApiProtocol], context: RequestContext, fields: object
) -> GenerationRequest:
    validator = protocol.validator()
    checked = validator.validate(protocol.body, fields)
    log_ignored_keys(validator, context)
    scope = context.cache_scope
    return checked.request_with(service.store.of(scope)).in_cache_scope(scope)


def log_ignored_keys(validator: Validator, context: RequestContext) -> None:
    if keys := sorted(validator.ignored_keys)[:_MOST_KEYS_LOGGED]:
        context.log_fields["ignored"] = ",".join(ascii(key[:32])[1:-1] for key in keys)


async def send_json(service: Service, sender: ChunkSender, pieces: Iterator[str]) -> None:
    """Sends a whole reply, which is written off the loop and no faster than the client reads."""
    text, has_more = await service.off_loop(next_chunk, pieces)
    length = {} if has_more else {"content-length": str(len(text))}
    await sender.start({"content-type": "application/json", **length})
    await sender.send(text, last=not has_more)
    while has_more:
        text, has_more = await service.off_loop(next_chunk, pieces)
        await sender.send(text, last=not has_more)


def model_named(model: str | None, adapter: str | None, service: Service) -> str | None:
    """A request that names only an adapter goes to that adapter's model."""
    return model or (adapter if service.catalog.base_of(adapter) else None)


def prepare(
    runtime: BaseRuntime[EngineClient], request: GenerationRequest
) -> tuple[GenerationRequest, list[OutputProcessor]]:
    """Renders, tokenizes and compiles, so call it off the loop."""
    request = with_bounded_replies(request, runtime.engine.max_model_len)
    if request.thinking_cap is not None and runtime.renderer.reasoning:
        request = replace(request, params=replace(request.params, thinking_budget=request.thinking_cap))

    def each_prepared() -> Iterator[OutputProcessor]:
        if request.messages:
            yield runtime.prepare_chat(request.messages, request.params, **request.chat_options)
        for prompt in request.prompts:
            yield runtime.prepare_raw(prompt, request.params)

    with request.wording_errors():
        processors = with_bounded_prompts(request, each_prepared())
    for processor in processors:
        processor.pack()
    return request, processors


@dataclass
class _Reply:
    """The response to one prepared request."""

    service: Service
    ticket: Ticket
    writer: ApiProtocol
    processors: list[OutputProcessor]
    context: RequestContext
    sender: ChunkSender

    async def send_whole(self) -> None:
        async with self.ticket.running(self.processors, on_end=self._log):
            results = await results_of(self.processors)
        self.ticket.check_results(self.processors)
        pieces = json_pieces(self.writer.whole_reply(*self._summary(results)))
        await send_json(self.service, self.sender, pieces)

    async def stream(self) -> None:
        outputs = OutputCollector(self.processors, self.ticket.metrics.between_tokens.observe)
        # If it shows the prompts, its first and last pieces grow with them.
        is_long = self.writer.request.echo or self.writer.request.lists_prompt_logprobs
        async with self.ticket.running(self.processors, on_end=self._log):
            await self.sender.start_stream(self.writer.stream_type)
            await self._send(self.writer.stream_start(), is_long=is_long)
            try:
                await self._stream_updates(outputs, long_ends=is_long)
                ending = self.writer.stream_end(*self._summary(await results_of(self.processors)))
            except HttpError as error:
                self.context.status, ending = error.status, iter([self.writer.stream_error(error)])
        await self._send(ending, is_long=is_long, last=True)

    async def _stream_updates(self, outputs: OutputCollector, *, long_ends: bool) -> None:
        alarm = asyncio.create_task(self._wake_when_silent(outputs))
        try:
            async with aclosing(outputs.deltas(self.ticket.pace)) as batches:
                async for deltas in batches:
                    finished = [self.processors[number] for number, delta in deltas if delta.result]
                    written = starmap(self.writer.stream_update, self.writer.request.stream_updates(deltas))
                    await self._send(chain.from_iterable(written), is_long=long_ends and bool(finished))
                    if finished:
                        self.ticket.check_results(finished)
                    elif self._until_heartbeat() <= 0:
                        await self.sender.send(self.writer.stream_heartbeat())
        finally:
            alarm.cancel()

    async def _wake_when_silent(self, outputs: OutputCollector) -> None:
        """It sends nothing itself, or a heartbeat could land within an event that goes out in pieces."""
        while True:
            if (wait := self._until_heartbeat()) <= 0:
                outputs.wake()
            await asyncio.sleep(wait if wait > 0 else self.service.settings.heartbeat_seconds / 2)

    def _until_heartbeat(self) -> float:
        return self.sender.last_sent + self.service.settings.heartbeat_seconds - time.monotonic()

    async def _send(self, pieces: Iterator[str], *, is_long: bool, last: bool = False) -> None:
        """Sends pieces no faster than the client reads. What may be long is made off the loop."""
        off_loop, has_more = self.service.off_loop, True
        while has_more:
            text, has_more = await off_loop(next_chunk, pieces) if is_long else next_chunk(pieces)
            await self.sender.send(text, last=last and not has_more)

    def _summary(self, results: Sequence[Result]) -> tuple[Iterator[Update], Usage]:
        request, metrics = self.writer.request, results[0].metrics if len(results) == 1 else None
        return request.whole_updates(results), replace(request.usage(results), metrics=metrics)

    def _log(self, results: Sequence[Result]) -> None:
        usage = self.writer.request.usage(results)
        reasons = {output.finish_reason for result in results for output in result.outputs}
        self.context.log_fields |= {
            "model": self.writer.model,
            "prompt": usage.prompt_tokens,
            "cached": usage.cached_tokens,
            "generated": usage.generated_tokens,
            "queue": f"{max(result.metrics.queue_seconds for result in results):.3f}s",
            "first_token": f"{max(result.metrics.first_token_seconds for result in results):.3f}s",
            "finish": ",".join(sorted(reasons)),
        }
