"""Small random embedding models and rerankers, saved by `transformers` with sentence-transformers' files."""

import json
import string

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WIDTH = 64
SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]  # Padding has RoBERTa's id.
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
VOCABULARY = [*SPECIALS, "yes", "no", *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS)]
YES, NO = VOCABULARY.index("yes"), VOCABULARY.index("no")
PAIR_TEMPLATE = (
    "[CLS]{% for m in messages %}{% if m.role == 'system' %}Task: {% elif m.role == 'query' %}Q: "
    "{% elif m.role == 'document' %}D: {% endif %}{{ m.content }}[SEP]{% endfor %}A:"
)

_SIZES = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = _SIZES | {"num_key_value_heads": 1, "head_dim": 32}
FAMILIES = {
    "bert": _SIZES,
    "roberta": _SIZES | {"type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"type_vocab_size": 1},
    "camembert": _SIZES | {"type_vocab_size": 1},
    "mpnet": _SIZES,
    "distilbert": {"dim": WIDTH, "hidden_dim": 128, "n_layers": 2, "n_heads": 2},
    "nomic_bert": _SIZES,
    "modernbert": _SIZES
    | {"num_hidden_layers": 3, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 6},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER
    | {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 32,
        "use_bidirectional_attention": True,
    },
}
_CLASSES = {
    None: transformers.AutoModel,
    "classifier": transformers.AutoModelForSequenceClassification,
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
}


def save_tokenizer(folder, *, has_types=True, **settings):
    """A WordPiece tokenizer with a token for each character, which tells capitals apart."""
    tokenizer = Tokenizer(models.WordPiece({t: id for id, t in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP]:0 $B:0 [SEP]:0",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = dict(zip(("cls", "pad", "sep", "unk", "mask"), SPECIALS, strict=True))
    config = {f"{name}_token": token for name, token in names.items()} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask", *["token_type_ids"] * has_types],
    }
    write_json(folder / "tokenizer_config.json", config | settings)


def save_model(folder, family="bert", head=None, *, seed=0, **overrides):
    """A folder with none of sentence-transformers' files. `head` is "classifier", "masked" or "causal".

    Weights are large enough that a wrong mask, position or token type changes the result plainly.
    """
    settings = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 256, "num_labels": 1}
    settings |= (
        {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2} | FAMILIES.get(family, {}) | overrides
    )
    model = _CLASSES[head].from_config(transformers.AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        is_table = "embed" in name or "relative_attention_bias" in name
        spread = 0.2 if weight.ndim == 1 else 1 if is_table else 1.2 * weight.shape[-1] ** -0.5
        is_gain = weight.ndim == 1 and name.endswith("weight") and "gemma" not in family
        weight.data = torch.randn(weight.shape, generator=generator) * spread + is_gain
    model.save_pretrained(folder)
    save_tokenizer(folder, has_types=family in ("bert", "nomic_bert"))
    return folder


def save_modules(folder, *modules, transformer=None, **settings):
    """Adds sentence-transformers' files. Each module after the model is its class's name and its config.

    `transformer` is for sentence_bert_config.json, and `settings` are for config_sentence_transformers.json.
    """
    rng, entries = np.random.default_rng(1), [("Transformer", "")]
    for kind, config in modules:
        entries.append((kind, path := f"{len(entries)}_{kind}"))
        write_json(folder / path / "config.json", config)
        shapes = {}
        if kind == "Dense":
            shapes = {"linear.weight": (config["out_features"], config["in_features"])}
            shapes |= {"linear.bias": config["out_features"]} if config.get("bias", True) else {}
        elif kind == "LayerNorm":
            shapes = dict.fromkeys(("norm.weight", "norm.bias"), config["dimension"])
        if shapes:
            tensors = {name: rng.normal(0, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}
            save_file(tensors, folder / path / "model.safetensors")
    package = {"LogitScore": "sentence_transformers.cross_encoder.modules.logit_score"}
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": path,
            "type": f"{package.get(kind, 'sentence_transformers.models')}.{kind}",
        }
        for i, (kind, path) in enumerate(entries)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer or {"max_seq_length": 200})
    write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def pooling(mode="mean", **config):
    return "Pooling", {"embedding_dimension": WIDTH, "pooling_mode": mode} | config


def dense(inputs, outputs, activation="Identity", **config):
    return "Dense", {
        "in_features": inputs,
        "out_features": outputs,
        "activation_function": f"torch.nn.{activation}",
    } | config


NORMALIZE = "Normalize", {}


def save_embedder(folder, family="bert", mode="mean", *, settings=None, **overrides):
    """A model that pools by `mode` and normalizes. `settings` are such as its prompts."""
    return save_modules(save_model(folder, family, **overrides), pooling(mode), NORMALIZE, **settings or {})


def save_reranker(folder, family="bert", **overrides):
    return save_model(folder, family, "classifier", **overrides)


def save_causal_reranker(folder, family="qwen3", **overrides):
    """As Qwen3-Reranker is published: a model that generates, scored by its logits of "yes" and "no"."""
    save_model(folder, family, "causal", **overrides)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    text = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": text, "message": text | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    score = "LogitScore", {"true_token_id": YES, "false_token_id": NO}
    settings = {"prompts": {"query": "Judge"}, "default_prompt_name": "query"}
    return save_modules(
        folder,
        score,
        transformer=transformer,
        model_type="CrossEncoder",
        activation_fn="torch.nn.Identity",
        **settings,
    )


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def edit_json(file, **changes):
    write_json(file, json.loads(file.read_text()) | changes)
