"""Every feature and every command works from a GGUF file."""

import json
import shutil

import pytest
from gguf_files.making import name_the_tokenizer, q4_k_m, rewrite
from promises.test_other_families import TOKENS, TextKit, assert_every_feature_works
from speculation.drafts import save_random_head
from support.random_models import save_random_llama
from support.random_vision_models import save_tokenizer

from fleetwing import LLM, SamplingParams
from fleetwing.cli.main import main
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.sources import open_source


class GGUFKit(TextKit):
    """Mixed types, with another quant as the draft."""

    quantizations = ("auto", "none", "auto", "auto")

    def __init__(self, folder, convert):
        super().__init__(folder)
        self.head = save_random_head(folder / "wide-head", self.model, self.digit_ids)
        f16 = convert(self.model, folder / "f16.gguf")
        self.model = rewrite(f16, folder / "model.gguf", q4_k_m)
        self.draft = rewrite(f16, folder / "draft.gguf", lambda _: "Q4_0")

    def save_model(self):
        save_random_llama(self.model, **TOKENS, hidden_size=256, intermediate_size=256, bos_token_id=None)
        save_tokenizer(self.model, "smolvlm")
        name_the_tokenizer(self.model)


def test_the_mixed_workloads(tmp_path, convert):
    assert_every_feature_works(GGUFKit(tmp_path, convert), tmp_path)


@pytest.mark.parametrize(("base", "draft"), [("folder", "quantized"), ("quantized", "folder")])
def test_a_folder_and_a_file_draft_for_each_other(tiny, base, draft):
    params, results = SamplingParams(max_tokens=30, ignore_eos=True), []
    for options in {"speculation": "off"}, {"draft_model": getattr(tiny, draft), "draft_steps": 3}:
        with LLM(getattr(tiny, base), **options) as llm:
            results += llm.generate(["Once upon a time"], params)
    assert results[0].outputs == results[1].outputs and results[1].metrics.tokens_per_step > 1


def test_sampling_defaults_and_named_templates_come_from_the_file(tmp_path, tiny):
    assert not GenerationConfig.load(open_source(tiny.f16)).do_sample
    stated = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.05,
        "general.sampling.penalty_last_n": 32,
    }
    stated |= {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    source = open_source(rewrite(tiny.f16, tmp_path / "model.gguf", metadata=stated))
    assert GenerationConfig.load(source).sampling_for(SamplingParams()) == (0.7, 20, 1.0, 0.0, 1.05, 32)
    assert source.chat_templates() == open_source(tiny.folder).chat_templates() | {"tool_use": "tools"}


@pytest.fixture
def fleetwing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code, printed = main([*map(str, words)]), "".join(capsys.readouterr())
        assert code == 0, printed
        return printed

    return run


def test_resume_knows_the_file_by_its_content(tmp_path, tiny, fleetwing, monkeypatch):
    body = {"prompt": "Once", "max_tokens": 5, "logprobs": 0}
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))

    def answer(model):
        fleetwing("run", "in.jsonl", "-o", "out.jsonl", "-m", model, "--resume")
        return json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]

    first = answer(tiny.quantized)
    with monkeypatch.context() as patch:
        patch.delattr("fleetwing.frontend.runtime.BaseRuntime.submit")
        assert answer(shutil.copy(tiny.quantized, tmp_path / "moved"))["choices"] == first["choices"]
    assert answer(tiny.f16)["choices"] != first["choices"]


def test_the_measuring_commands(tmp_path, tiny, fleetwing):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    model = "-m", tiny.quantized
    fleetwing("eval", "text.txt", *model, "--chunk-tokens", 64, "--chunks", 2, "--json", "eval.json")
    report = json.loads((tmp_path / "eval.json").read_text())
    assert report["reference"]["weight_bytes"] < tiny.quantized.stat().st_size
    assert 0 < report["formats"][0]["mean_kl"] < report["formats"][1]["mean_kl"]
    assert "stored_as" in fleetwing(
        "bench", *model, "--seconds", 1, "--context-tokens", 256, "--prompt-tokens", 64
    )
