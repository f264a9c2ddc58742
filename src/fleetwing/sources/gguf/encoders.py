"""The configs of GGUF's encoder-only architectures, as `configs` has those of the decoders."""

import numpy as np

from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf import configs
from fleetwing.sources.gguf.configs import Json, Tensors, in_any_layer
from fleetwing.sources.gguf.tensors import computed

TOKEN_TYPES = "token_types.weight"
_NOMIC_TRAINED = 2048  # Early files state 8192, which takes frequencies that depend on the text's length.
# The first files have the window as `transformers` 4 rewrote it, with the token itself and one side.
_GEMMA_WINDOWS = {257: 512}


def bert(meta: ModelConfig, tensors: Tensors) -> Json:
    """RoBERTa, XLM-RoBERTa and DistilBERT are stored as BERTs, whose first position has row 0."""
    return _encoder("bert", meta, tensors) | {
        "hidden_act": meta.as_dict().get("hidden_activation", "gelu"),
        "type_vocab_size": tensors[TOKEN_TYPES].shape[0] if TOKEN_TYPES in tensors else 1,
    }


def restore_bert(config: Json, tensors: dict[str, TensorInfo]) -> None:
    """DistilBERT has no token types, which is as good as one that adds nothing."""
    if TOKEN_TYPES not in tensors and (norm := tensors.get("token_embd_norm.weight")):
        tensors[TOKEN_TYPES] = computed([norm], (1, *norm.shape), np.zeros_like)


def nomic_bert(meta: ModelConfig, tensors: Tensors) -> Json:
    config, rope = bert(meta, tensors), configs.rope_parameters(meta)
    if rope["rope_type"] == "default":
        config["max_position_embeddings"] = min(config["max_position_embeddings"], _NOMIC_TRAINED)
    return config | {"model_type": "nomic_bert", "hidden_act": "silu", "rope_parameters": rope}


def modern_bert(meta: ModelConfig, tensors: Tensors) -> Json:
    if meta.index("decision.block_count", 0):
        meta.refuse("decision.block_count", "that is a decision model, which neither embeds nor reranks")
    config, stored = _encoder("modernbert", meta, tensors), meta.as_dict()
    key, window = "attention.sliding_window_pattern", meta.index("attention.sliding_window", 0)
    if isinstance(stored.get(key), list):
        slides = configs.layer_flags(meta, key, 3)
    else:  # Here the first layer of a period has no window.
        slides = [layer % meta.count(key, 3) > 0 for layer in range(config["num_hidden_layers"])]
    full = configs.rope_parameters(meta)
    local = {"rope_type": "default", "rope_theta": meta.number("rope.freq_base_swa", 10_000.0)}
    return config | {
        "norm_eps": config["layer_norm_eps"],
        "hidden_activation": stored.get("hidden_activation", "gelu"),
        "local_attention": window or None,
        "layer_types": configs.layer_types([each and window > 0 for each in slides]),
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "attention_bias": in_any_layer(tensors, "attn_output.bias"),
        "mlp_bias": in_any_layer(tensors, "ffn_down.bias"),
        "norm_bias": "output_norm.bias" in tensors,
        "classifier_bias": "cls.bias" in tensors,
        "classifier_pooling": "cls" if meta.index("classifier.pooling_type", 1) == 2 else "mean",
        "classifier_activation": stored.get("classifier.activation", "gelu"),
    }


def gemma_embedding(meta: ModelConfig, tensors: Tensors) -> Json:
    config = configs.gemma3(meta, tensors)
    window = _GEMMA_WINDOWS.get(config["sliding_window"], config["sliding_window"])
    return config | {"use_bidirectional_attention": True, "sliding_window": window}


def _encoder(model_type: str, meta: ModelConfig, tensors: Tensors) -> Json:
    if meta.flag("attention.causal", False):
        meta.refuse("attention.causal", "this architecture runs only as an encoder")
    epsilon = "attention.layer_norm_rms_epsilon"  # where the converter puts ModernBERT's norm_eps
    return {
        "model_type": model_type,
        "vocab_size": configs.vocab_size(tensors),
        "hidden_size": meta.count("embedding_length"),
        "intermediate_size": meta.count("feed_forward_length"),
        "num_hidden_layers": configs.layer_count(meta),
        "num_attention_heads": meta.count("attention.head_count"),
        "max_position_embeddings": meta.count("context_length"),
        "layer_norm_eps": meta.number(epsilon if epsilon in meta else "attention.layer_norm_epsilon"),
    }
