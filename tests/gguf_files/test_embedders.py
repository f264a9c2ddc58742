"""Embedding models and rerankers come back from llama.cpp's converter with the results of their folders."""

import numpy as np
import pytest
import torch
import transformers
from backends.running import cpu_runner
from gguf_files.making import q4_k_m, rewrite
from gguf_files.test_tokenizers import texts
from support.random_embedders import (
    NORMALIZE,
    WIDTH,
    dense,
    edit_json,
    pooling,
    save_embedder,
    save_model,
    save_modules,
    save_reranker,
    write_json,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from fleetwing import LLM, ModelError, RequestError
from fleetwing.models import load_model
from fleetwing.sources import open_source
from fleetwing.sources.gguf.header import read_header
from fleetwing.sources.token_encoder import TokenEncoder

QUERY = "What do Bees make?"
TEXTS = ["Bees make honey, and wax for their combs.", "No", "The Danube flows east to the Black Sea. " * 2]
_MARKS = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
_BYTES = [*_MARKS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "no", "ye", "yes"]
SIZE = {"vocab_size": len(_BYTES)}
ROBERTA = "<s> $A </s>", "<s> $A </s> </s> $B:0 </s>"
MODERN = "<s> $A </s>", "<s> $A </s> $B:0 </s>"
# What the converter reads of a config from Nomic's own code.
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}


def with_bytes(folder, single="$A", pair=None):
    """The converter takes these families' tokenizers for byte-level BPE."""
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(_BYTES)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.add_special_tokens(_MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", named | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder


def save_nomic(folder):
    edit_json(save_embedder(folder, "nomic_bert") / "config.json", **NOMIC)
    return folder


def save_gemma(folder):
    save_model(folder, "gemma3_text", layer_types=None, num_hidden_layers=6, **SIZE)
    layers = dense(WIDTH, 96, bias=False), dense(96, WIDTH, bias=False)
    return with_bytes(save_modules(folder, pooling(), *layers, NORMALIZE), "<s> $A </s>")


def embeddings(model, given=TEXTS, **options):
    with LLM(model, **options) as llm:
        return llm.embed(given)


def scores(model, **options):
    with LLM(model, **options) as llm:
        return np.array(llm.rerank(QUERY, TEXTS))


def distance(one, other):
    return np.linalg.norm(one - other, axis=-1).max()


EMBEDDERS = {
    "BERT": lambda folder: save_embedder(folder, "bert", "cls"),
    "DistilBERT": lambda folder: save_embedder(folder, "distilbert"),
    "Nomic": save_nomic,
    "ModernBERT": lambda folder: with_bytes(save_embedder(folder, "modernbert", **SIZE), *MODERN),
    "Qwen3": lambda folder: with_bytes(save_embedder(folder, "qwen3", "lasttoken", **SIZE), "$A </s>"),
}
RERANKERS = {
    "RoBERTa": lambda folder: with_bytes(save_reranker(folder, "roberta", **SIZE), *ROBERTA),
    "DistilBERT": lambda folder: save_reranker(folder, "distilbert"),
    "ModernBERT": lambda folder: with_bytes(
        save_reranker(folder, "modernbert", classifier_activation="silu", **SIZE), *MODERN
    ),
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder(tmp_path, convert, caplog, name):
    file = convert(EMBEDDERS[name](tmp_path), tmp_path / "model.gguf", type="f32")
    with LLM(file) as llm:
        ours = llm.embed(TEXTS)
        with pytest.raises(RequestError, match="is an embedding model"):
            llm.generate("Hi")
    assert distance(ours, embeddings(tmp_path, quantization="none")) < 1e-4
    assert str(file) not in caplog.text


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_gives_logits(tmp_path, convert, name):
    file = convert(RERANKERS[name](tmp_path), tmp_path / "model.gguf", type="f32")
    logits = scores(file)
    assert np.allclose(1 / (1 + np.exp(-logits)), scores(tmp_path, quantization="none"), atol=1e-4)
    # llama-quantize writes a matrix of one row as a vector.
    flat = rewrite(
        file, tmp_path / "flat.gguf", tensors=lambda name, v: (name, v[0] if v.shape[:-1] == (1,) else v)
    )
    assert (scores(flat) == logits).all()


@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen3s_reranker_gives_the_probability_of_yes(tmp_path, convert, is_tied):

    folder = tmp_path / "Qwen3-Reranker"  # The converter knows it by its name.
    save_model(folder, "qwen3", "causal", tie_word_embeddings=is_tied, max_position_embeddings=1024, **SIZE)
    file = convert(with_bytes(folder), tmp_path / "model.gguf", type="f32")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    template = read_header(file).metadata["tokenizer.chat_template.rerank"]
    filled = (template.format(query=QUERY, document=text) for text in TEXTS)
    prompts = (torch.tensor([tokenizer.encode(text).ids]) for text in filled)
    logits = [
        oracle(ids).logits[0, -1, [_BYTES.index("yes"), _BYTES.index("no")]].detach() for ids in prompts
    ]
    assert np.allclose(scores(file), torch.stack(logits).softmax(-1)[:, 0], atol=0.005)
    assert load_model(file).program.head is None


def test_embedding_gemma_with_its_dense_layers_and_without(tmp_path, convert, caplog):
    option = "--sentence-transformers-dense-modules"
    file = convert(save_gemma(tmp_path), tmp_path / "model.gguf", option, type="f32")
    expected = embeddings(tmp_path, quantization="none")
    assert distance(embeddings(file), expected) < 1e-3

    stored = read_header(file).metadata
    own = {key: value for key, value in stored.items() if key.startswith("gemma-embedding.")}
    keys = dict.fromkeys(own) | {key.replace("gemma-embedding", "gemma3"): v for key, v in own.items()}
    names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
    ollamas = rewrite(
        file,
        tmp_path / "ollama.gguf",
        metadata=keys | {"general.architecture": "gemma3"},
        tensors=lambda name, values: (names.get(name, name), values),
    )
    assert distance(embeddings(ollamas), expected) < 1e-3 and "dense layers" not in caplog.text

    bare = rewrite(file, tmp_path / "bare.gguf", tensors=lambda name, v: None if name in names else (name, v))
    assert embeddings(bare).shape == expected.shape
    assert caplog.text.count("lacks EmbeddingGemma's dense layers") == 1


@pytest.mark.parametrize("family", ["nomic_bert", "modernbert", "bert"])
def test_quantized_matrices_run_as_stored(tmp_path, convert, family):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    save_embedder(tmp_path, family, **sizes, **SIZE)
    if family == "nomic_bert":
        edit_json(tmp_path / "config.json", **NOMIC)
    f16 = convert(
        with_bytes(tmp_path, *MODERN) if family == "modernbert" else tmp_path, tmp_path / "f16.gguf"
    )
    file = rewrite(f16, tmp_path / "quantized.gguf", q4_k_m)  # The tables of positions and types are too.
    matrices = cpu_runner(load_model(file), quantization="auto").layout.matrices
    assert {slot.format.name.upper() for slot in matrices.values()} == {"Q4_K", "Q6_K"}
    assert 0.01 < distance(embeddings(file), embeddings(f16)) < 0.25


def test_real_minilm(tmp_path, convert):
    folder = open_source("sentence-transformers/all-MiniLM-L6-v2").path
    file = convert(folder, tmp_path / "model.gguf")
    cosines = (embeddings(file) * embeddings(folder, quantization="none")).sum(1)
    assert cosines.min() > 0.9999

    ours = TokenEncoder(open_source(file).tokenizer().spec)
    frame, theirs = ours.frame(2), Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.no_padding(), theirs.no_truncation()
    for text in [*texts(), "[unused1] [MASK] ##a \u0130stanbul Stra\u00dfe " + "x" * 101]:
        parts, other = ours.encode([QUERY, text]), theirs.encode(QUERY, text)
        assert (frame.around(*parts), frame.types(*map(len, parts))) == (other.ids, other.type_ids), text


def test_the_real_ms_marco_reranker_is_refused_as_it_lost_its_pooler(tmp_path, convert):
    file = convert(open_source("cross-encoder/ms-marco-MiniLM-L6-v2").path, tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"cannot give this reranker's scores.*safetensors"):
        LLM(file)


@pytest.fixture(scope="module")
def bert(tmp_path_factory, convert):
    folder = save_embedder(tmp_path_factory.mktemp("bert"))
    return convert(folder, folder / "model.gguf")


def test_an_early_file_says_less(tmp_path, bert, caplog):
    keys = ["add_bos_token", "add_eos_token", "normalizer.lowercase", "bos_token_id", "seperator_token_id"]
    changes = dict.fromkeys(["bert.pooling_type", *(f"tokenizer.ggml.{key}" for key in keys)])
    file = rewrite(bert, tmp_path / "model.gguf", metadata=changes | {"tokenizer.ggml.eos_token_id": 7})
    assert (embeddings(file) == embeddings(bert)).all()
    assert caplog.text.count("does not say how to pool") == 1


@pytest.mark.parametrize(
    ("metadata", "labels", "message"),
    [
        ({"general.architecture": "nomic-bert-moe"}, 0, '"nomic-bert-moe", which is not supported'),
        ({"general.architecture": "jina-bert-v2"}, 0, '"jina-bert-v2", which is not supported'),
        ({"bert.attention.causal": True}, 0, "runs only as an encoder"),
        ({"bert.pooling_type": 4}, 0, "has no tensor cls.output.weight"),
        ({}, 3, "a classifier with 3 labels"),
    ],
)
def test_what_is_refused(tmp_path, bert, metadata, labels, message):
    shapes = {"cls.weight": (WIDTH, WIDTH), "cls.output.weight": (labels, WIDTH)} if labels else {}
    added = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises(ModelError, match=message):
        load_model(rewrite(bert, tmp_path / "model.gguf", metadata=metadata, added=added))
