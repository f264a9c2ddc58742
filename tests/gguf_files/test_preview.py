"""What `fit` learns of a repository's quants from their headers."""

import pytest
from huggingface_hub import constants
from support.hub import REPO, mock_hub

from fleetwing.config import EngineConfig
from fleetwing.measure.fit import estimate_fit
from fleetwing.sources import open_source, preview
from fleetwing.sources.gguf import header


def formats(model):
    return {
        each.name: each for each in estimate_fit(str(model), EngineConfig(device="cpu", threads=1)).formats
    }


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny):
    files = {"tiny-Q4_K_M.gguf": tiny.quantized.read_bytes(), "tiny-F16.gguf": tiny.f16.read_bytes()}
    with mock_hub(files | {"tiny-Q8_0.gguf": b"damaged"}, tmp_path / "cache", monkeypatch) as server:
        yield server


def test_each_quant_has_the_figures_of_its_file(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ", 1 << 16)
    monkeypatch.setattr(preview, "_FIRST_READ", 1 << 13)
    for name, content in hub.files.items():
        (tmp_path / name).write_bytes(content)
    remote, local = formats(REPO), formats(tmp_path)
    assert "not a GGUF file" in remote.pop("Q8_0").problem and list(remote) == ["F16", "Q4_K_M"]
    for name, each in remote.items():
        assert (each.weight_bytes, each.is_default) == (local[name].weight_bytes, name == "Q4_K_M")
        assert each.download_bytes == len(hub.files[f"tiny-{name}.gguf"]) and each.decode_tokens_per_second
    assert hub.sent["tiny-Q4_K_M.gguf"] == 2 << 13 and hub.sent["tiny-F16.gguf"] == 1 << 16
    assert not (tmp_path / "cache").exists()


def test_a_quant_that_is_here_needs_no_hub(hub, monkeypatch):
    open_source(f"{REPO}:F16")
    assert [each.download_bytes > 0 for each in formats(REPO).values() if not each.problem] == [False, True]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(formats(REPO)) == list(formats(f"{REPO}:F16")) == ["F16"]
