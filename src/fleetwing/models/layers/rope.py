"""Rotary frequencies. They never depend on a sequence's length, so cached keys stay valid."""

import math
from operator import truediv
from typing import NamedTuple

from fleetwing.ir.ops import QueryGrowth
from fleetwing.sources.config import ModelConfig

# Up to the trained length "dynamic" changes nothing, and "mrope" only says that positions have three axes.
_KINDS = ("default", "linear", "yarn", "llama3", "longrope", "proportional", "dynamic", "mrope")
_ORIGINAL = "original_max_position_embeddings"
_PARTIAL, _GROWTH = "partial_rotary_factor", "llama_4_scaling_beta"


class Rope(NamedTuple):
    """The angle that each pair of a head's channels turns by, from one position to the next."""

    frequencies: tuple[float, ...]
    gain: float = 1.0  # multiplies what the pairs add to the attention scores


class ThreeAxes(NamedTuple):
    """How frequencies are dealt to time, height and width. `mrope_section` overrides `sections`."""

    sections: tuple[int, int, int]
    interleaved: bool = False


def rope_settings(config: ModelConfig) -> ModelConfig:
    """`transformers` 5 keeps everything in rope_parameters; earlier ones have rope_theta and rope_scaling."""
    rope = config.section("rope_parameters")
    rope = rope.section("full_attention") if "full_attention" in rope else rope
    return config.section("rope_scaling") if "rope_scaling" in config else rope


def read_rope(
    config: ModelConfig,
    head_size: int,
    settings: ModelConfig | None = None,
    *,
    context: int = 0,
    may_turn_part: bool = False,
    grows_queries: bool = False,
) -> Rope:
    """`settings` is for models whose layers do not all turn alike, and `context` is the `Tracer`'s.

    The flags tell what the family implements. Without them, the keys for those are refused.
    """
    rope = settings or rope_settings(config)
    turned = _turned_channels(config, rope, head_size, may_turn_part)
    head_size = head_size if _kind(rope) == "proportional" else turned
    if config.flag("rope_interleaved", False):
        config.refuse("rope_interleaved", "a head's two halves are paired")
    if rope.amount(_GROWTH) and not grows_queries:
        rope.refuse(_GROWTH, "this family's queries are not scaled by position")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    if _kind(rope) == "dynamic" and "alpha" in rope:  # NTK scaling by a fixed amount, as in vLLM
        theta *= rope.number("alpha") ** (head_size / max(head_size - 2, 1))
    plain = tuple(theta ** (-channel / head_size) for channel in range(0, head_size, 2))
    match _kind(rope):
        case "linear":
            kept, factor, gain = [0.0] * len(plain), rope.number("factor"), 1.0
        case "llama3":
            kept = [_llama3_kept(frequency, config, rope) for frequency in plain]
            factor, gain = rope.number("factor"), 1.0
        case "yarn":
            kept, factor = _yarn_kept(config, rope, theta, head_size), _yarn_factor(config, rope)
            gain = _yarn_magnitude(rope, factor) ** 2  # Queries and keys both grow by it.
        case "longrope":
            return _longrope(config, rope, plain, context)
        case "proportional":  # The pairs are those of a whole head, and the slow ones stand still.
            factor, moving = rope.number("factor", 1), turned // 2
            return Rope(tuple(f / factor if pair < moving else 0.0 for pair, f in enumerate(plain)))
        case _:
            return Rope(plain)
    return Rope(tuple(f * (k + (1 - k) / factor) for f, k in zip(plain, kept, strict=True)), gain)


def read_query_growth(config: ModelConfig) -> QueryGrowth | None:
    rope = rope_settings(config)
    return (
        QueryGrowth(rope.amount(_GROWTH), _original_context(config, rope)) if rope.amount(_GROWTH) else None
    )


def rope_axes(config: ModelConfig, head_size: int, layout: ThreeAxes) -> tuple[int, ...]:
    """The axis that each frequency follows."""
    rope, count = rope_settings(config), head_size // 2
    sections = rope.indices("mrope_section", 1 << 16) or layout.sections
    if len(sections) != 3 or not (layout.interleaved or sum(sections) == count):
        rope.refuse("mrope_section", f"it must be three numbers that add up to {count}")
    if layout.interleaved:
        return tuple(index % 3 if index // 3 < sections[index % 3] else 0 for index in range(count))
    return tuple(axis for axis, size in enumerate(sections) for _ in range(size))


def trained_context(config: ModelConfig) -> int:
    """Model cards say to add YaRN for longer texts, and to leave max_position_embeddings as it is."""
    rope, context = rope_settings(config), _stated_context(config)
    if _kind(rope) == "yarn":
        return max(context, round(_original_context(config, rope) * _yarn_factor(config, rope)))
    return context


def short_context(config: ModelConfig) -> int | None:
    """If the model has LongRoPE, the longest context that its short factors serve."""
    rope = rope_settings(config)
    if _kind(rope) != "longrope":
        return None
    return config.count(_ORIGINAL) if _ORIGINAL in config else rope.count(_ORIGINAL)


def is_plain(rope: ModelConfig) -> bool:
    """Whether any Llama layer can turn by these settings, whatever its heads and its context."""
    is_whole = rope.number(_PARTIAL, 1) == 1 and _kind(rope) not in ("longrope", "proportional")
    return is_whole and not rope.amount(_GROWTH)


def _kind(rope: ModelConfig) -> str:
    key = "rope_type" if "rope_type" in rope else "type"
    if "long_factor" in rope and rope.as_dict().get(key) in ("su", "yarn"):  # as the first Phi-3 called it
        return "longrope"
    return rope.choice(key, _KINDS, "default")


def _turned_channels(config: ModelConfig, rope: ModelConfig, head_size: int, may_turn_part: bool) -> int:
    is_proportional = _kind(rope) == "proportional"
    for scope in (config, rope):
        if scope.number(_PARTIAL, 1) != 1 and not (may_turn_part or is_proportional):
            scope.refuse(_PARTIAL, "this family rotates whole heads")
    scope = rope if _PARTIAL in rope else config
    share = scope.number(_PARTIAL, 1)
    turned = int(head_size * min(share, 1))
    if share > 1 or turned < 2 or (turned % 2 and not is_proportional):
        scope.refuse(_PARTIAL, f"it must leave an even number of a head's {head_size} channels")
    return turned


def _longrope(config: ModelConfig, rope: ModelConfig, plain: tuple[float, ...], context: int) -> Rope:
    """`transformers` changes to the long factors as a sequence grows. We choose once, by the `context`."""
    for key in ("short_mscale", "long_mscale"):
        if key in rope:
            rope.refuse(key, "one attention_factor serves both sets of factors")
    original = _original_context(config, rope)
    factors = {key: rope.numbers(key, len(plain)) for key in ("short_factor", "long_factor")}
    for key, values in factors.items():
        if min(values) <= 0:
            rope.refuse(key, "each must be above 0")
    chosen = factors["long_factor" if context > original else "short_factor"]
    suggested = math.sqrt(1 + math.log(max(_yarn_factor(config, rope), 1), max(original, 2)))
    return Rope(tuple(map(truediv, plain, chosen)), rope.number("attention_factor", suggested) ** 2)


def _stated_context(config: ModelConfig) -> int:
    return config.count("max_position_embeddings", 2048)


def _original_context(config: ModelConfig, rope: ModelConfig) -> int:
    return config.count(_ORIGINAL, rope.count(_ORIGINAL, _stated_context(config)))


def _llama3_kept(frequency: float, config: ModelConfig, rope: ModelConfig) -> float:
    """Slows the channels that turn few times over the original context, and blends those in between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = _original_context(config, rope) * frequency / (2 * math.pi)
    return 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)


def _yarn_kept(config: ModelConfig, rope: ModelConfig, theta: float, head_size: int) -> list[float]:
    """The same idea as Llama 3's, with a blend that is linear in the channel instead of in the turns."""
    if theta <= 1:
        (rope if "rope_theta" in rope else config).refuse("rope_theta", "YaRN needs it above 1")

    def channel_turning(turns: float) -> float:
        return head_size / 2 * math.log(_original_context(config, rope) / (2 * math.pi * turns), theta)

    first = channel_turning(rope.amount("beta_fast") or 32)
    last = channel_turning(rope.amount("beta_slow") or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    span = last - first or 0.001
    share = rope.amount("extrapolation_factor") if "extrapolation_factor" in rope else 1
    return [share * (1 - min(max((channel - first) / span, 0), 1)) for channel in range(head_size // 2)]


def _yarn_factor(config: ModelConfig, rope: ModelConfig) -> float:
    return rope.number("factor", _stated_context(config) / _original_context(config, rope))


def _yarn_magnitude(rope: ModelConfig, factor: float) -> float:
    """`transformers`' attention_factor replaces the suggested value, and vLLM's attn_factor multiplies it."""

    def suggested(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    above, below = rope.amount("mscale"), rope.amount("mscale_all_dim")
    default = suggested(above) / suggested(below) if above and below else suggested(1)
    default = default if rope.flag("apply_yarn_scaling", True) else 1
    return rope.number("attention_factor", default * rope.number("attn_factor", 1.0))
