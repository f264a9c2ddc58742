"""Rotary frequencies. They never depend on a sequence's length, so cached keys stay valid."""

import math

from fleetwing.models.config import Config


def rope_frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    # `transformers` 5 keeps everything under rope_parameters; earlier ones have rope_theta and rope_scaling.
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    for scope in (config, rope):
        if scope.number("partial_rotary_factor", 1.0) != 1.0:
            scope.refuse("partial_rotary_factor", "whole heads are rotated")
    if config.flag("rope_interleaved", False):
        config.refuse("rope_interleaved", "a head's two halves are paired")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    frequencies = [theta ** (-channel / head_size) for channel in range(0, head_size, 2)]
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", ("default", "llama3"), "default")
    if kind == "llama3":
        frequencies = [_llama3_scaled(frequency, rope) for frequency in frequencies]
    return tuple(frequencies)


def _llama3_scaled(frequency: float, rope: Config) -> float:
    """Slows the channels that turn few times over the original context, and blends those in between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.count("original_max_position_embeddings") * frequency / (2 * math.pi)
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / rope.number("factor"))
