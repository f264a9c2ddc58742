"""A `ModelSource` is all that the engine knows of how a model is stored."""

import io
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file
from support.random_models import save_random_llama

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.sources import digest, open_source
from fleetwing.sources.base import ModelSource, StoredTokenizer
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.safetensors import read_safetensors
from fleetwing.sources.tokenizer_spec import TokenizerSpec


class OneFileSource(ModelSource):
    """A made-up format: one file, whose metadata has the config, the tokenizer and the template."""

    def __init__(self, file):
        self.path = self.tokenizer_file = file
        self._tensors, self._metadata = read_safetensors(file)

    @property
    def config(self):
        return ModelConfig(json.loads(self._metadata["config"]), file=self.path.name)

    def is_quantized(self):
        return False

    def checkpoint(self):
        return Checkpoint(self, [self.path], self._tensors.values())

    def tokenizer(self):
        return StoredTokenizer(TokenizerSpec.parse(self.path, self._metadata["tokenizer"]), set(), False)

    def vocabulary(self):
        return json.loads(self._metadata["tokenizer"])["model"]["vocab"]

    def special_tokens(self):
        return {}

    def chat_templates(self):
        return {"default": self._metadata["template"]}

    def generation_settings(self):
        return [(self.path, self.config.as_dict())]

    def image_processor_config(self):
        raise ModelError(f"{self.path} has no vision tower")

    def sidecar(self, name):
        return self.path.with_name(name)

    def weight_files(self):
        return [self.path]


def as_one_file(folder, file, **changes):
    source = open_source(folder)
    metadata = {
        "config": json.dumps(source.config.as_dict() | changes),
        "tokenizer": source.tokenizer_file.read_text(),
        "template": source.chat_templates()["default"],
    }
    save_file(load_file(folder / "model.safetensors"), file, metadata)
    return OneFileSource(file)


def answer(model, **options):
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=1)
    with LLM(model, threads=1, quantization="none", **options) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hi"}], params)
    return result.outputs[0].text, result.outputs[0].logprobs


def test_a_model_that_is_no_folder_answers_and_drafts(tiny_folder, tmp_path, monkeypatch):
    expected, source = answer(tiny_folder), as_one_file(tiny_folder, tmp_path / "model.one")
    assert source.shares_vocabulary(open_source(tiny_folder))
    for module in ("loader", "loader.drafts"):
        monkeypatch.setattr(f"fleetwing.{module}.open_source", lambda *_, **__: source)
    assert answer(source.path) == answer(source.path, draft_model=source.path) == expected
    assert source.digest() == OneFileSource(shutil.copy(source.path, tmp_path / "copy.one")).digest()


def test_errors_name_the_sources_own_file(tiny_folder, tmp_path, monkeypatch):
    source = as_one_file(tiny_folder, tmp_path / "model.one", intermediate_size=32)
    monkeypatch.setattr("fleetwing.loader.open_source", lambda *_, **__: source)
    with pytest.raises(ModelError, match=r"but model\.one implies"):
        LLM(source.path)


def test_a_tensor_is_never_read_at_the_offset_of_a_file_that_was_replaced(tmp_path):
    checkpoint = open_source(save_random_llama(tmp_path)).checkpoint()
    save_random_llama(tmp_path, num_hidden_layers=3)
    with pytest.raises(ModelError, match=r"model\.safetensors changed while it was loaded"):
        checkpoint.read("model.norm.weight")


def test_a_header_is_compared_again_only_if_its_file_changed(tmp_path, monkeypatch):
    class Counted(io.FileIO):
        def read(self, size):
            reads.append(size)
            return super().read(size)

    file, header, reads = tmp_path / "file", digest.FileHeader(b"head", 2), []
    file.write_bytes(b"..head..")
    with Counted(file) as stream:
        monkeypatch.setattr(digest, "_TICK_NS", 10**15)  # A change might not show in the file's times yet.
        assert all(header.is_in(stream) for _ in range(3)) and len(reads) == 3
        monkeypatch.setattr(digest, "_TICK_NS", -1)
        assert all(header.is_in(stream) for _ in range(3)) and len(reads) == 4
        file.write_bytes(b"..tail...")
        assert not any(header.is_in(stream) for _ in range(2))


def test_a_folder_with_only_mistrals_own_tokenizer_is_told_what_to_use(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    (save_random_llama(tmp_path) / "tokenizer.json").unlink(missing_ok=True)
    with pytest.raises(ModelError, match=r"only Mistral's tekken\.json.*GGUF"):
        open_source(tmp_path).tokenizer()
