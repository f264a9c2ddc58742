"""Random LFM2, Granite 4 and Nemotron-H models give the numbers of `transformers`."""

import shutil

import pytest
from models.checkpoints import differences
from models.mamba_hybrids import VARIANTS, save
from models.oracle import TOLERANCE


@pytest.fixture(scope="module")
def originals():
    return {}


@pytest.fixture
def saved(originals, tmp_path, tmp_path_factory):
    """Copies a variant to `tmp_path`, and gives its oracle."""

    def copy(variant):
        if variant not in originals:
            originals[variant] = (folder := tmp_path_factory.mktemp("model")), save(folder, variant)
        shutil.copytree(originals[variant][0], tmp_path, dirs_exist_ok=True)
        return originals[variant][1]

    return copy


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(tmp_path, saved, variant):
    assert max(differences(tmp_path, saved(variant))) < TOLERANCE
