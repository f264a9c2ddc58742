"""The handler behind the routes that embed and rerank.

It goes the way of generation: a place in the queue, the model, and preparation off the event loop. A body's
texts then enter the engine a batch at a time, as one fair share, so thousands of them hold up no one.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial

from fastapi import Request, Response
from starlette.types import Send

from fleetwing.frontend.async_bridge import run_pooling
from fleetwing.frontend.pooling import PoolingRequest
from fleetwing.protocols.common.protocol import named_adapter
from fleetwing.protocols.pooling import PoolingBody
from fleetwing.server.handler import log_ignored_keys, model_named, send_json
from fleetwing.server.service import Service
from fleetwing.server.transport import ChunkSender, RequestContext, WhileConnected, context_of


async def pool(service: Service, schema: type[PoolingBody], http: Request) -> Response:
    body, context = await service.bodies.read(http), context_of(http.scope)

    async def respond(send: Send) -> None:
        with closing(body), service.ticket() as ticket:
            asked, request = await ticket.parse(body, partial(_parse, schema, context))
            name = model_named(asked.model, request.adapter, service)
            runtime = await ticket.hold(name, request.task, asked.idle_seconds)
            if ticket.adapter:
                request = replace(request, adapter=named_adapter(ticket.adapter, request.adapter))
            call = await service.off_loop(runtime.prepare_pooling, request, is_large=body.is_large)
            model = request.adapter or ticket.model.name
            context.log_fields |= {"model": model, "texts": len(request.texts), "prompt": call.prompt_tokens}
            await run_pooling(runtime, call, ticket.submit, ticket.check_results)
            context.log_fields["cached"] = call.cached_tokens
            await send_json(service, ChunkSender(send), asked.reply_pieces(call, context.id, model))

    return WhileConnected(respond)


def _parse(
    schema: type[PoolingBody], context: RequestContext, fields: object
) -> tuple[PoolingBody, PoolingRequest]:
    validator = schema.validator()
    body = validator.validate(schema, fields)
    log_ignored_keys(validator, context)
    request = body.request()
    # The client's own salt can narrow its scope, but never leave it.
    return body, replace(request, cache_salt=f"{context.cache_scope}:{request.cache_salt or ''}")
