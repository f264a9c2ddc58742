import os
from pathlib import Path

import pytest
from support.random_models import save_random_llama

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
    return save_random_llama(tmp_path_factory.mktemp("tiny"), tokenizer_from=smol_folder, vocab_size=49152)
