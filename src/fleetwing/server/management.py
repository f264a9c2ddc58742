"""The routes under `/admin`, which exist only with `--management`. `?model=NAME` says which model they mean.

A route's function has no docstring, since FastAPI would publish it in `/openapi.json`.
"""

import asyncio
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from starlette.types import Send

from fleetwing.cache.events import CacheEvent
from fleetwing.protocols.common.protocol import HttpError, server_sent_event
from fleetwing.server.models import ServedModel
from fleetwing.server.service import Service
from fleetwing.server.transport import ChunkSender, WhileConnected, json_response

# One step of a path on every system: no separator, no drive, and no leading dot.
_ADAPTER_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_EVENT_POLL_SECONDS = 0.05


def add_management_routes(app: FastAPI, service: Service) -> None:
    catalog = service.catalog
    changing_adapters = asyncio.Lock()
    being_read: set[ServedModel] = set()

    async def meant(name: str | None) -> ServedModel:
        """With no name, the only model, or the only one that generates."""
        await service.until_started()
        generators = [
            each for each in catalog.models if not each.abilities or "generate" in each.abilities.tasks
        ]
        candidates = [catalog.find(name)[0]] if name else generators or catalog.models
        if len(candidates) > 1:
            raise HttpError(400, "This server has several models, so add ?model=NAME", param="model")
        return candidates[0]

    @app.get("/admin/adapters")
    async def list_adapters(model: str | None = None) -> Response:
        await service.until_started()
        loaded = [
            name for each in ([await meant(model)] if model else catalog.models) for name in each.adapters
        ]
        available = await service.off_loop(_available, service.settings.adapter_dir)
        return json_response({"loaded": loaded, "available": sorted(available)})

    @app.put("/admin/adapters/{name}")
    async def load_adapter(name: str, model: str | None = None) -> Response:
        base = await meant(model)
        async with changing_adapters:
            if catalog.is_taken(name):
                raise HttpError(409, f"The name {name!r} is taken; unload that adapter, or rename this one")
            # The name is only ever looked up in a listing, and never joined to a path.
            available = await service.off_loop(_available, service.settings.adapter_dir)
            if name not in available:
                raise HttpError(404, f"The folder given as --adapter-dir has no adapter {name[:200]!r}")
            with service.ticket(is_queued=False) as ticket:
                runtime = await ticket.hold(base.name, None)
                await service.off_loop(runtime.adapters.load, name, available[name])
                base.adapters = {**base.adapters, name: available[name]}
        return json_response(catalog.card(name))

    @app.delete("/admin/adapters/{name}")
    async def unload_adapter(name: str) -> Response:
        await service.until_started()
        async with changing_adapters:
            if (base := catalog.base_of(name)) is None:
                raise HttpError(404, f"No adapter {name[:200]!r} is loaded")
            with service.ticket(is_queued=False) as ticket:
                runtime = await ticket.hold(base.name, None) if base.state in ("loading", "loaded") else None
                base.adapters = {key: path for key, path in base.adapters.items() if key != name}
                if runtime and name in runtime.adapters.names():
                    await service.off_loop(runtime.adapters.unload, name)
        return json_response({"id": name, "object": "model", "deleted": True})

    @app.get("/admin/cache")
    async def cache_stats(model: str | None = None) -> Response:
        served = await meant(model)
        if served.state != "loaded" or served.runtime is None:
            raise HttpError(409, f"The model {served.name} is not loaded, so it has no cache in memory")
        stats = served.runtime.engine.cache_stats()
        return json_response(dataclasses.asdict(stats) | {"hit_rate": stats.hit_rate})

    @app.get("/admin/cache/events")
    async def cache_events(model: str | None = None) -> Response:
        served = await meant(model)

        async def respond(send: Send) -> None:
            if served in being_read:
                raise HttpError(409, "Another client is reading the events, and each is given out once")
            being_read.add(served)
            try:
                await _send_events(service, served, ChunkSender(send))
            finally:
                being_read.remove(served)

        return WhileConnected(respond)


def _available(folder: Path | None) -> dict[str, Path]:
    """PEFT folders by their names, and single files by their stems."""
    entries = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    found = {
        path.stem: path for path in entries if path.suffix in (".safetensors", ".gguf") and path.is_file()
    }
    found |= {path.name: path for path in entries if path.is_dir()}
    return {name: path for name, path in found.items() if _ADAPTER_NAME.fullmatch(name)}


async def _send_events(service: Service, model: ServedModel, sender: ChunkSender) -> None:
    """The cache keeps a bounded backlog, so a slow reader loses the oldest and sees a gap in the ids.

    A reader does not hold the model. Each load starts the ids afresh, with a `created` event.
    """
    await sender.start_stream()
    while not service.draining and service.failure is None:
        if model.state == "loaded" and model.runtime and (events := model.runtime.engine.cache_events(0)):
            await sender.send(await service.off_loop(_as_text, events))
        await asyncio.sleep(_EVENT_POLL_SECONDS)
    await sender.send("", last=True)


def _as_text(events: Sequence[CacheEvent | dict[str, Any]]) -> str:
    bodies = (each if isinstance(each, dict) else dataclasses.asdict(each) for each in events)
    return "".join(map(server_sent_event, bodies))
