"""Speculation from the command line, and `fleetwing train-draft`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from speculation.drafts import save_narrow_llama
from speculation.eagle_oracle import EagleOracle

from fleetwing import LLM, SamplingParams
from fleetwing.batch.datasets import read_prompts
from fleetwing.batch.files import FileError
from fleetwing.cli.main import main
from fleetwing.models import load_model
from fleetwing.sources.huggingface import HuggingFaceSource
from fleetwing.sources.vocab_map import find_vocab_map
from fleetwing.training import run as training_run
from fleetwing.training.examples import examples_in
from fleetwing.training.head import Head, Trainer

PROMPTS = [f"Question {number * 37}" for number in range(60)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, smol_folder):
    """With a trained head in `draft`."""
    folder = save_narrow_llama(tmp_path_factory.mktemp("model"), smol_folder, num_hidden_layers=3)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "do_sample": true, "top_k": 3}')
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    assert main([str(word) for word in training(folder, folder / "draft")]) == 0
    return folder


def training(model, output, *more):
    sizes = ("--max-tokens", 40, "--epochs", 3, "--vocab-size", 64, "--quantization", "none")
    return ["train-draft", model / "prompts.txt", "-o", output, "--model", model, *sizes, *more]


def test_training_runs_the_head_as_pytorch_does(model, tmp_path):
    examples = list(examples_in(load_file(model / "draft/training/answers-0000000.safetensors")))
    head, example = Head(load_model(model), examples, 64), examples[0]
    save_file(head.public_tensors(), tmp_path / "model.safetensors")
    shutil.copy(model / "draft/config.json", tmp_path)
    oracle, tokens = EagleOracle(model, tmp_path, (2, 1, 0)), example.tokens.tolist()
    known = len(tokens) - len(example.best_ids) + 5
    for level, logits in enumerate(head.draft_logits(example, 3)):
        expected = oracle.logprobs(tokens[:known], tokens[known : known + level])
        torch.testing.assert_close(
            logits[4].log_softmax(0), torch.tensor([*expected.values()]), atol=0.05, rtol=0
        )
    assert level == 2


def test_a_trained_head_beats_an_untrained_one(model, tmp_path):
    examples = list(examples_in(load_file(model / "draft/training/answers-0000000.safetensors")))
    save_file(Head(load_model(model), examples, 64).public_tensors(), tmp_path / "model.safetensors")
    shutil.copy(model / "draft/config.json", tmp_path)
    rates = []
    for head in (tmp_path, model / "draft"):
        with LLM(model, speculation="eagle", draft_model=head, draft_top_k=1) as llm:
            chats = [[{"role": "user", "content": f"Other {number}"}] for number in range(8)]
            llm.chat(chats, SamplingParams(max_tokens=40, temperature=0))
            rates.append(llm.profile()["eagle_generation"]["average_acceptance_rate"])
    assert rates[1] > rates[0] + 0.1


def test_an_interrupted_run_resumes_to_the_same_weights(fleetwing, model, monkeypatch):
    def interrupt(owner, name, calls):
        original, counter = getattr(owner, name), iter(range(calls))

        def call(*arguments):
            if next(counter, None) is None:
                raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(owner, name, call)

    monkeypatch.setattr(training_run, "_SAVE_SECONDS", 0)
    make_shard, update = training_run.make_shard, Trainer.update
    interrupt(training_run, "make_shard", 1)
    assert fleetwing(*training(model, "head")).code == 130
    assert "--resume" in fleetwing(*training(model, "head")).error
    assert "differs in --depth" in fleetwing(*training(model, "head", "--resume", "--depth", 1)).error

    monkeypatch.setattr(training_run, "make_shard", make_shard)
    interrupt(training_run, "make_shard", 1)  # Only the second is left.
    interrupt(Trainer, "update", 10)
    assert fleetwing(*training(model, "head", "--resume")).code == 130
    monkeypatch.setattr(Trainer, "update", update)
    interrupt(Trainer, "update", 10)  # too few to start over
    assert fleetwing(*training(model, "head", "--resume")).code == 0
    assert Path("head/model.safetensors").stat().st_size == (model / "draft/model.safetensors").stat().st_size
    torch.testing.assert_close(
        load_file("head/model.safetensors"), load_file(model / "draft/model.safetensors"), atol=0, rtol=0
    )


def test_training_never_overwrites_a_model(fleetwing, model):
    assert "is not from a training run" in fleetwing(*training(model, model, "--restart")).error


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffOne\r\n\r\n Two \r\n"),
        ("a.jsonl", '{"turns": ["One", "More"]}\n[USER_TWO]'),
        ("a.json", '["One", {"Instruction": "Two", "output": "x"}]'),
        ("a.jsonl", '{"prompt": "One"}\n{"custom_id": "2", "body": {"messages": [USER_TWO]}}'),
        ("a.json", '{"requests": [{"text": "One"}, {"messages": [USER_TWO, {"role": "assistant"}]}]}'),
    ],
)
def test_prompts_in_each_kind_of_file(name, text):
    Path(name).write_text(text.replace("USER_TWO", '{"role": "user", "content": "Two"}'), newline="")
    assert read_prompts(Path(name)) == [[{"role": "user", "content": text}] for text in ("One", "Two")]


def test_a_record_without_a_prompt_is_named():
    Path("a.jsonl").write_text('{"prompt": "One"}\n{"promt": "Two"}')
    with pytest.raises(FileError, match="prompt 2 has no"):
        read_prompts(Path("a.jsonl"))


@pytest.mark.parametrize(
    "flags",
    [["--eagle"], ["--specDecode", "--specDraftTopK=2", "--eagleDraftStep=1", "--specVerifyTreeSize=3"]],
)
def test_edge_llms_flags_and_profile(llm_inference, write_requests, responses, model, flags):
    def run(*more):
        ran = llm_inference(f"--engineDir={model}", "--profileOutputFile=p.json", "--dumpProfile", *more)
        assert ran.code == 0
        return json.loads(Path("p.json").read_text()), responses(), ran.out

    write_requests("Hello", "Bye", max_generate_length=30)
    plain_profile, plain, _ = run()
    profile, drafted, summary = run(*flags)
    assert drafted == plain
    assert plain_profile["generation"]["generated_tokens"] == 58
    section = profile["eagle_generation"]
    assert "generation" not in profile
    assert (section["total_runs"], section["total_generated_tokens"]) == (2, 58)
    assert section["average_acceptance_rate"] == 58 / section["total_iterations"] > 1
    assert section["average_accept_length"] == section["average_acceptance_rate"]
    # A round verifies at most the tree without its root.
    accepted, most = 58 - section["total_iterations"], 59 if flags == ["--eagle"] else 2
    assert accepted / (most * section["total_iterations"]) <= section["acceptance_rate"] < 1
    assert (section["average_acceptance_rate"] > 2) == (flags == ["--eagle"])
    assert f"{section['average_acceptance_rate']:.2f} a round" in summary
    stages = "llm_prefill eagle_draft_prefill eagle_construct_draft_tree eagle_base_verification"
    assert [stage["stage_id"] for stage in profile["stages"]] == stages.split()

    write_requests({"messages": [{"role": "user", "content": "Hello"}], "disable_spec_decode": True})
    assert run(*flags)[0]["eagle_generation"]["average_acceptance_rate"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eagle", "--eagleDraftStep=65"], "--eagleDraftStep must be at most 64"),
        (["--eagle", "--eagleVerifyTreeSize=1"], "--eagleVerifyTreeSize"),
        (["--eagle", "--speculation=lookup"], "drop --speculation"),
        (["--eagle"], "needs a --draftCheckpointDir or the folder"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(llm_inference, write_requests, flags, message):
    write_requests("Hello")
    assert message in llm_inference(*flags).error


def test_a_reduced_vocabulary_keeps_what_a_head_can_guess(fleetwing, model):
    options = ("--model", model, "--size", 400, "--draft-model", model / "draft")
    assert fleetwing("reduce-vocab", model / "prompts.txt", *options).code == 0
    guessable = load_file(model / "draft/model.safetensors")["t2d"].nonzero().flatten().tolist()
    assert set(guessable) <= set(
        find_vocab_map(HuggingFaceSource(model), Path("vocab_map.safetensors"), 49152)
    )
