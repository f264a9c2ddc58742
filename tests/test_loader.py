"""What does not fit is refused before it is packed, and what fits never is."""

import re
import shutil

import pytest
from models.checkpoints import save_decoder, save_t5
from support.random_models import save_random_llama
from support.random_vision_models import save_random_qwen_vl, save_random_smolvlm

from fleetwing import LLM, ConfigError
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.models import load_model, trace_model
from fleetwing.sources.huggingface import HuggingFaceSource


@pytest.mark.parametrize("with_draft", [False, True])
def test_a_refusal_packs_nothing_and_its_advice_is_exact(tiny_folder, tmp_path, monkeypatch, with_draft):
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    options = {"threads": 1, "quantization": "none", "memory": "200MiB" if with_draft else "185MiB"}
    folder = save_random_llama(
        tmp_path / "model", tokenizer_from=tiny_folder, vocab_size=49152, max_position_embeddings=10**6
    )
    options |= {"draft_model": tiny_folder} if with_draft else {}
    with pytest.raises(ConfigError, match="At most") as raised:
        LLM(folder, max_model_len=10**6, **options)
    assert not list(tmp_path.rglob("*.packed"))
    most = int(re.search(r"At most max_model_len=(\d+)", str(raised.value))[1])
    LLM(folder, max_model_len=most, **options).close()
    for module in ("loader", "loader.sizing"):
        monkeypatch.setattr(f"fleetwing.{module}.check_fit", lambda *_: None)
    with pytest.raises(ConfigError, match=f"At most max_model_len={most} "):
        LLM(folder, max_model_len=most + 1, **options)


SAVERS = {
    "llama": save_random_llama,
    "qwen2": lambda folder: save_decoder(folder, "qwen2"),
    "gemma3": lambda folder: save_decoder(folder, "gemma3_text", head_dim=16),
    "t5": save_t5,
    "smolvlm": save_random_smolvlm,
    "qwen2.5-vl": save_random_qwen_vl,
}


@pytest.mark.parametrize("family", SAVERS)
def test_the_config_alone_gives_the_size_of_the_weights(tmp_path, family):
    SAVERS[family](tmp_path / "whole")
    (tmp_path / "bare").mkdir()
    shutil.copy(tmp_path / "whole/config.json", tmp_path / "bare")
    whole, bare = (
        load_model(tmp_path / "whole"),
        trace_model(HuggingFaceSource(tmp_path / "bare"), from_config=True),
    )
    assert WeightLayout(bare, "int8", "portable").size == WeightLayout(whole, "int8", "portable").size
    assert WeightLayout(bare, "none", "portable").size <= WeightLayout(whole, "none", "portable").size
