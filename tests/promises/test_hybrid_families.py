"""The mixed workloads of test_every_feature.py, on the families that have recurrent layers.

FLEETWING_WORKLOADS has so many drawn for each family. Unset, one is, for each kind of recurrent layer.
"""

import os
from collections import Counter

import pytest
from models import mamba_hybrids, qwen_hybrids
from promises.test_every_feature import CACHE_COUNTERS, PER_REQUEST, run_workloads
from promises.test_other_families import TOKENS, TextKit, engaged_names
from promises.workloads import Kit
from support.random_vision_models import save_tokenizer
from vision.oracles import QWEN_3_5, build

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.managers.recurrent import RecurrentManager

WORKLOADS = int(os.environ.get("FLEETWING_WORKLOADS", "0"))
SEEDS = {"Qwen3.5": 11, "Nemotron-H": 115, "LFM2": 147}  # Between them they draw every drafter and tier.
TRIES = 10
OTHERS = ("Qwen3.5, experts", "Qwen3-Next", "LFM2, experts", "Granite 4, experts")


class FewStates:
    """There are often too few states for the batch, let alone for every snapshot."""

    def more_machinery(self, rng):
        return {"kv_cache_states": rng.choice([4, 7, 30]), "kv_host_memory": rng.choice([0, "1MiB", "1MiB"])}


class SeeingHybridKit(FewStates, Kit):
    def __init__(self, folder):
        super().__init__(folder, three_axes=True)
        self.draft = self.model

    def save_model(self):
        build(QWEN_3_5.but(text=TOKENS), self.model)


class HybridKit(FewStates, TextKit):
    windows = (None, None, 48, 40, 64)  # Most have one layer of attention.

    def __init__(self, folder, variant):
        self._variant = variant
        super().__init__(folder)
        self.draft = self.model

    def save_model(self):
        family = qwen_hybrids if self._variant in qwen_hybrids.VARIANTS else mamba_hybrids
        family.save(self.model, self._variant, **TOKENS)
        save_tokenizer(self.model, "smolvlm")


@pytest.fixture
def of_states(monkeypatch):
    """Counts what befell the states themselves, which a cache's own figures add to those of its KV blocks."""
    seen, real = Counter(), vars(RecurrentManager).copy()

    def take_hit(manager, seq, hit, found):
        before = found.copy()
        is_taken = real["take_hit"](manager, seq, hit, found)
        seen.update(f"{tier} snapshot" for tier in found - before)
        return is_taken

    def check_allocate(manager, seq, length):
        try:
            real["check_allocate"](manager, seq, length)
        except OutOfBlocks:
            seen["preempted for a state"] += 1
            raise

    def keep_path(manager, seq, start, path):
        seen["replayed path"] += bool(path)
        real["keep_path"](manager, seq, start, path)

    for spy in (take_hit, check_allocate, keep_path):
        monkeypatch.setattr(RecurrentManager, spy.__name__, spy)
    return seen


def run_family(variant, seeds, folder):
    kit = SeeingHybridKit(folder) if variant == "Qwen3.5" else HybridKit(folder, variant)
    return run_workloads(seeds, [kit], folder)


def not_engaged(seen, *, but=()):
    wanted = {*CACHE_COUNTERS, *(name for group in PER_REQUEST for name in group), "cancelled", "batched"}
    wanted |= {"lookup", "draft", "eagle", "preempted for a state", "replayed path"}
    wanted |= {f"{tier} snapshot" for tier in ("primary", "secondary", "disk")}
    return sorted(wanted - engaged_names(seen) - set(but))


def test_every_feature_works_with_each_kind_of_recurrent_layer(of_states, tmp_path):
    seen = Counter()
    for variant, first in SEEDS.items():
        own = Counter()
        # What engages depends on timing too, so a family goes on to the next seed until it has seen these.
        for seed in range(first, first + TRIES):
            own += run_family(variant, [seed], tmp_path / str(seed))
            if not (missing := {"cached", "speculated", "preemptions"} - engaged_names(own)):
                break
        assert not missing, variant
        seen += own
    for seed in range(TRIES):
        if not_engaged(seen + of_states):
            seen += run_family("Qwen3.5", [seed], tmp_path / str(seed))
    assert not not_engaged(seen + of_states)


@pytest.mark.skipif(not WORKLOADS, reason="needs FLEETWING_WORKLOADS")
@pytest.mark.parametrize("variant", [*SEEDS, *OTHERS])
def test_every_feature_works_with_this_family(variant, of_states, tmp_path):
    seen = run_family(variant, range(WORKLOADS), tmp_path)
    assert not not_engaged(seen + of_states, but=() if variant == "Qwen3.5" else ["image"])
