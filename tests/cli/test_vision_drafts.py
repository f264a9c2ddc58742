"""`fleetwing train-draft` on prompts with images."""

import base64
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.random_vision_models import (
    random_image,
    save_random_gemma3,
    save_random_phi4,
    save_random_qwen_vl,
    save_random_smolvlm,
)

from fleetwing import LLM, SamplingParams
from fleetwing.models import load_model
from fleetwing.speculation.drafters.model import DraftModel
from fleetwing.training import examples as training_examples
from fleetwing.training import run as training_run
from fleetwing.training.examples import examples_in
from fleetwing.training.head import Head
from fleetwing.training.workspace import save_tensors

MODELS = {
    "smolvlm": save_random_smolvlm,
    "qwen2.5": save_random_qwen_vl,
    "qwen3": partial(save_random_qwen_vl, version="3"),
    "gemma3": save_random_gemma3,
    "phi4": save_random_phi4,
}
SHARD = "head/training/answers-0000000.safetensors"
TRAIN = (
    *("train-draft", "data/prompts.jsonl", "-o", "head", "--model", "model", "--threads", 1),
    *("--max-tokens", 12, "--epochs", 1, "--vocab-size", 64, "--quantization", "none"),
)


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def named(path):
    return {"type": "image", "image": path}


def write_prompts(*chats):
    Path("data/prompts.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in chats))


@pytest.fixture(autouse=True)
def _picture(_in_a_folder_of_its_own):
    Path("data").mkdir()
    random_image(64, 40).save("data/a.png")


@pytest.mark.parametrize("family", MODELS)
def test_a_head_is_trained_on_what_it_is_given_when_it_drafts(fleetwing, monkeypatch, family):
    model = MODELS[family](Path("model"))
    random_image(24, 48, seed=1).save("b.png")
    url = "data:image/png;base64," + base64.b64encode(Path("b.png").read_bytes()).decode()
    inline = {"type": "image_url", "image_url": {"url": url}}
    write_prompts(chat(named("absent.png")), chat(named("a.png"), inline), chat({"type": "image"}), chat())
    for module in (training_examples, training_run):
        monkeypatch.setattr(module, "STEP_TOKENS", 23)  # Chunks end inside pictures.
    assert "Trained on 2 answers" in fleetwing(*TRAIN, "--max-image-tokens", 64).out
    examples = list(examples_in(load_file(SHARD)))
    example, torch_head = examples[0], Head(load_model(model), examples, 64)
    torch_head.qkv.weight.data *= 4  # Attention that is not flat shows a wrong position.
    save_tensors(Path("head/model.safetensors"), torch_head.public_tensors())

    given, guessed = [], []
    gather, run = DraftModel._gather_features, DraftModel._run
    monkeypatch.setattr(DraftModel, "_gather_features", lambda *args: keep(given, gather(*args)))
    monkeypatch.setattr(DraftModel, "_run", lambda *args: keep(guessed, run(*args)))
    settings = {"quantization": "none", "threads": 1, "max_image_tokens": 64, "draft_steps": 1}
    with LLM(model, speculation="eagle", draft_model="head", **settings) as llm:
        params = SamplingParams(max_tokens=12, temperature=0.7, seed=1)
        [result] = llm.chat([chat(named("data/a.png"), inline)], params)
    assert example.tokens.tolist() == result.prompt_token_ids + result.outputs[0].token_ids
    prompt, width = len(result.prompt_token_ids), example.features.shape[1]
    np.testing.assert_array_equal(np.concatenate(given)[:prompt, :width], example.features[:prompt].float())

    [logits] = torch_head.draft_logits(example, 1)
    expected = dict(zip(torch_head.token_ids.tolist(), logits[0].log_softmax(0).tolist(), strict=True))
    first_guesses = next(row for step in guessed for rows in step for row in rows)
    assert len(first_guesses) == 10
    for token, logprob in first_guesses:
        assert logprob == pytest.approx(expected[token], abs=0.05)


def keep(seen, value):
    seen.append(value)
    return value


def test_a_run_resumes_only_with_the_same_pictures(fleetwing):
    save_random_smolvlm(Path("model"))
    write_prompts(chat(named("a.png")))
    limit = ("--max-image-tokens", 16)
    assert fleetwing(*TRAIN, *limit).code == 0
    weights = load_file("head/model.safetensors")
    assert "differs in --max-image-tokens;" in fleetwing(*TRAIN, "--resume").error

    Path("data/a.png").rename("a.png")
    for stored in Path("head/training").glob("*.safetensors"):
        stored.unlink()
    assert fleetwing(*TRAIN, *limit, "--resume").code == 0
    torch.testing.assert_close(load_file("head/model.safetensors"), weights, atol=0, rtol=0)

    random_image(64, 40, seed=2).save("a.png")
    assert "differs in images;" in fleetwing(*TRAIN, *limit, "--resume").error
