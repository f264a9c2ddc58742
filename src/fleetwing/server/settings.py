"""The server's own settings. Those of the model and the engine are in `EngineConfig`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from fleetwing.errors import ConfigError

IDLE_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The flags of `fleetwing serve` that concern HTTP, checked."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_queue: int = 256
    max_body_bytes: int | None = None  # unset: by whether the model takes images
    drain_seconds: int = 30
    stall_seconds: float = 60.0  # how long a client may take to send a body, or go without reading
    heartbeat_seconds: float = 5.0  # the longest that a stream is silent
    idle_seconds: float | None = None  # unset: a lone model stays, and one of several has IDLE_SECONDS
    turn_seconds: tuple[float, float] = (2.0, 30.0)  # the least and the most of a newly loaded model's turn
    retry_seconds: float = 2.0  # until a model that failed to load is tried again; it doubles each time
    pace: bool = False
    management: bool = False
    adapter_dir: Path | None = None

    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        """The settings among these values, which are named as the flags are."""
        renamed = {"api_key": "api_keys", "allow_host": "allowed_hosts", "allow_origin": "allowed_origins"}
        given = {renamed.get(name, name): value for name, value in values.items()}
        if mib := given.get("max_body_mib"):
            given["max_body_bytes"] = mib << 20
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    def __post_init__(self) -> None:
        if self.idle_seconds is not None and not self.idle_seconds > 0:
            raise ConfigError("--idle-seconds must be above 0, or inf for never")
        for key in self.api_keys:
            if not (key and key.isascii() and key.isprintable() and key == key.strip()):
                raise ConfigError("--api-key must be printable ASCII, not empty, with no space at either end")
        for origin in self.allowed_origins:
            if origin != "*" and not _is_origin(origin):
                raise ConfigError(f"--allow-origin takes a form such as https://example.com, not {origin!r}")
        for host in self.allowed_hosts:
            if ":" in host or "/" in host:
                raise ConfigError(f"--allow-host takes a name with no scheme or port, not {host!r}")
        if self.adapter_dir is not None and not self.management:
            raise ConfigError("--adapter-dir is read by the management routes, so it needs --management")
        if self.adapter_dir is not None and not self.adapter_dir.is_dir():
            raise ConfigError(f"--adapter-dir must be a folder, and {self.adapter_dir} is not one")


def _is_origin(text: str) -> bool:
    try:
        parts = urlsplit(text)
    except ValueError:
        return False
    return bool(parts.netloc) and text == f"{parts.scheme}://{parts.netloc}"
