"""`EngineConfig`: every setting of an engine, declared once.

The keywords of `LLM` and the flags of the commands are resolved into one frozen, typed value, which every
layer reads. Each field's `Option` says the rest: how its value is checked, its flag and help, whether it
changes answers (and so goes into the fingerprints of stored ones), and whether the cloud of a split model
needs it. So a new option is a field and a line of `EngineArgs` here, and the code that reads it.
"""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypedDict, get_args

from fleetwing import config_kinds as kinds
from fleetwing.config_kinds import Kind, choice, count, size
from fleetwing.errors import ConfigError
from fleetwing.quantization import RECIPES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Edge-LLM's default for each, and our limit. A tree's size counts its root.
TREE_SETTINGS = {"draft_top_k": (10, 64), "draft_steps": (6, 64), "draft_tree_size": (60, 512)}
_THREADS = kinds.count_held_to(1024)

StagePolicy = Literal["prefill-first", "throughput-first", "latency-first"]
Need = Literal["head", "cache"]  # to generate with; of tokens that outlast a step


class Option(NamedTuple):
    """The metadata of one field of `EngineConfig`."""

    group: str  # its heading in --help
    kind: Kind
    help: str
    default: Any
    changes_answers: bool
    for_cloud: bool
    needs: Need | None  # what a model must have for it to mean anything


def option(
    group: str,
    kind: Kind,
    help: str,
    default: Any = None,
    *,
    answers: bool = False,
    cloud: bool = False,
    needs: Need | None = None,
) -> Any:
    return field(
        default=default, metadata={Option: Option(group, kind, help, default, answers, cloud, needs)}
    )


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The settings of one engine. Sizes are in bytes and times in seconds.

    `resolve` checks each value that a user gave. Making one in any way checks that the values go together.
    """

    revision: str | None = option("Model", kinds.TEXT, "Branch, tag or commit of a hub model.", cloud=True)
    chat_template: str | Path | None = option(
        "Model",
        kinds.TEXT_OR_FILE,
        "Jinja text, a file of it, or the name of one of the model's own.",
        answers=True,
        needs="cache",
    )
    thinking_tags: tuple[str, str] | None = option(
        "Model",
        kinds.TAG_PAIR,
        "The tags around reasoning. Unset: <think>,</think> if the model has them.",
        answers=True,
        needs="head",
    )
    thinking_closing: str | None = option(
        "Model",
        kinds.TEXT,
        "Text forced at a thinking budget. Unset: the closing tag.",
        answers=True,
        needs="head",
    )
    adapters: Mapping[str, Path] | None = option(
        "Model", kinds.NAMED_PATHS, "LoRA adapters that requests may name. Repeat the flag for several."
    )
    vocab_map: Path | None = option(
        "Model",
        kinds.FILE,
        "A reduced vocabulary. Unset: none, unless the model's config asks.",
        answers=True,
        needs="head",
    )
    max_image_tokens: int | None = option(
        "Model",
        count(0),
        "Larger images are shrunk; 0 loads no vision tower. Unset: as the model's files say.",
        answers=True,
        needs="head",
    )
    quantization: str = option(
        "Model",
        choice("auto", *RECIPES),
        "Weight format, made at load. auto keeps a quantized checkpoint's values.",
        "auto",
        answers=True,
        cloud=True,
    )

    device: str = option(
        "Machine", choice("auto", "cpu", "cuda"), "Where the model runs. auto prefers a GPU.", "auto"
    )
    threads: int | None = option(
        "Machine", _THREADS, "Compute threads, up to 1,024. Unset: the cores this process may use."
    )
    memory: int | None = option(
        "Machine", size(1), "One budget for weights, KV cache and scratch, such as 2GiB."
    )
    # It changes a reply that it cuts, which records that itself, and LongRoPE's factors, which a setup names.
    max_model_len: int | None = option(
        "Machine", count(2), "Most tokens in a prompt and its reply. Unset: as many as fit.", cloud=True
    )
    max_batch_size: int = option(
        "Machine", count(1), "Most sequences in one step; each choice or beam is one.", 64, cloud=True
    )
    max_step_tokens: int = option(
        "Machine", count(1, 2**24), "Most tokens in one step; longer prompts go in chunks.", 512, cloud=True
    )

    ttft_target: float | None = option(
        "Latency", kinds.SECONDS, "Time to a request's first token to aim for."
    )
    tpot_target: float | None = option(
        "Latency", kinds.SECONDS, "Time between tokens to aim for.", needs="head"
    )
    stage_policy: StagePolicy | None = option(
        "Latency",
        choice(*get_args(StagePolicy)),
        "How prompts and replies share a step. Unset: latency-first with a target, else prefill-first.",
    )

    prefix_caching: bool = option(
        "Cache", kinds.SWITCH, "Reuse what earlier requests computed for the same prefix.", True
    )
    kv_dtype: str = option(
        "Cache",
        choice("auto", "fp16", "int16", "int8", "fp8", "int4"),
        "Format of cached keys and values. int8 is as small as fp8, and more precise.",
        "auto",
        answers=True,
        cloud=True,
    )
    kv_cache_tokens: int | None = option(
        "Cache", count(2), "Size of the KV cache in tokens. Unset: from the budget."
    )
    kv_cache_states: int | None = option(
        "Cache", count(1), "How many recurrent states the cache holds. Unset: from the budget.", needs="cache"
    )
    kv_host_memory: int = option(
        "Cache", size(0), "Size of a second tier in memory for evicted blocks.", 0, needs="cache"
    )
    kv_cache_dir: Path | None = option(
        "Cache", kinds.FOLDER, "Folder for a tier on disk, which later processes reuse.", needs="cache"
    )
    kv_disk_size: int | None = option("Cache", size(1), "Most that the disk tier may hold.", needs="cache")
    attention_window: list[int | None] | None = option(
        "Cache",
        kinds.WINDOWS,
        "Tokens a layer attends to. A list repeats over the layers; 0 is all.",
        answers=True,
        cloud=True,
        needs="cache",
    )
    sink_tokens: int = option(
        "Cache",
        count(0),
        "First tokens that stay in every attention window.",
        0,
        answers=True,
        cloud=True,
        needs="cache",
    )
    admission: Literal["fill", "reserve"] = option(
        "Cache",
        choice("fill", "reserve"),
        "fill: use the whole cache and preempt if it runs out. reserve: never preempt.",
        "fill",
    )
    cache_event_capacity: int = option(
        "Cache", count(0), "How many unread cache events to keep; 0 records none.", 0
    )

    speculation: str | None = option(
        "Speculation",
        choice("auto", "off", "lookup", "draft", "eagle", "mtp"),
        "Where draft tokens come from. Unset or auto: lookup, and the draft model or the model's MTP head.",
        needs="head",
    )
    draft_model: str | Path | None = option(
        "Speculation",
        kinds.MODEL,
        "An EAGLE3 head, or a smaller model with the same tokenizer.",
        needs="head",
    )
    draft_top_k: int | None = option(
        "Speculation", count(1), "Fixes the tree: draft tokens at each place. Usually 10.", needs="head"
    )
    draft_steps: int | None = option(
        "Speculation", count(1), "Fixes the tree: draft tokens in a row. Usually 6.", needs="head"
    )
    draft_tree_size: int | None = option(
        "Speculation", count(2), "Fixes the tree: tokens verified at once. Usually 60.", needs="head"
    )

    edge_first_layers: int | None = option(
        "Cluster", count(1), "Run only the first N layers here, and the middle ones on Ray."
    )
    edge_last_layers: int | None = option(
        "Cluster", count(1), "The same for the last layers. Either makes the other 1."
    )
    cloud_device: str | None = option(
        "Cluster", choice("cpu", "cuda"), "Where the middle layers run. Unset: cpu."
    )
    cloud_threads: int | None = option(
        "Cluster", _THREADS, "Threads for the middle layers. Unset: their node's free cores."
    )
    cloud_timeout: float | None = option(
        "Cluster", kinds.SECONDS, "Longest wait for the cloud's answer or restart. Unset: 60."
    )
    ray_address: str | None = option("Cluster", kinds.TEXT, "HOST:PORT of the Ray cluster with the cloud.")

    # No keyword: a server sets it. Its requests are other people's, so `memory` must fit the largest.
    is_served: bool = False
    # Nor this. `memory` is one model's share of a server's budget, which pays for the process itself.
    is_share: bool = False
    adapter_room: int = 0  # bytes that the share has for its adapters, beyond `memory`

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """The config for these keywords of `LLM`, or for what `to_wire` gave. None takes the default."""
        values = {}
        for name, value in given.items():
            if name not in OPTIONS:
                raise ConfigError(_describe_unknown(name))
            if value is not None:
                kind = OPTIONS[name].kind
                values[name] = kind.convert(value)
                if values[name] is None:
                    raise ConfigError(f"{name} must be {kind.wanted}, not {reprlib.repr(value)}")
        return cls(**values)

    def __post_init__(self) -> None:
        for name in ("cloud_device", "cloud_threads", "cloud_timeout", "ray_address"):
            if getattr(self, name) is not None and not self.edge_layers:
                raise ConfigError(f"{name} needs edge_first_layers or edge_last_layers")
        if self.stage_policy == "latency-first" and not (self.ttft_target or self.tpot_target):
            raise ConfigError('stage_policy="latency-first" needs ttft_target or tpot_target')
        if self.stage_policy == "prefill-first" and self.ttft_target:
            raise ConfigError('ttft_target changes nothing under stage_policy="prefill-first"; drop either')
        if self.kv_disk_size is not None and self.kv_cache_dir is None:
            raise ConfigError("kv_disk_size needs kv_cache_dir")
        if not self.prefix_caching and (self.kv_host_memory or self.kv_cache_dir is not None):
            raise ConfigError("kv_host_memory and kv_cache_dir hold prefixes, so they need prefix_caching")
        for name, (_, most) in TREE_SETTINGS.items():
            if (value := getattr(self, name)) is not None and value > most:
                raise ConfigError(f"{name} must be at most {most}, not {value}")
            if value is not None and self.speculation == "off":
                raise ConfigError(f"speculation is off, so {name} would change nothing")
        if self.speculation in ("off", "lookup", "mtp") and self.draft_model is not None:
            raise ConfigError(f"speculation is {self.speculation!r}, which uses no draft_model")
        if self.speculation == "draft" and self.draft_model is None:
            raise ConfigError("speculation is 'draft', which needs a draft_model")

    @property
    def edge_layers(self) -> tuple[int, int] | None:
        """How many of the first and the last layers run here, if the model is split with a cloud."""
        first, last = self.edge_first_layers, self.edge_last_layers
        return (first or 1, last or 1) if first or last else None

    @property
    def fixed_tree(self) -> tuple[int, ...] | None:
        """The values of `TREE_SETTINGS`, or None if the engine is to size its drafts."""
        if all(getattr(self, name) is None for name in TREE_SETTINGS):
            return None
        return tuple(getattr(self, name) or usual for name, (usual, _) in TREE_SETTINGS.items())

    def answer_settings(self) -> dict[str, Any]:
        """The settings that change answers. Threads, budgets, batch sizes and cache tiers never do."""
        return {name: getattr(self, name) for name, each in OPTIONS.items() if each.changes_answers}

    def needing(self, lacked: Collection[Need]) -> list[str]:
        """The options that are set, and that ask for something which a model without these cannot do."""
        is_set = {name: getattr(self, name) != each.default for name, each in OPTIONS.items()}
        is_set["speculation"] = self.speculation not in (None, "auto", "off")
        is_set["max_image_tokens"] = bool(self.max_image_tokens)
        return [name for name, each in OPTIONS.items() if is_set[name] and each.needs in lacked]

    def without(self, names: Collection[str]) -> Self:
        """The same config, with these options unset."""
        unset = {name: OPTIONS[name].default for name in names}
        if "tpot_target" in unset and self.stage_policy == "latency-first" and not self.ttft_target:
            unset["stage_policy"] = None
        return replace(self, **unset)

    def for_cloud(self) -> Self:
        """The config of the middle layers of a split model."""
        shared = {name: getattr(self, name) for name, each in OPTIONS.items() if each.for_cloud}
        return type(self)(device=self.cloud_device or "cpu", **shared)

    def to_wire(self) -> dict[str, Any]:
        """The settings as JSON values, for a process that starts in another folder."""
        given = ((name, each.kind, getattr(self, name)) for name, each in OPTIONS.items())
        return {name: kind.to_wire(value) for name, kind, value in given if value is not None}


OPTIONS: dict[str, Option] = {
    each.name: each.metadata[Option] for each in fields(EngineConfig) if each.metadata
}


class EngineArgs(TypedDict, total=False):
    """The keywords of `LLM`, in the forms that users may give them, for type checkers and editors."""

    revision: str | None
    chat_template: str | PathLike[str] | None
    thinking_tags: str | Sequence[str] | None
    thinking_closing: str | None
    adapters: Mapping[str, str | PathLike[str]] | None
    vocab_map: str | PathLike[str] | None
    max_image_tokens: int | None
    quantization: str
    device: str
    threads: int | None
    memory: int | str | None
    max_model_len: int | None
    max_batch_size: int
    max_step_tokens: int
    ttft_target: float | None
    tpot_target: float | None
    stage_policy: str | None
    prefix_caching: bool
    kv_dtype: str
    kv_cache_tokens: int | None
    kv_cache_states: int | None
    kv_host_memory: int | str
    kv_cache_dir: str | PathLike[str] | None
    kv_disk_size: int | str | None
    attention_window: int | Sequence[int | None] | None
    sink_tokens: int
    admission: str
    cache_event_capacity: int
    speculation: str | None
    draft_model: str | PathLike[str] | None
    draft_top_k: int | None
    draft_steps: int | None
    draft_tree_size: int | None
    edge_first_layers: int | None
    edge_last_layers: int | None
    cloud_device: str | None
    cloud_threads: int | None
    cloud_timeout: float | None
    ray_address: str | None


def _describe_unknown(name: str) -> str:
    import difflib

    if name in ("dtype", "torch_dtype"):
        return f"Unknown keyword {name!r}. Leave it out: quantization sets the format of the weights."
    near = difflib.get_close_matches(name.lower(), OPTIONS, n=1, cutoff=0.7)
    hint = f"Did you mean {near[0]!r}?" if near else f"The keywords are: {', '.join(OPTIONS)}."
    return f"Unknown keyword {name!r}. {hint}"
