"""Ollama's routes that tell about models. None of them loads one.

A route's function has no docstring, since FastAPI would publish it in `/openapi.json`.
"""

import math
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256

from fastapi import FastAPI, Request, Response

from fleetwing import __version__
from fleetwing.errors import FleetwingError
from fleetwing.frontend.runtime import Runtime
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.protocols.common.validation import JsonObject, Validator
from fleetwing.server.models import ServedModel
from fleetwing.server.service import Service
from fleetwing.server.transport import json_response, takes

# The release of Ollama whose API this is. Clients compare it, to learn which features they may use.
_API_VERSION = "0.13.0"
_NEVER = 9_999_999_999  # in the year 2286


class NamedModel(JsonObject):
    """The body of `/api/show` and of `/api/pull`."""

    translations = {"name": dialects.renamed("model")}  # noqa: RUF012 - a ClassVar of its base

    model: str


def add_ollama_routes(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    async def named(request: Request) -> ServedModel:
        with closing(await service.bodies.read(request)) as body, service.ticket(is_queued=False) as ticket:
            asked = await ticket.parse(body, partial(Validator({}, {}).validate, NamedModel))
        return catalog.find(asked.model)[0]

    @app.get("/api/version")
    async def ollama_version() -> Response:
        return json_response({"version": _API_VERSION, "fleetwing": __version__})

    @app.get("/api/tags")
    async def ollama_tags() -> Response:
        await service.until_started()
        return json_response({"models": [_entry(name, catalog.find(name)[0]) for name in catalog.names]})

    @app.get("/api/ps")
    async def ollama_ps() -> Response:
        await service.until_started()
        loaded = [model for model in catalog.models if model.state == "loaded"]
        return json_response({"models": [_running(model, service.pool.idle_left(model)) for model in loaded]})

    @app.post("/api/show", openapi_extra=takes(NamedModel))
    async def ollama_show(request: Request) -> Response:
        model = await named(request)
        try:
            return json_response(await service.off_loop(_shown, service, model, is_large=True))
        except FleetwingError as error:
            reason = service.loader.public_reason(model, error)
            raise HttpError(503, f"The model {model.name} cannot be read. {reason}") from None

    # Many programs pull their model at every start. One that is served is here already, and no other comes.
    @app.post("/api/pull", openapi_extra=takes(NamedModel))
    async def ollama_pull(request: Request) -> Response:
        await named(request)
        return Response('{"status":"success"}\n', media_type="application/json")


def _entry(name: str, model: ServedModel) -> Json:
    facts = model.facts
    return {
        "name": name,
        "model": name,
        "modified_at": _timestamp(facts.modified),
        "size": facts.file_bytes,
        # Clients tell models apart by it. A digest of the weights would have to read them all.
        "digest": sha256(ascii((name, facts)).encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ServedModel) -> Json:
    facts, count, runtime = model.facts, model.facts.parameters, model.runtime
    settings = runtime.settings if isinstance(runtime, Runtime) else vars(model.config)
    return {
        "parent_model": "",
        "format": facts.file_format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": settings["quantization"],
    }


def _running(model: ServedModel, idle_left: float) -> Json:
    size = model.share or model.facts.file_bytes
    return _entry(model.name, model) | {
        "size": size,
        "size_vram": size if model.place == "gpu" else 0,
        "expires_at": _timestamp(time.time() + idle_left if math.isfinite(idle_left) else _NEVER),
        "context_length": model.abilities and model.abilities.max_model_len,
    }


def _shown(service: Service, model: ServedModel) -> Json:
    """It may read the model's tokenizer, so call it off the loop."""
    text, facts = service.loader.text_facts(model), model.facts
    assert model.abilities
    tasks, takes_images, length = model.abilities
    length = length or facts.trained_context
    capabilities = {
        "completion": "generate" in tasks,
        "tools": bool(text.template),  # A model whose template has none is taught a format.
        "insert": text.fills_gaps,
        "vision": takes_images,
        "thinking": text.thinks,
        "embedding": "embed" in tasks,
    }
    return {
        "modified_at": _timestamp(facts.modified),
        "template": text.template,
        "parameters": f"num_ctx {length}",
        "details": _details(model),
        "model_info": {
            "general.architecture": facts.family,
            "general.basename": model.name,
            "general.parameter_count": facts.parameters,
            f"{facts.family}.context_length": length,
            f"{facts.family}.embedding_length": facts.hidden_size,
        },
        "capabilities": [name for name, has in capabilities.items() if has],
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
