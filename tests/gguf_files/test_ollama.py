"""Files in the layout of Ollama's own converter run rightly or not at all."""

from pathlib import Path

import numpy as np
import pytest
from gguf_files.making import name_the_tokenizer, rewrite
from gguf_files.test_families import GEMMA
from models.checkpoints import differences, save_decoder
from models.oracle import TOLERANCE
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing import ModelError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.models import load_model
from fleetwing.sources.gguf.header import GGUFHeader
from fleetwing.sources.gguf.ollama import as_llama_cpp
from fleetwing.sources.gguf.tokenizer import Vocabulary
from fleetwing.sources.token_encoder import TokenEncoder

TOWER = {"v.post_layernorm.weight": np.ones(8, np.float32)}
UNSTATED = ("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")


def test_gemma_3_gets_its_settings_and_its_chat_format(tmp_path, convert):
    settings = GEMMA | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 131072}
    oracle = save_decoder(tmp_path, "gemma3_text", **settings)
    save_tokenizer(tmp_path, "qwen_vl")
    name_the_tokenizer(tmp_path)
    metadata = {f"gemma3.{key}": None for key in (*UNSTATED, "attention.layer_norm_rms_epsilon")}
    metadata |= {"gemma3.rope.global.freq_base": 5000.0, "gemma3.rope.local.freq_base": 100.0}
    metadata |= {"gemma3.final_logit_softcapping": 3.0, "tokenizer.chat_template": None}
    usual = convert(tmp_path, tmp_path / "usual.gguf", type="f32")
    model = load_model(file := rewrite(usual, tmp_path / "blob", metadata=metadata, added=TOWER))
    oracle.resize_token_embeddings(model.vocab_size)
    assert max(differences(file, oracle)) < TOLERANCE

    turns = {"system": "Be brief.", "user": "Hi ", "assistant": "Hello"}
    chat = [{"role": role, "content": turns[role]} for role in (*turns, "user")]
    assert (
        ChatTemplate(model.source)
        .render(chat)
        .endswith(
            "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
            "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
        )
    )


def header_of(architecture, tokens, **keys):
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "llama"}
    metadata |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.scores": [0.0] * len(tokens)}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    return GGUFHeader(
        **dict.fromkeys(GGUFHeader._fields) | {"path": Path("blob"), "metadata": metadata, "tensors": {}}
    )


@pytest.mark.parametrize("architecture", ["gemma3", "gemma-embedding"])
def test_gemma_gets_no_space_before_its_text_though_the_file_does_not_say_so(architecture):
    tokens = ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "a", "▁", "▁a"]
    encoder = TokenEncoder(Vocabulary(header_of(architecture, tokens)).build().spec)
    ids = encoder.frame(1).around(*encoder.encode(["a<start_of_turn>a a"]))
    assert [tokens[id] for id in ids] == ["<bos>", "a", "<start_of_turn>", "a", "▁a"]


def test_a_gemma_3_is_known_by_its_tokenizer_and_its_scaling_by_its_layers():
    slides = {"attention.sliding_window_pattern": [n % 6 < 5 for n in range(34)]}
    header = header_of(
        "gemma3", ["a"], block_count=34, context_length=8192, final_logit_softcapping=30.0, **slides
    )
    meta = as_llama_cpp(header).settings("gemma3.")
    assert (meta.number("rope.scaling.factor"), meta.count("attention.sliding_window_pattern")) == (8, 6)
    assert "final_logit_softcapping" not in meta
    with pytest.raises(ModelError, match="Ollama's own layout"):
        as_llama_cpp(header_of("gemma3", ["a"], **{"rope.scaling.beta_fast": 64.0}))


@pytest.mark.parametrize("change", [{"added": TOWER}, {"metadata": {"llama.rope.scaling_beta": 0.1}}])
def test_other_families_are_refused(tmp_path, tiny, change):
    with pytest.raises(ModelError, match="Ollama's own layout"):
        load_model(rewrite(tiny.f16, tmp_path / "blob", **change))
