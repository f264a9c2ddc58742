"""A model is known by every byte of its content, and never by its path, size or mtime."""

import os
import shutil

import pytest
import torch
from cluster.local_cloud import LocalTransport
from safetensors.numpy import load_file, save_file
from support.random_models import save_random_llama
from tokenizers import Tokenizer, decoders, models

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.huggingface import HuggingFaceSource

PROMPT = list(range(3, 103))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    folder = save_random_llama(tmp_path / "model")
    tokenizer = Tokenizer(models.BPE({f"w{i}": i for i in range(300)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def answer(folder, **options):
    with LLM(folder, threads=1, **options) as llm:
        [result] = llm.generate([PROMPT], SamplingParams(max_tokens=4, temperature=0, logprobs=1))
    return result.outputs[0].logprobs, result.num_cached_tokens


def overwrite_keeping_size_and_mtime(file, content):
    before = file.stat()
    assert len(content) == before.st_size
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_replaced_weights_reuse_neither_packed_weights_nor_disk_blocks(folder, tmp_path):
    other = save_random_llama(shutil.copytree(folder, tmp_path / "other"), seed=1)
    answer(folder, kv_cache_dir=tmp_path / "kv")
    overwrite_keeping_size_and_mtime(folder / "model.safetensors", (other / "model.safetensors").read_bytes())
    assert answer(folder, kv_cache_dir=tmp_path / "kv") == answer(other)


def test_five_paths_to_one_model_share_one_packed_copy_and_their_disk_blocks(folder, tmp_path, cache):
    (tmp_path / "link").symlink_to(folder)
    paths = [
        tmp_path / "link",
        shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile),
        shutil.copytree(folder, tmp_path / "hard", copy_function=os.link),
        shutil.copytree(folder, tmp_path / "snapshot", copy_function=os.symlink),
    ]
    first, _ = answer(folder, kv_cache_dir=tmp_path / "kv")
    for path in paths:
        assert answer(path, kv_cache_dir=tmp_path / "kv") == (first, 96)
    assert len(list(cache.rglob("*.packed"))) == 1


def test_weights_that_change_while_they_are_packed_are_not_cached(folder, cache, monkeypatch):
    def read_and_change(*args):
        monkeypatch.setattr(Checkpoint, "read", read)
        values = read(*args)
        save_random_llama(folder, seed=1)
        return values

    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", read_and_change)
    with pytest.raises(ModelError, match="changed while it was loaded"):
        answer(folder)
    assert not list(cache.rglob("*.packed"))


def test_a_replaced_pickle_is_converted_again(folder, tmp_path):
    (folder / "model.safetensors").unlink()
    (tmp_path / "new").mkdir()
    torch.save({"fc.weight": torch.zeros(2)}, folder / "pytorch_model.bin")
    torch.save({"fc.weight": torch.ones(2)}, new := tmp_path / "new/pytorch_model.bin")
    draft = HuggingFaceSource(folder, is_draft=True)
    draft.checkpoint()
    overwrite_keeping_size_and_mtime(folder / new.name, new.read_bytes())
    assert draft.checkpoint().read("fc.weight").tolist() == [1, 1]


def test_a_cloud_whose_copy_differs_in_one_number_is_refused(tmp_path, monkeypatch, folder):
    save_random_llama(folder, num_hidden_layers=3)
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, tuned / "model.safetensors", metadata={"format": "pt"})
    monkeypatch.setattr("fleetwing.backends.split.runner.open_transport", lambda *_: LocalTransport())
    monkeypatch.setattr("fleetwing.backends.split.cloud.fetch_model", lambda *_: HuggingFaceSource(tuned))
    with pytest.raises(ValueError, match="differs from the edge's"):
        answer(folder, edge_first_layers=1)
