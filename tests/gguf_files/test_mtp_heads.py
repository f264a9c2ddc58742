"""An MTP head drafts the same after llama.cpp's converter has renamed and shifted its tensors."""

import pytest
from gguf_files.making import name_the_tokenizer
from models.checkpoints import edit_config
from speculation.hybrids import MTPOracle
from speculation.test_eagle import candidates  # noqa: F401
from support.random_vision_models import save_tokenizer

from fleetwing import LLM, SamplingParams


@pytest.mark.parametrize("variant", ["Qwen3.5", "Qwen3-Next", "Nemotron-H, experts"])
def test_its_logits_match_pytorch(tmp_path, convert, candidates, variant):  # noqa: F811
    oracle = MTPOracle(tmp_path, variant)
    edit_config(tmp_path, mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    save_tokenizer(tmp_path, "qwen_vl")
    name_the_tokenizer(tmp_path)
    file = convert(tmp_path, tmp_path / "files/model.gguf", type="f32")
    with LLM(file, speculation="mtp", quantization="none", draft_top_k=1, draft_steps=2) as llm:
        llm.generate([[*range(40, 60)]], SamplingParams(max_tokens=5, temperature=0, ignore_eos=True))
    assert {len(path) for _, path, _ in candidates} == {0, 1}
    for known, path, [(token, logprob)] in candidates:
        assert logprob == pytest.approx(oracle.logprobs(known, path)[token].item(), abs=0.02)
