import os
from pathlib import Path

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# On the tests' small matrices BLAS threads only spin, and take cores from the engine's.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: builds C++, or needs an emulator; see docs/development.md")


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    """Keeps packed weights out of the user's cache, for child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "FLEETWING_CACHE", str(tmp_path_factory.mktemp("weight-cache")))
        yield


@pytest.fixture(scope="session")
def smol_folder() -> Path:
    from fleetwing.weights.hub import locate_model

    return locate_model(SMOL, None)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, smol_folder) -> Path:
    """A two-layer random Llama with SmolLM2's tokenizer."""
    from support.random_models import save_random_llama  # NumPy must load after the setting above.

    return save_random_llama(tmp_path_factory.mktemp("tiny"), tokenizer_from=smol_folder, vocab_size=49152)
