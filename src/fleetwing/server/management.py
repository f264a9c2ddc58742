"""The routes under `/admin`, which exist only with `--management`."""

import asyncio
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from starlette.types import Send

from fleetwing.cache.events import CacheEvent
from fleetwing.protocols.openai.chunks import event
from fleetwing.server.errors import HttpError, json_response
from fleetwing.server.exchange import ChunkSender, WhileConnected
from fleetwing.server.service import Service
from fleetwing.server.status import model_card

# One step of a path on every system: no separator, no drive, and no leading dot.
_ADAPTER_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_EVENT_POLL_SECONDS = 0.05


def add_management_routes(app: FastAPI, service: Service) -> None:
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
        return json_response(model_card(service, name))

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
    found = {path.stem: path for path in entries if path.suffix == ".safetensors" and path.is_file()}
    found |= {path.name: path for path in entries if path.is_dir()}
    return {name: path for name, path in found.items() if _ADAPTER_NAME.fullmatch(name)}


async def _send_events(service: Service, sender: ChunkSender) -> None:
    """The cache keeps a bounded backlog, so a slow reader loses the oldest and sees a gap in the ids."""
    engine = service.runtime.engine
    await sender.start()
    while not service.draining and engine.status().failure is None:
        if events := engine.cache_events(0):
            await sender.send(await service.off_loop(_as_text, events))
        await asyncio.sleep(_EVENT_POLL_SECONDS)
    await sender.send("", last=True)


def _as_text(events: Sequence[CacheEvent | dict[str, Any]]) -> str:
    return "".join(event(each if isinstance(each, dict) else dataclasses.asdict(each)) for each in events)
