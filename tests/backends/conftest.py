import functools

import pytest
from backends.probe import probe_model

from fleetwing.backends.cpu._native import instruction_sets


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    """Runs the test with each set of kernels that this CPU can run. tests/native has the others."""
    monkeypatch.setenv("FLEETWING_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """Gives the probe model for a weight format. Each is saved once, so that it is packed once."""
    return functools.cache(lambda format="f32": probe_model(tmp_path_factory.mktemp("probe"), format))
