"""The engine's settings. Sizes are in bytes, and times in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fleetwing.errors import ConfigError

StagePolicy = Literal["prefill-first", "throughput-first", "latency-first"]


@dataclass(frozen=True)
class EngineOptions:
    """`frontend/options.py` has checked each value. This checks that they go together."""

    max_model_len: int | None = None
    max_batch_size: int = 64
    max_step_tokens: int = 512
    memory: int | None = None
    prefix_caching: bool = True
    kv_cache_tokens: int | None = None
    kv_host_memory: int = 0
    kv_cache_dir: Path | None = None
    kv_disk_size: int | None = None
    attention_window: Sequence[int | None] | None = None  # as asked for; the back end has the outcome
    # "fill" admits a request when its prompt fits, and preempts if answers outgrow the cache.
    # "reserve" admits it when its longest answer fits too, and so never preempts.
    admission: Literal["fill", "reserve"] = "fill"
    cache_event_capacity: int = 0
    ttft_target: float | None = None  # from submission to the first token
    tpot_target: float | None = None  # between two tokens of a running request
    stage_policy: StagePolicy | None = None  # unset: "latency-first" with a target, else "prefill-first"
    is_served: bool = False  # Its requests are other people's, so `memory` must have room for the largest.

    def __post_init__(self) -> None:
        if self.stage_policy == "latency-first" and not (self.ttft_target or self.tpot_target):
            raise ConfigError('stage_policy="latency-first" needs ttft_target or tpot_target')
        if self.stage_policy == "prefill-first" and self.ttft_target:
            raise ConfigError('ttft_target changes nothing under stage_policy="prefill-first"; drop either')
        if self.kv_disk_size is not None and self.kv_cache_dir is None:
            raise ConfigError("kv_disk_size needs kv_cache_dir")
        if not self.prefix_caching and (self.kv_host_memory or self.kv_cache_dir is not None):
            raise ConfigError("kv_host_memory and kv_cache_dir hold prefixes, so they need prefix_caching")
