import os
import signal
from collections import Counter
from pathlib import Path

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These run first, so that the workers end together.
SLOWEST_FOLDERS = (
    "native",
    "cuda",
    "cluster",
    "models",
    "backends",
    "cli",
    "server",
    "gguf_files",
    "promises",
)
SLOWEST_FOLDERS += ("speculation", "engine", "page", "frontend", "docs", "vision")

# On the tests' small matrices BLAS threads only spin, and take cores from the engine's.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--newest-tokenizers", action="store_true", help="run the product, in this process, on tokenizers 1.x"
    )


def pytest_configure(config):
    # A shell's background job starts with Ctrl-C ignored, as would its children. Tests of it would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "emulated: builds C++, or needs an emulator; see docs/development.md")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and runs only under -m gpu")
    config.addinivalue_line("markers", "interpreted(*cases): only these cases run in Triton's interpreter")
    config.addinivalue_line("markers", "xdist_group(name): one worker runs these, if there are several")
    # The self-check has tests of its own. It would slow the others, and hide which of them fail on a GPU.
    os.environ["FLEETWING_GPU_CHECK"] = "off"
    if config.option.markexpr != "gpu":
        # A process either interprets Triton or compiles it. And the other tests take "auto" to be the CPU.
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def pytest_generate_tests(metafunc):
    if names := {"target", "each_target", "gpu"} & set(metafunc.fixturenames):
        from support.targets import ON_GPU

        from fleetwing.backends.cpu._native import instruction_sets

        cpus = {"target": ["cpu"], "each_target": instruction_sets(), "gpu": []}
        for name in names:
            metafunc.parametrize(name, [*cpus[name], *ON_GPU], indirect=True)


def pytest_itemcollected(item):
    """A folder's tests share builds, models and Ray nodes, so one worker runs them all."""
    item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


def pytest_collection_modifyitems(items):
    """A case of the marker `interpreted` is a dict of some of the test's parameters."""

    def is_wanted(item):
        marker = item.get_closest_marker("interpreted")
        values = item.callspec.params if hasattr(item, "callspec") else {}
        targets = {str(values.get(name)) for name in ("target", "each_target", "gpu")}
        if targets & {"interpreted", "gpu"} and (
            values.get("format") == "int5" or values.get("kv_type") == "int16"
        ):
            return False  # Only a CPU has these.
        if not marker or "interpreted" not in targets:
            return True
        return any(all(values[name] == value for name, value in case.items()) for case in marker.args)

    def place(item):
        folder = item.path.parent.name
        return SLOWEST_FOLDERS.index(folder) if folder in SLOWEST_FOLDERS else len(SLOWEST_FOLDERS)

    items[:] = sorted(filter(is_wanted, items), key=place)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """Ends the run with a line for each reason to skip, in place of pytest's line for each place."""
    terminalreporter.reportchars = terminalreporter.reportchars.replace("s", "")
    yield
    skipped = terminalreporter.stats.get("skipped", [])
    if reasons := Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped):
        terminalreporter.section("skipped")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:5}  {reason}")


def _target(request, monkeypatch):
    from support.targets import Target

    return Target(request.param, monkeypatch)


# Every back end; the same with each of this CPU's instruction sets; and the GPU's back end alone.
target, each_target, gpu = (pytest.fixture(_target, name=name) for name in ("target", "each_target", "gpu"))


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    """Keeps packed weights out of the user's cache, for child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "FLEETWING_CACHE", str(tmp_path_factory.mktemp("weight-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def tokenizers_version(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--newest-tokenizers"):
            from support.newest_tokenizers import use_newest_tokenizers

            use_newest_tokenizers(patch)
        yield


@pytest.fixture(scope="session")
def smol_folder() -> Path:
    from fleetwing.sources import open_source

    return open_source(SMOL).path


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, smol_folder) -> Path:
    """A two-layer random Llama with SmolLM2's tokenizer."""
    from support.random_models import save_random_llama  # NumPy must load after the setting above.

    return save_random_llama(tmp_path_factory.mktemp("tiny"), tokenizer_from=smol_folder, vocab_size=49152)


@pytest.fixture(scope="session")
def adapter_dir(tmp_path_factory):
    """Two PEFT folders for the tiny model, `pirate` and `poet`."""
    from support.random_adapters import save_small_adapter

    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("pirate", "poet")):
        save_small_adapter(folder / name, seed)
    return folder
