"""A config that ties the head to the embedding, beside weights that hold both, or only the head."""

import numpy as np
import pytest
import torch
import transformers
from backends.running import cpu_runner, logits_of, random_ids
from models import test_t5
from models.checkpoints import differences, edit_config, save_decoder, save_t5
from models.oracle import TOLERANCE
from safetensors.torch import load_file, save_file
from speculation.drafts import save_random_head
from support.quantized_models import gptq, save_quantized
from support.random_models import save_random_llama

from fleetwing.loader import load_draft
from fleetwing.models import load_model
from fleetwing.sources import digest
from fleetwing.sources.checkpoint import Checkpoint

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def as_transformers_loads(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.mark.interpreted({"family": "qwen2"})
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_a_saved_head_that_differs_is_used(tmp_path, target, family):
    def train_the_last_row(tensors):
        tensors[HEAD] = tensors[TABLE].clone()
        tensors[HEAD][-1] *= -1

    sizes = {"vocab_size": 600, "head_dim": 16, "num_hidden_layers": 1}
    save_decoder(tmp_path, family, tie_word_embeddings=True, **sizes)
    edit_tensors(tmp_path, train_the_last_row)
    assert max(differences(tmp_path, as_transformers_loads(tmp_path), target=target)) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_equal_copy_takes_no_memory(tmp_path, dtype):
    save_decoder(tmp_path, "llama", torch.bfloat16, tie_word_embeddings=True)
    without = cpu_runner(load_model(tmp_path)).weight_bytes
    edit_tensors(tmp_path, lambda tensors: tensors.update({HEAD: tensors[TABLE].to(dtype, copy=True)}))
    assert cpu_runner(load_model(tmp_path)).weight_bytes == without


def test_a_copy_is_compared_once_until_the_weights_change(tmp_path, monkeypatch):
    def head_in_a_new_process():
        digest._known.clear()
        return load_model(tmp_path).program.head.weights

    compared, compare = [], Checkpoint._are_equal
    monkeypatch.setattr(Checkpoint, "_are_equal", lambda *args: compared.append(1) or compare(*args))
    save_random_llama(tmp_path, seed=7)
    edit_tensors(tmp_path, lambda tensors: tensors.update({HEAD: tensors[TABLE].clone()}))
    assert head_in_a_new_process() == head_in_a_new_process() == (TABLE,)
    edit_tensors(tmp_path, lambda tensors: tensors.update({HEAD: -tensors[HEAD]}))
    assert head_in_a_new_process() == head_in_a_new_process() == (HEAD,)
    assert len(compared) == 2


def test_a_head_saved_alone_is_the_embedding_too(tmp_path):
    base = save_random_llama(tmp_path / "base")
    head = save_random_head(tmp_path / "head", base, list(range(8)))
    table = load_model(base).checkpoint.read(TABLE)
    edit_tensors(base, lambda tensors: tensors.update({HEAD: tensors.pop(TABLE)}))
    assert max(differences(base, as_transformers_loads(base))) < TOLERANCE
    draft = load_draft(head, load_model(base)).model.checkpoint
    np.testing.assert_array_equal(draft.read("embed_tokens.weight"), table)
    assert len(draft.read(HEAD)) == 8


def test_a_quantized_head_is_used(tmp_path):
    source = save_random_llama(tmp_path / "source", vocab_size=304, tie_word_embeddings=False)
    folder, results = tmp_path / "quantized", []
    save_quantized(source, folder, gptq(32), layers=("_proj", "lm_head"))
    for is_tied in (False, True):
        edit_config(folder, tie_word_embeddings=is_tied)
        model = load_model(folder)
        results.append(logits_of(cpu_runner(model), random_ids(model, 8)))
    np.testing.assert_array_equal(*results)


def test_t5_shares_only_the_tables_that_are_equal(tmp_path):
    def add_copies(tensors):
        shared = tensors["shared.weight"]
        tensors[HEAD], tensors["encoder.embed_tokens.weight"] = shared.clone(), shared.clone()
        tensors["decoder.embed_tokens.weight"] = shared.flip(0)

    save_t5(tmp_path)
    edit_tensors(tmp_path, add_copies)
    oracle = as_transformers_loads(tmp_path, transformers.T5ForConditionalGeneration)
    assert max(test_t5.differences(tmp_path, oracle)) < TOLERANCE
    assert load_model(tmp_path).program.head.weights == ("shared.weight",)
