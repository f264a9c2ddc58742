"""What lies around a decoder's layers: the embedding, the final norm, and the head or the pooling."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

from fleetwing.errors import ModelError
from fleetwing.ir.ops import Overlay, Value
from fleetwing.ir.pooling import Pooling
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.pooling import dense, logit_score, scoring, stored_pooling
from fleetwing.models.layers.rope import ThreeAxes
from fleetwing.sources.checkpoint import AssumedCheckpoint
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.pooling import MODULE_TENSORS, DenseModule, PoolingConfig
from fleetwing.sources.sentence_transformers import only_pools


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a larger model, such as one with a vision tower, puts around its text model."""

    prefix: str = "model"
    head: str = "lm_head"
    # Its first tap replaces the embeddings of its tokens. Any further ones are added after the first layers.
    encoder: Graph | None = None
    axes: ThreeAxes | None = None
    spare: Callable[[str], bool] = lambda tensor: False  # whether an unused tensor is harmless

    @classmethod
    def with_unread(cls, tracer: Tracer, towers: tuple[str, ...]) -> Self:
        """A host whose `towers` are left unread. Versions of `transformers` name its text model apart."""
        prefix = tracer.saved_as("model.language_model", "language_model.model", "language_model")
        head = tracer.saved_as("lm_head", "language_model.lm_head")
        return cls(
            prefix=prefix, head=head, spare=lambda name: name.removeprefix("model.").startswith(towers)
        )


ALONE = Host()
_MAY_SEE_BOTH_WAYS = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
_OLDER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


def decoder(
    config: ModelConfig,
    tracer: Tracer,
    layer: Callable[[int, str, Value], Value],
    norm: Normalization,
    host: Host = ALONE,
    *,
    embedding_scale: float = 1.0,
    soft_cap: float = 0,
    embedding: str = "embed_tokens",
    final_norm: str = "norm",
) -> Program:
    """Traces a whole text model. `layer` takes a layer's index, its path and the residual stream.

    `config` is the text model's own, from `ModelConfig.text`.
    """
    stored, is_causal = tracer.pooling, config.flag("is_causal", True)
    if not is_causal and not (stored and config.as_dict().get("model_type") in _MAY_SEE_BOTH_WAYS):
        families = ", ".join(_MAY_SEE_BOTH_WAYS)
        config.refuse("is_causal", f"only embedding models and rerankers of {families} attend both ways")
    # Saved without its head, a model has no prefix either.
    prefix = "" if stored and f"{embedding}.weight" in tracer.checkpoint.tensors else f"{host.prefix}."
    width, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    table = prefix + embedding
    if is_tied := _is_tied(config):
        table = tracer.saved_as(table, host.head)  # Tools differ in which of the two they keep.
    overlays = len(host.encoder.taps) if host.encoder else 0

    def overlaid(x: Value, tap: int) -> Value:
        return tracer.add(Overlay(tracer.value(width), x, tap * width, adds=tap > 0)) if tap < overlays else x

    x = overlaid(tracer.embed(table, vocab_size, width, scale=embedding_scale), 0)
    for index in range(config.count("num_hidden_layers")):
        tracer.begin_layer(x)
        x = overlaid(layer(index, f"{prefix}layers.{index}", x), index + 1)

    def spare(tensor: str) -> bool:
        """Whether a tensor may go unused, such as a tied head's second copy or a saved rotary table."""
        is_old = tensor == f"{host.head}.weight" or tensor.endswith("rotary_emb.inv_freq")
        return is_old or tensor.startswith(MODULE_TENSORS) or host.spare(tensor)

    x = norm(prefix + final_norm, x)
    tied_to = tied(tracer, host.head, table) if is_tied else None
    pooling = None
    if stored:
        _check_pooling(config, stored, norm, soft_cap)
        pooling = _pooling(config, tracer, stored, tied_to or host.head)
        has_head = is_tied or f"{host.head}.weight" in tracer.checkpoint.tensors
        has_head = has_head or isinstance(tracer.checkpoint, AssumedCheckpoint)
        if not (prefix and has_head) or only_pools(tracer.checkpoint.source.config):
            return replace(tracer.finish_pooled(x, pooling, spare=spare), encoder=host.encoder)
    return tracer.finish(
        x,
        host.head,
        vocab_size,
        tied_to=tied_to,
        spare=spare,
        encoder=host.encoder,
        soft_cap=soft_cap,
        pooling=pooling,
    )


def _pooling(config: ModelConfig, tracer: Tracer, stored: PoolingConfig, head: str) -> Pooling:
    width = config.count("hidden_size")
    if stored.score_tokens:
        score = logit_score(tracer, stored.score_tokens, head, config.count("vocab_size"), width)
    elif stored.has_classifier:
        score = dense(tracer, DenseModule("score", 1), width)
    else:
        return stored_pooling(tracer, stored, width)
    return scoring(stored, ("lasttoken",), [score])


def _check_pooling(config: ModelConfig, stored: PoolingConfig, norm: Normalization, soft_cap: float) -> None:
    if stored.score_tokens:
        if soft_cap:
            config.refuse("final_logit_softcapping", "a reranker's logits are not capped")
        return
    if norm.scale != 1:
        raise ModelError("This family scales its last hidden states for its head, so they cannot be pooled")
    # Such code often turns a decoder's attention both ways, which no setting shows.
    if "AutoModel" in config.section("auto_map") and "is_causal" not in config and stored.task == "embed":
        config.refuse("auto_map", "the model's own code is not run. Set is_causal to say how it attends")


def read_layer_types(config: ModelConfig, supported: Collection[str], key: str = "layer_types") -> list[str]:
    """The type of each layer, as `transformers` 5 names it."""
    kinds = [_OLDER_TYPES.get(kind, kind) for kind in config.names(key)]
    layers = config.count("num_hidden_layers")
    if len(kinds) != layers or not set(kinds) <= set(supported):
        config.refuse(key, f"it must say {' or '.join(supported)} for each of {layers} layers")
    return kinds


def tied(tracer: Tracer, module: str, to: str) -> str:
    """The module whose weights a tied one uses.

    As in `transformers`, it keeps any that were saved for it and differ, as after a fine-tune of them.
    """
    if module == to or f"{module}.weight" not in tracer.checkpoint.tensors:
        return to
    return to if tracer.checkpoint.holds_copy(f"{module}.weight", f"{to}.weight") else module


def _is_tied(config: ModelConfig) -> bool:
    """A nested config may contradict the one around it. Then the weights decide."""
    key = "tie_word_embeddings"
    claims = {scope.flag(key, False) for scope in (config, config.outer) if scope and key in scope}
    return True in claims
