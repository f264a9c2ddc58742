"""An EAGLE3 head: one decoder layer that continues a base model's hidden states.

It may be saved as EAGLE's authors and SpecForge do, or as vLLM's `speculators` does.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fleetwing.errors import ModelError
from fleetwing.ir.cache_spec import PayloadSpec
from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import Model
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.mlp import MLP
from fleetwing.sources.base import EAGLE_TENSOR, ModelSource
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.config import ModelConfig

_TAPPED_LAYERS = "eagle_aux_hidden_state_layer_ids"
_VERSION_KEY, _VERSION = "fleetwing_format_version", 2
_TABLE = "embed_tokens.weight"
_SPARE = ("d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight")  # The last two serve training.


@dataclass(frozen=True)
class EagleHead:
    """An EAGLE3 head, with the base model that it drafts for.

    A row's features are the base model's taps, then the head's own hidden state; one of the two is zero.
    The head's Program has that hidden state as its tap.
    """

    model: Model
    base: Model  # with the taps that the head reads, as its payload
    token_ids: list[int]  # the base model's id for each of the head's logits


def is_eagle(source: ModelSource) -> bool:
    return EAGLE_TENSOR in source.checkpoint().tensors


def default_layers(count: int) -> list[int]:
    return [min(2, count - 1), count // 2, max(count - 3, 0)]


def with_taps(base: Model, layers: list[int]) -> Model:
    """The same model, with the inputs of these layers as its taps. Those replace any pooling's."""
    taps = tuple(base.program.layers[index].input for index in layers)
    return replace(base, program=replace(base.program, taps=taps, pooling=None))


def layer_settings(layers: list[int]) -> dict[str, Any]:
    """The keys of config.json by which this engine, vLLM and SGLang all read the inputs of these layers."""
    outputs = [layer - 1 for layer in layers]
    return {_TAPPED_LAYERS: layers, "eagle_config": {_TAPPED_LAYERS: outputs}, _VERSION_KEY: _VERSION}


def load_eagle(source: ModelSource, base: Model) -> EagleHead:
    config, checkpoint = source.config, source.checkpoint()
    if config.count(_VERSION_KEY, _VERSION) > _VERSION:
        config.refuse(_VERSION_KEY, "a later release wrote this head, so upgrade Fleetwing")
    layer = config
    if "speculators_model_type" in config:
        config.choice("speculators_model_type", ["eagle3"])
        layer = config.section("transformer_layer_config")
        config = config.with_defaults({"norm_before_residual": True})
    if layer.count("vocab_size") != base.vocab_size:
        layer.refuse("vocab_size", f"the base model has {base.vocab_size} tokens")
    base = with_taps(base, _tapped_layers(config, len(base.program.layers)))
    if _TABLE not in checkpoint.tensors:
        table = base.program.tensors("table")[0].names[0]
        checkpoint.borrow(_TABLE, base.checkpoint, table)
    taps = [tap.width for tap in base.program.taps]
    if (expected := checkpoint.tensors[EAGLE_TENSOR].shape[-1]) != sum(taps):
        raise ModelError(f"It reads {expected} features a token, and the base model has {sum(taps)}")
    program = _trace(config, layer, Tracer(checkpoint, [None], 0, base.trained_context), base.program)
    model = Model(program, checkpoint, base.vocab_size, base.trained_context, layer)
    base = replace(base, program=replace(base.program, payload=PayloadSpec(sum(taps))))
    return EagleHead(model, base, _token_ids(checkpoint, program.lm_head.output.width, base.vocab_size))


def _trace(config: ModelConfig, layer: ModelConfig, tracer: Tracer, base: Program) -> Program:
    """`layer` has the settings of the decoder layer, which `speculators` keeps apart from the head's."""

    def has(variant: str) -> bool:
        return _scope_of(variant, config).flag(variant, False)

    def as_trained(x: Value) -> Value:
        """A head learns on the hidden states that `transformers` gives."""
        if base.stream_scale == 1:
            return x
        factors = np.full(x.width, base.stream_scale, np.float32)
        tracer.checkpoint.derive("stream_scale.weight", (x.width,), [EAGLE_TENSOR], factors.__getitem__)
        return tracer.norm(x, "stream_scale", 0, kind="scale")

    width, vocab_size = layer.count("hidden_size"), layer.count("vocab_size")
    taps = [tap.width for tap in base.taps]
    name = "layers.0" if "layers.0.hidden_norm.weight" in tracer.checkpoint.tensors else "midlayer"
    window = layer.count("sliding_window") if "sliding_attention" in layer.names("layer_types") else None
    norm, bias = Normalization.from_config(layer, tracer), layer.flag("attention_bias", False)
    head_norm = norm if f"{name}.self_attn.q_norm.weight" in tracer.checkpoint.tensors else None
    attention = SelfAttention(layer, tracer, qkv_bias=bias, output_bias=bias, head_norm=head_norm)
    mlp = MLP.from_config(layer, tracer, bias=layer.flag("mlp_bias", False))
    if has("fc_norm"):
        *parts, hidden = tracer.inputs(*taps, width)
        x = reduce(tracer.join, [norm(f"fc_norm.{index}", as_trained(x)) for index, x in enumerate(parts)])
    else:
        x, hidden = tracer.inputs(sum(taps), width)
        x = norm("input_norm", as_trained(x)) if has("norm_before_fc") else as_trained(x)
    x = tracer.linear(x, {"fc": width}, residual=hidden)

    tracer.begin_layer(x)
    token = norm(f"{name}.input_layernorm", tracer.embed("embed_tokens", vocab_size, width))
    normed = norm(f"{name}.hidden_norm", x)
    residual = normed if has("norm_before_residual") else x
    x = attention(f"{name}.self_attn", tracer.join(token, normed), residual, window)
    x = mlp(f"{name}.mlp", norm(f"{name}.post_attention_layernorm", x), residual=x)
    program = tracer.finish(
        norm("norm", x),
        "lm_head",
        config.count("draft_vocab_size", vocab_size),
        tied_to=None,
        spare=lambda name: name in _SPARE or name.endswith("rotary_emb.inv_freq"),
    )
    output = program.lm_head.input
    return replace(program, taps=(output if has("norm_output") else program.producer(output).inputs[0],))


def _scope_of(key: str, config: ModelConfig) -> ModelConfig:
    return config if key in config else config.section("eagle_config")


def _tapped_layers(config: ModelConfig, count: int) -> list[int]:
    """The layers whose inputs the head reads.

    At the top of the config, as vLLM reads them, ids name those layers. In `eagle_config`, as SpecForge and
    SGLang mean them, they name the layers whose outputs these are. Our version 1 put the first kind there.
    """
    scope = _scope_of(_TAPPED_LAYERS, config)
    offset = 0 if scope is config or config.count(_VERSION_KEY, _VERSION) == 1 else 1
    layers = [layer + offset for layer in scope.indices(_TAPPED_LAYERS, count - offset)]
    return layers or default_layers(count)


def _token_ids(checkpoint: Checkpoint, count: int, vocab_size: int) -> list[int]:
    """`d2t` holds offsets. Without it the head has a logit for every token."""
    offsets = checkpoint.read("d2t") if "d2t" in checkpoint.tensors else np.zeros(vocab_size)
    if offsets.shape != (count,):
        raise ModelError(f"Tensor d2t must hold an offset for each of the head's {count} logits")
    ids = np.arange(count) + offsets.astype(np.int64)
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < count:
        raise ModelError(f"Tensor d2t does not lead to distinct ids below {vocab_size}")
    return list(map(int, ids))
