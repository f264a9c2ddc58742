"""What version 1 of `train-draft` wrote: a head, and the same run stopped after three of its six updates.

The files are never written again. Their model is random, and is stored with them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from speculation.eagle_oracle import EagleOracle

from fleetwing import LLM, SamplingParams
from fleetwing.cli.main import main
from fleetwing.speculation.drafters.model import ModelDrafter
from fleetwing.training.head import Trainer

STORED = Path(__file__).parent / "version_1/draft"
FLAGS = ["--max-tokens=8", "--epochs=6", "--vocab-size=16", "--quantization=none", "--threads=1"]


def check_guesses(head, monkeypatch):
    """The head was trained on the inputs of layers 2, 2 and 1."""
    said, add = [], ModelDrafter._add

    def spy(self, track, node, number, guesses, terms):
        said.append((track.tokens.copy(), node.path, guesses))
        add(self, track, node, number, guesses, terms)

    monkeypatch.setattr(ModelDrafter, "_add", spy)
    tree = {"speculation": "eagle", "draft_top_k": 2, "draft_steps": 2}
    with LLM(STORED / "model", draft_model=head, quantization="none", threads=1, **tree) as llm:
        llm.generate("Four", SamplingParams(max_tokens=6, temperature=0))
    oracle = EagleOracle(STORED / "model", head, (2, 2, 1))
    assert said
    for known, path, found in said:
        expected = oracle.logprobs(known, path)
        assert found == [(token, pytest.approx(expected[token], abs=0.02)) for token, _ in found]


def test_a_head_reads_the_layers_that_it_was_trained_on(monkeypatch):
    check_guesses(STORED / "head", monkeypatch)


def test_a_run_goes_on_from_its_last_update(tmp_path, monkeypatch):
    output = shutil.copytree(STORED / "interrupted", tmp_path / "head")
    updates, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self: (updates.append(self.done), update(self)))
    command = ["train-draft", STORED / "prompts.txt", "-o", output, "--model", STORED / "model", *FLAGS]
    assert main([*map(str, command), "--resume"]) == 0
    assert updates == [3, 4, 5]
    # Another CPU may round the last bit of a bf16 weight the other way.
    torch.testing.assert_close(
        load_file(output / "model.safetensors"), load_file(STORED / "head/model.safetensors")
    )
    check_guesses(output, monkeypatch)

    # The new head names its layers for SGLang too, which reads only `eagle_config` and adds 1.
    config = json.loads((output / "config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 2, 1]
    assert config["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": [1, 1, 0]}
