"""How many replicas serve, in which roles, and where. The command line imports this without Ray."""

from dataclasses import dataclass
from typing import Literal

from fleetwing.errors import ConfigError

Role = Literal["both", "prefill", "decode", "flexible"]
ROUTERS = ("prefix", "round-robin")


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The flags of a fleet. With no replicas, the command runs an engine of its own."""

    replicas: int = 0
    prefill_replicas: int = 0
    decode_replicas: int = 0
    flexible_replicas: int = 0
    router: str | None = None  # unset: "prefix"
    ray_address: str | None = None
    is_file_run: bool = False  # No flag. Its replicas need whole processors, and its requests more retries.

    def __post_init__(self) -> None:
        if self.router not in (None, *ROUTERS):
            raise ConfigError(f"--router must be {' or '.join(ROUTERS)}, not {self.router!r}")
        if self.prefill_replicas and not (self.decode_replicas or self.flexible_replicas or self.replicas):
            raise ConfigError("--prefill-replicas needs --decode-replicas, --flexible-replicas or --replicas")
        if self.decode_replicas and not (self.prefill_replicas or self.flexible_replicas):
            raise ConfigError("--decode-replicas needs --prefill-replicas or --flexible-replicas")
        for flag, value in (("--router", self.router), ("--ray-address", self.ray_address)):
            if value is not None and not self.roles:
                split = ", or --edge-first-layers" if flag == "--ray-address" else ""
                raise ConfigError(f"{flag} needs --replicas, or replicas for prefill and decode{split}")

    @property
    def roles(self) -> dict[str, Role]:
        """Each replica's role, by the name that logs and metrics give it."""
        counts: list[tuple[str, Role, int]] = [
            ("replica", "both", self.replicas),
            ("prefill", "prefill", self.prefill_replicas),
            ("decode", "decode", self.decode_replicas),
            ("flexible", "flexible", self.flexible_replicas),
        ]
        return {f"{stem}-{index}": role for stem, role, count in counts for index in range(count)}
