import functools
import importlib.util
from contextlib import ExitStack, closing

import pytest
from cluster.local_replicas import LocalCluster
from support.namespaces import Namespace, TwoNodes, require_namespaces
from support.skipping import require

from fleetwing.config import EngineConfig
from fleetwing.frontend.runtime import Runtime
from fleetwing.frontend.text.tokenizer import Tokenizer

_load_tokenizer = functools.cache(Tokenizer)


@pytest.fixture(scope="session")
def can_run_ray():
    require(importlib.util.find_spec("ray"), "the cluster extra")
    require_namespaces()


@pytest.fixture
def namespace(can_run_ray):
    """Loopback alone: for a command that starts its own Ray."""
    with Namespace() as made:
        yield made


@pytest.fixture(scope="session")
def two_nodes(can_run_ray, private_weight_cache):
    """Shared, so leave its nodes running, and nothing of yours on them."""
    with TwoNodes() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def options(adapter_dir):
    adapters = {"pirate": adapter_dir / "pirate"}
    return {"adapters": adapters, "thinking_tags": "<think>,</think>", "max_model_len": 512}


@pytest.fixture(scope="session")
def one_engine(tiny_folder, options):
    with closing(
        Runtime(tiny_folder, EngineConfig.resolve(threads=1, speculation="off", **options))
    ) as runtime:
        yield runtime


@pytest.fixture
def shared_tokenizers(monkeypatch):
    """Loading one again for every replica would take most of these tests' time."""
    monkeypatch.setattr("fleetwing.frontend.renderer.Tokenizer", _load_tokenizer)


@pytest.fixture
def open_cluster(tiny_folder, options, shared_tokenizers):
    """Takes the fields of `ClusterSettings` as a dict, and then the keywords of `LLM`."""
    with ExitStack() as stack:

        def open(settings, folder=tiny_folder, **more):
            shared = options if folder is tiny_folder else {}
            return stack.enter_context(closing(LocalCluster(folder, settings, **shared | more)))

        yield open
