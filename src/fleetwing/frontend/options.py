"""The keywords of `LLM`, declared once. The command line makes its flags from `OPTIONS`."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, TypedDict

from fleetwing.errors import ConfigError
from fleetwing.frontend.option_kinds import (
    FILE,
    FOLDER,
    MODEL,
    NAMED_PATHS,
    SECONDS,
    SWITCH,
    TAG_PAIR,
    TEXT,
    TEXT_OR_FILE,
    WINDOWS,
    Kind,
    choice,
    count,
    count_held_to,
    size,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_THREADS = count_held_to(1024)


@dataclass(frozen=True)
class Option:
    group: str
    kind: Kind
    help: str
    default: Any = None


class LLMOptions(TypedDict, total=False):
    """Leaving a keyword out, or passing None, takes its default."""

    revision: Annotated[str | None, Option("Model", TEXT, "Branch, tag or commit of a hub model.")]
    chat_template: Annotated[
        str | PathLike[str] | None,
        Option("Model", TEXT_OR_FILE, "Jinja text, a file of it, or the name of one of the model's own."),
    ]
    thinking_tags: Annotated[
        str | Sequence[str] | None,
        Option(
            "Model", TAG_PAIR, "The tags around reasoning. Unset: <think>,</think> if the model has them."
        ),
    ]
    thinking_closing: Annotated[
        str | None, Option("Model", TEXT, "Text forced at a thinking budget. Unset: the closing tag.")
    ]
    adapters: Annotated[
        Mapping[str, str | PathLike[str]] | None,
        Option("Model", NAMED_PATHS, "LoRA adapters that requests may name. Repeat the flag for several."),
    ]
    vocab_map: Annotated[
        str | PathLike[str] | None,
        Option("Model", FILE, "A reduced vocabulary. Unset: none, unless the model's config asks."),
    ]
    max_image_tokens: Annotated[
        int | None, Option("Model", count(1), "Larger pictures are shrunk. Unset: as the model's files say.")
    ]
    quantization: Annotated[
        str,
        Option(
            "Model",
            choice("auto", "none", "int8", "int4"),
            "Weight format, made at load. auto keeps a quantized checkpoint's values.",
            "auto",
        ),
    ]

    device: Annotated[
        str,
        Option("Machine", choice("auto", "cpu", "cuda"), "Where the model runs. auto prefers a GPU.", "auto"),
    ]
    threads: Annotated[
        int | None,
        Option("Machine", _THREADS, "Compute threads, up to 1,024. Unset: the cores this process may use."),
    ]
    memory: Annotated[
        int | str | None,
        Option("Machine", size(1), "One budget for weights, KV cache and scratch, such as 2GiB."),
    ]
    max_model_len: Annotated[
        int | None,
        Option("Machine", count(2), "Most tokens in a prompt and its reply. Unset: as many as fit."),
    ]
    max_batch_size: Annotated[
        int, Option("Machine", count(1), "Most sequences in one step; each choice or beam is one.", 64)
    ]
    max_step_tokens: Annotated[
        int, Option("Machine", count(1, 2**24), "Most tokens in one step; longer prompts go in chunks.", 512)
    ]

    ttft_target: Annotated[
        float | None, Option("Latency", SECONDS, "Time to a request's first token to aim for.")
    ]
    tpot_target: Annotated[float | None, Option("Latency", SECONDS, "Time between tokens to aim for.")]
    stage_policy: Annotated[
        str | None,
        Option(
            "Latency",
            choice("prefill-first", "throughput-first", "latency-first"),
            "How prompts and replies share a step. Unset: latency-first with a target, else prefill-first.",
        ),
    ]

    prefix_caching: Annotated[
        bool, Option("Cache", SWITCH, "Reuse what earlier requests computed for the same prefix.", True)
    ]
    kv_dtype: Annotated[
        str,
        Option("Cache", choice("auto", "fp16", "int8", "int4"), "Format of cached keys and values.", "auto"),
    ]
    kv_cache_tokens: Annotated[
        int | None, Option("Cache", count(2), "Size of the KV cache in tokens. Unset: from the budget.")
    ]
    kv_host_memory: Annotated[
        int | str, Option("Cache", size(0), "Size of a second tier in memory for evicted blocks.", 0)
    ]
    kv_cache_dir: Annotated[
        str | PathLike[str] | None,
        Option("Cache", FOLDER, "Folder for a tier on disk, which later processes reuse."),
    ]
    kv_disk_size: Annotated[int | str | None, Option("Cache", size(1), "Most that the disk tier may hold.")]
    attention_window: Annotated[
        int | Sequence[int | None] | None,
        Option("Cache", WINDOWS, "Tokens a layer attends to. A list repeats over the layers; 0 is all."),
    ]
    sink_tokens: Annotated[
        int, Option("Cache", count(0), "First tokens that stay in every attention window.", 0)
    ]
    admission: Annotated[
        str,
        Option(
            "Cache",
            choice("fill", "reserve"),
            "fill: use the whole cache and preempt if it runs out. reserve: never preempt.",
            "fill",
        ),
    ]
    cache_event_capacity: Annotated[
        int, Option("Cache", count(0), "How many unread cache events to keep; 0 records none.", 0)
    ]

    speculation: Annotated[
        str | None,
        Option(
            "Speculation",
            choice("auto", "off", "lookup", "draft", "eagle"),
            "Where guesses come from. Unset or auto: lookup, and the draft model if there is one.",
        ),
    ]
    draft_model: Annotated[
        str | PathLike[str] | None,
        Option("Speculation", MODEL, "An EAGLE3 head, or a smaller model with the same tokenizer."),
    ]
    draft_top_k: Annotated[
        int | None, Option("Speculation", count(1), "Fixes the tree: guesses at each place. Usually 10.")
    ]
    draft_steps: Annotated[
        int | None, Option("Speculation", count(1), "Fixes the tree: guesses in a row. Usually 6.")
    ]
    draft_tree_size: Annotated[
        int | None, Option("Speculation", count(2), "Fixes the tree: tokens verified at once. Usually 60.")
    ]

    edge_first_layers: Annotated[
        int | None,
        Option("Cluster", count(1), "Run only the first N layers here, and the middle ones on Ray."),
    ]
    edge_last_layers: Annotated[
        int | None, Option("Cluster", count(1), "The same for the last layers. Either makes the other 1.")
    ]
    cloud_device: Annotated[
        str | None, Option("Cluster", choice("cpu", "cuda"), "Where the middle layers run. Unset: cpu.")
    ]
    cloud_threads: Annotated[
        int | None,
        Option("Cluster", _THREADS, "Threads for the middle layers. Unset: their node's free cores."),
    ]
    cloud_timeout: Annotated[
        float | None, Option("Cluster", SECONDS, "Longest wait for the cloud's answer or restart. Unset: 60.")
    ]
    ray_address: Annotated[
        str | None, Option("Cluster", TEXT, "HOST:PORT of the Ray cluster with the cloud.")
    ]


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in LLMOptions.__annotations__.items()}


def resolve_options(given: Mapping[str, object]) -> dict[str, Any]:
    """A checked value for every keyword, with sizes in bytes and `attention_window` as a list."""
    values = {name: option.default for name, option in OPTIONS.items()}
    for name, value in given.items():
        if name not in OPTIONS:
            raise ConfigError(_describe_unknown(name))
        if value is not None:
            kind = OPTIONS[name].kind
            values[name] = kind.convert(value)
            if values[name] is None:
                raise ConfigError(f"{name} must be {kind.wanted}, not {reprlib.repr(value)}")
    for name in ("cloud_device", "cloud_threads", "cloud_timeout", "ray_address"):
        if values[name] is not None and not is_split(values):
            raise ConfigError(f"{name} needs edge_first_layers or edge_last_layers")
    return values


def is_split(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in ("edge_first_layers", "edge_last_layers"))


def _describe_unknown(name: str) -> str:
    import difflib

    if name in ("dtype", "torch_dtype"):
        return f"Unknown keyword {name!r}. Leave it out: quantization sets the format of the weights."
    near = difflib.get_close_matches(name.lower(), OPTIONS, n=1, cutoff=0.7)
    hint = f"Did you mean {near[0]!r}?" if near else f"The keywords are: {', '.join(OPTIONS)}."
    return f"Unknown keyword {name!r}. {hint}"
