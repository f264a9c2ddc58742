import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from fleetwing.batch.files import OutputFile
from fleetwing.cli import llm_inference as llm_inference_module
from fleetwing.cli import main
from fleetwing.frontend.runtime import Runtime


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def error(self) -> str:
        """The one line that a refused command leaves."""
        assert self.code == 1
        [line] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert "Traceback" not in self.err
        return line


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def _command(
    entry_point: Callable[[list[str]], int], capsys: pytest.CaptureFixture[str]
) -> Callable[..., Ran]:
    return lambda *args: Ran(entry_point([str(arg) for arg in args]), *capsys.readouterr())


@pytest.fixture
def fleetwing(capsys: pytest.CaptureFixture[str]) -> Callable[..., Ran]:
    return _command(main.main, capsys)


@pytest.fixture
def llm_inference(capsys: pytest.CaptureFixture[str], tiny_folder: Path) -> Callable[..., Ran]:
    """Answers in.json into out.json with the tiny model."""
    command = _command(llm_inference_module.main, capsys)
    files = (f"--engineDir={tiny_folder}", "--inputFile", "in.json", "--outputFile", "out.json")
    return lambda *args: command(*files, *args)


@pytest.fixture
def run(fleetwing: Callable[..., Ran], tiny_folder: Path) -> Callable[..., Ran]:
    """The same through `fleetwing run`."""
    return lambda *args: fleetwing("run", "in.json", "-o", "out.json", "--model", tiny_folder, *args)


@pytest.fixture(autouse=True)
def stdin(monkeypatch: pytest.MonkeyPatch) -> Callable[[str | bytes], None]:
    """Sets standard input. A string is typed at a terminal, and bytes come through a pipe."""

    def stdin(given: str | bytes) -> None:
        stream = io.TextIOWrapper(io.BytesIO(given.encode() if isinstance(given, str) else given), "utf-8")
        stream.isatty = lambda: isinstance(given, str)
        monkeypatch.setattr("sys.stdin", stream)

    stdin(b"")
    return stdin


@pytest.fixture
def write_requests() -> Callable[..., None]:
    """Writes in.json. A string stands for a request with that one user message."""

    def write(*requests: Any, **top: Any) -> None:
        listed = [
            {"messages": [{"role": "user", "content": r}]} if isinstance(r, str) else r for r in requests
        ]
        document = {"temperature": 0, "max_generate_length": 4, **top, "requests": listed}
        Path("in.json").write_text(json.dumps(document))

    return write


@pytest.fixture
def responses() -> Callable[[], list[dict[str, Any]]]:
    return lambda: json.loads(Path("out.json").read_bytes())["responses"]


@pytest.fixture
def no_model(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(Runtime, "__init__", lambda *args, **kwargs: pytest.fail("The model was loaded"))


@pytest.fixture
def save_adapter() -> Callable[..., str]:
    """Writes a PEFT folder for the tiny model, strong enough to change its greedy answers."""

    def save(folder: str, seed: int = 0, alpha: int = 4) -> str:
        rng, layer = np.random.default_rng(seed), "base_model.model.model.layers.1.mlp.down_proj"
        factors = {"lora_A": rng.normal(size=(4, 128)), "lora_B": rng.normal(size=(64, 4))}
        Path(folder).mkdir(exist_ok=True)
        tensors = {f"{layer}.{name}.weight": values.astype(np.float32) for name, values in factors.items()}
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": alpha}
        Path(folder, "adapter_config.json").write_text(json.dumps(config))
        return folder

    return save


@pytest.fixture
def thinking_flags() -> tuple[str, ...]:
    """A template that opens the reasoning when asked to, and closes it at once when not."""
    template = "{{ messages[-1].content }}<r>{% if not enable_thinking %}</r>{% endif %}"
    return "--thinking-tags", "<r>,</r>", "--chat-template", template


@pytest.fixture
def profile(llm_inference):
    def profile(*args):
        assert llm_inference("--profileOutputFile=profile.json", *args).code == 0
        return json.loads(Path("profile.json").read_bytes())

    return profile


@pytest.fixture
def interrupted_run(run, monkeypatch):
    """Runs in.json and is stopped at the last moment, with every answer in the journal."""

    def interrupt(*args):
        raise KeyboardInterrupt

    def interrupted_run(*args):
        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "write", interrupt)
            assert run(*args).code == 130

    return interrupted_run
