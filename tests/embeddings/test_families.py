"""Each embedding and reranking family against sentence-transformers, on random weights and on real ones."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.random_embedders import (
    NORMALIZE,
    PAIR_TEMPLATE,
    WIDTH,
    dense,
    edit_json,
    pooling,
    save_causal_reranker,
    save_embedder,
    save_model,
    save_modules,
    save_reranker,
    write_json,
)
from support.random_models import save_random_llama
from transformers import PreTrainedTokenizerFast

from fleetwing import LLM, ConfigError, ModelError, RequestError, SamplingParams
from fleetwing.backends.cpu._native import instruction_sets
from fleetwing.sources import open_source

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants, which makes it the largest city of the European Union.",
    "Hi",
    "The Museum Island in Berlin is known for its five museums. " * 3,  # longer than MPNet's buckets reach
    "Bread rises because yeast turns sugar into gas.",
    "More than eight million people live in New York.",
]
ENCODERS = ["bert", "roberta", "xlm-roberta", "camembert", "mpnet", "distilbert", "nomic_bert", "modernbert"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def start(model, **options):
    return LLM(model, **{"quantization": "none", "threads": 1, "memory": "1GiB"} | options)


def their_vectors(folder, **options):
    model = SentenceTransformer(str(folder), device="cpu")
    if model.config.model_type == "qwen2":  # `transformers` takes any vocabulary of this family for a BPE's.
        model[0].processor = PreTrainedTokenizerFast.from_pretrained(folder)
    return model.encode(TEXTS, **options)


def their_scores(folder):
    return CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS], batch_size=1)


def assert_close(ours, theirs, tolerance=0.002):
    """Within a share of each row's length, so a wrong scale fails too."""
    assert ours.shape == theirs.shape
    assert (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max() < tolerance


def assert_embeds(folder, expected=None):
    with start(folder) as llm:
        assert_close(llm.embed(TEXTS), their_vectors(folder) if expected is None else expected)


def assert_reranks(folder):
    expected = their_scores(folder)
    with start(folder) as llm:
        assert np.abs(llm.rerank(QUERY, TEXTS) - expected).max() < 0.01 * np.ptp(expected)


def rename_tensors(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file(rename(tensors), folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in (*ENCODERS, "llama", "mistral", "qwen2", "qwen3", "gemma3_text")),
        ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
        ("mistral", {"is_causal": False}),
        ("qwen3", {"is_causal": False}),
    ],
    ids=str,
)
def test_embedders(tmp_path, family, settings):
    """The largest values show a fault in one token, which a mean would hide."""
    assert_embeds(save_embedder(tmp_path, family, ["max", "mean", "lasttoken"], **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in (*ENCODERS, "qwen3") if family not in ("camembert", "roberta")),
        (
            "modernbert",
            {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"},
        ),
        ("llama", {"pad_token_id": 2}),  # Its last token is then taken for padding.
        ("bert", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
    ids=str,
)
def test_classifiers_rerank(tmp_path, family, settings):
    assert_reranks(save_reranker(tmp_path, family, **settings))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mpnet", "distilbert", "nomic_bert", "modernbert"])
def test_a_masked_language_model_gives_its_mean(tmp_path, family):
    assert_embeds(save_model(tmp_path, family, "masked"))


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_every_mode_without_the_prompt(tmp_path, family):
    prompts = {"query": "Find this: ", "document": None}
    save_model(tmp_path, family)
    save_modules(tmp_path, pooling(MODES, include_prompt=False), prompts=prompts, default_prompt_name="query")
    with start(tmp_path) as llm:
        for name in (None, "document"):
            expected = their_vectors(tmp_path, prompt_name=name)
            assert_close(llm.embed(TEXTS, prompt_name=name).reshape(-1, WIDTH), expected.reshape(-1, WIDTH))


def test_a_chain_of_modules_in_older_and_newer_spellings(tmp_path):
    flags = {
        "word_embedding_dimension": WIDTH,
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": True,
    }
    modules = [
        ("Pooling", flags),
        dense(2 * WIDTH, 48, "GELU", bias=False),
        NORMALIZE,
        ("Dropout", {"dropout": 0.5}),
        ("LayerNorm", {"dimension": 48}),
        ("Dense", {"in_features": 48, "out_features": 40}),
    ]
    older, transformer = tmp_path / "older", {"max_seq_length": 200, "do_lower_case": True}
    save_modules(save_model(older), *modules, transformer=transformer, truncate_dim=24)
    oracle = SentenceTransformer(str(older), device="cpu")
    oracle.save_pretrained(str(tmp_path / "newer"), create_model_card=False)
    for folder in (older, tmp_path / "newer"):
        assert_embeds(folder, oracle.encode(TEXTS))


def test_embedding_gemma(tmp_path):
    modules = pooling(), dense(WIDTH, 96, bias=False), dense(96, WIDTH, bias=False), NORMALIZE
    assert_embeds(save_modules(save_model(tmp_path, "gemma3_text"), *modules))


def test_a_reranker_made_of_modules(tmp_path):
    modules = pooling("cls"), dense(WIDTH, 32, "GELU"), dense(32, 1, module_output_name="scores")
    assert_reranks(save_modules(save_model(tmp_path, "modernbert"), *modules, model_type="CrossEncoder"))


def test_the_first_berts_names(tmp_path):
    def older(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    expected = their_vectors(save_model(tmp_path, "bert", "masked"))
    buffer = {"bert.embeddings.position_ids": np.arange(256)[None]}
    rename_tensors(tmp_path, lambda tensors: {older(name): each for name, each in tensors.items()} | buffer)
    assert_embeds(tmp_path, expected)


def test_modernberts_older_keys(tmp_path):
    config = json.loads((save_embedder(tmp_path, "modernbert", "max") / "config.json").read_text())
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
    del config["layer_types"], config["rope_parameters"]
    write_json(tmp_path / "config.json", config | older)
    assert_embeds(tmp_path)


def test_nomics_own_config_and_both_names_of_its_tensors(tmp_path):
    save_embedder(
        tmp_path, "nomic_bert", "max", rope_parameters={"rope_type": "default", "rope_theta": 300.0}
    )
    oracle = SentenceTransformer(str(tmp_path), device="cpu")
    assert "encoder.layers.0.attn.Wqkv.weight" in load_file(tmp_path / "model.safetensors")
    published = {
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "vocab_size": oracle.config.vocab_size,
        "n_embd": WIDTH,
        "n_inner": 128,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 8192,
        "activation_function": "swiglu",
        "rotary_emb_base": 300,
        "rotary_emb_fraction": 1.0,
        "prenorm": False,
        "qkv_proj_bias": False,
        "rotary_scaling_factor": None,
    }
    write_json(tmp_path / "config.json", published)
    assert_embeds(tmp_path, expected := oracle.encode(TEXTS))
    in_memory = {name: each.numpy() for name, each in oracle.transformers_model.state_dict().items()}
    rename_tensors(tmp_path, lambda _: in_memory)
    assert_embeds(tmp_path, expected)


def test_roberta_reads_to_its_last_position(tmp_path):
    with start(save_model(tmp_path, "roberta", max_position_embeddings=34)) as llm:
        expected = SentenceTransformer(str(tmp_path), device="cpu").encode(["a" * 30])
        assert_close(llm.embed(["a" * 30]), expected)
        with pytest.raises(RequestError, match=r"33 tokens.* 32"):
            llm.embed(["a" * 31])


def test_qwen3_embedding_has_a_chat_models_config_and_no_head(tmp_path):
    save_embedder(tmp_path, "qwen3", "lasttoken", tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    with start(tmp_path) as llm:
        assert_close(llm.embed(TEXTS), their_vectors(tmp_path))
        with pytest.raises(RequestError, match="embedding model"):
            llm.generate([[5, 6]], GREEDY)


@pytest.mark.parametrize("is_tied", [False, True])
def test_qwen3_reranker_with_its_files_and_with_only_its_template(tmp_path, is_tied):
    assert_reranks(save_causal_reranker(tmp_path, tie_word_embeddings=is_tied))
    (tmp_path / "modules.json").unlink()
    assert_reranks(tmp_path)


def test_a_classifier_with_a_template(tmp_path):
    (save_reranker(tmp_path, "qwen3") / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    assert_reranks(tmp_path)


@pytest.fixture(scope="module")
def chat_model(smol_folder, tmp_path_factory):
    """A model that generates, a copy that also embeds, and the tokens that the first gives."""
    plain, both = (
        save_random_llama(
            tmp_path_factory.mktemp(name), tokenizer_from=smol_folder, vocab_size=49152, dtype=np.float32
        )
        for name in ("plain", "both")
    )
    save_modules(both, pooling(), dense(WIDTH, 32), transformer={"max_seq_length": 100})
    with start(plain) as llm:
        return plain, both, generated(llm)


def generated(llm):
    """The prompt is longer than the texts that the model embeds."""
    return llm.generate([list(range(10, 200))], GREEDY)[0].outputs[0].token_ids


def test_a_model_with_a_head_generates_and_embeds_beside_a_draft(chat_model):
    _, both, tokens = chat_model
    with start(both, draft_model=both) as llm:
        assert generated(llm) == tokens
        assert_close(llm.embed(TEXTS), their_vectors(both))
        assert generated(llm) == tokens


def test_an_embedder_is_no_draft(chat_model, tmp_path):
    plain, both, _ = chat_model
    shutil.copytree(both, tmp_path / "draft")
    edit_json(tmp_path / "draft" / "config.json", architectures=["LlamaModel"])
    with pytest.raises(ModelError, match="as the draft: This is an embedding model"):
        start(plain, draft_model=tmp_path / "draft")


def test_a_window_narrows_a_causal_embedder_and_is_refused_for_an_encoder(tmp_path):
    expected = their_vectors(save_embedder(tmp_path / "causal", "mistral", "max", sliding_window=20))
    edit_json(tmp_path / "causal" / "config.json", sliding_window=None)
    with start(tmp_path / "causal", attention_window=20) as llm:
        assert_close(llm.embed(TEXTS), expected)
    with pytest.raises(ConfigError, match="attention_window"):
        start(save_embedder(tmp_path / "encoder"), attention_window=20)


def save_adapter(model, folder, **config):
    """Adapts `model` in place."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **config))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    adapted.eval().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "head"), [("bert", None), ("distilbert", "masked"), ("nomic_bert", None), ("modernbert", None)]
)
def test_adapters_match_peft(tmp_path, family, head):
    oracle = SentenceTransformer(str(save_model(tmp_path, family, head)), device="cpu")
    plain = oracle.encode(TEXTS)
    adapter = save_adapter(oracle.transformers_model, tmp_path / "adapter", target_modules="all-linear")
    expected = oracle.encode(TEXTS)
    assert np.abs(expected - plain).max() > 0.1
    with start(tmp_path, adapters={"tuned": adapter}) as llm:
        assert_close(llm.embed(TEXTS, adapter="tuned"), expected)
        assert_close(llm.embed(TEXTS), plain)


@pytest.mark.parametrize(
    ("save", "config", "message"),
    [
        (save_reranker, {"target_modules": ["query"], "task_type": "SEQ_CLS"}, "modules_to_save"),
        (save_reranker, {"target_modules": ["dense"]}, "pooler.dense, which comes after the pooling"),
        (save_causal_reranker, {"target_modules": ["lm_head"]}, "lm_head, which comes after the pooling"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_of_the_score_is_refused(tmp_path, save, config, message):
    model = CrossEncoder(str(save(tmp_path)), device="cpu").transformers_model
    with pytest.raises(ModelError, match=message):
        start(tmp_path, adapters={"tuned": save_adapter(model, tmp_path / "adapter", **config)})


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_embedders(name):
    expected = SentenceTransformer(str(open_source(name).path), device="cpu").encode([QUERY, *TEXTS])
    for quantization, least in (("none", 0.9999), ("auto", 0.999)):
        with LLM(name, quantization=quantization) as llm:
            vectors = llm.embed([QUERY, *TEXTS])
        assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
        assert (vectors * expected).sum(axis=1).min() >= least
        assert [*np.argsort(vectors[1:] @ vectors[0])] == [*np.argsort(expected[1:] @ expected[0])]


def test_queries_of_a_word_or_two_keep_their_cosine_on_the_coarsest_instruction_set_too(monkeypatch):
    """On int8's own layers these fall to 0.998."""
    name, queries = "sentence-transformers/all-MiniLM-L6-v2", ["", "?", "that", "of", "This was", "No", QUERY]
    expected = SentenceTransformer(str(open_source(name).path), device="cpu").encode(queries)
    for instruction_set in {instruction_sets()[0], "avx2"}.intersection(instruction_sets()):
        monkeypatch.setenv("FLEETWING_ISA", instruction_set)
        with LLM(name) as llm:
            assert (llm.embed(queries) * expected).sum(axis=1).min() >= 0.999


def test_the_real_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = their_scores(open_source(name).path)
    for quantization, least in (("none", 0.9999), ("auto", 0.999)):
        with LLM(name, quantization=quantization) as llm:
            scores = llm.rerank(QUERY, TEXTS)
        assert_close(scores[None], expected[None], (2 * (1 - least)) ** 0.5)
        assert [*np.argsort(scores)] == [*np.argsort(expected)]
