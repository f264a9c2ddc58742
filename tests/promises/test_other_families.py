"""The mixed workloads of test_every_feature.py, on the families that differ from Llama.

FLEETWING_WORKLOADS sets how many are drawn for each.
"""

import os
from dataclasses import replace

import pytest
from models import newer_families, test_experts
from models.checkpoints import save_decoder, save_t5
from promises.test_every_feature import CACHE_COUNTERS, PER_ENGINE, PER_REQUEST, run_workloads
from promises.workloads import DIGITS, Kit
from support.random_vision_models import (
    TOKEN_IDS,
    VOCAB_SIZE,
    save_random_gemma3,
    save_random_phi4,
    save_tokenizer,
)

WORKLOADS = int(os.environ.get("FLEETWING_WORKLOADS", "5"))
FIRST_SEED = 26  # Five from here draw every KV type and drafter.
TRIES = 10
TOKENS = {"vocab_size": VOCAB_SIZE, "eos_token_id": TOKEN_IDS["<|im_end|>"]}


class TextKit(Kit):
    """Some of its requests go on from the start of an answer."""

    def __init__(self, folder):
        super().__init__(folder)
        self.images = []

    def must_continue(self, request):
        return False

    def adapt(self, request, rng):
        if not self.must_continue(request) and rng.random() < 0.8:
            return request
        begun = "<r>" * ("budget" in request.features) + "".join(rng.choices(DIGITS, k=rng.choice([3, 60])))
        answer = {"role": "assistant", "content": [{"type": "text", "text": begun}]}
        return replace(request, messages=[*request.messages, answer])


class T5Kit(TextKit):
    drafters = ("lookup", "auto", "lookup", "off")
    windows = (None, 12, 40, [9, 0], [48, 20])

    def __init__(self, folder):
        super().__init__(folder)
        self.head = None

    def save_model(self):
        save_t5(self.model, **TOKENS, num_decoder_layers=3)
        save_tokenizer(self.model, "smolvlm")

    def must_continue(self, request):
        """Only what the decoder is given can be scored, or can open the reasoning."""
        return bool(request.features & {"prompt scores", "budget"})


class GemmaKit(TextKit):
    windows = (24, None, 64, [32, 100], [0, 40])

    def __init__(self, folder):
        super().__init__(folder)
        self.draft = self.model

    def save_model(self):
        own = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 40, "sliding_window_pattern": 2}
        save_decoder(self.model, "gemma3_text", **TOKENS, **own)
        save_tokenizer(self.model, "smolvlm")


class SeeingGemmaKit(Kit):
    """Its images are longer than its windows, and than some steps."""

    windows = GemmaKit.windows

    def save_model(self):
        save_random_gemma3(self.model)


class SeeingPhiKit(Kit):
    """Its requests with an image have an adapter of the model's own, under any that they name."""

    def save_model(self):
        save_random_phi4(self.model)


class VariantKit(GemmaKit):
    """One of the models that tests/models compares with `transformers`."""

    def __init__(self, folder, variant, **changes):
        model_type, settings = (test_experts.VARIANTS | newer_families.VARIANTS)[variant]
        self._settings = {"model_type": model_type, **settings, **TOKENS, **changes}
        super().__init__(folder)

    def save_model(self):
        save_decoder(self.model, **self._settings)
        save_tokenizer(self.model, "smolvlm")


def gpt_oss_kit(folder):
    return VariantKit(folder, "gpt-oss")


def gemma_4_kit(folder):
    """With all that the sizes of Gemma 4 have between them."""
    changes = newer_families.GEMMA_EXPERTS | {"vocab_size_per_layer_input": VOCAB_SIZE}
    return VariantKit(folder, "Gemma 4, small", **changes)


@pytest.mark.parametrize("family", [SeeingGemmaKit, T5Kit, GemmaKit, gpt_oss_kit, gemma_4_kit])
def test_every_feature_works_with_this_family(family, tmp_path):
    assert_every_feature_works(family(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("offset", "variant"), list(enumerate(["Granite MoE, shared", "Phi-4-mini", "Ministral 3"]))
)
def test_a_fifth_of_the_workloads_on_this_family(offset, variant, tmp_path):
    assert_main_features_work(VariantKit(tmp_path, variant), FIRST_SEED + offset, tmp_path)


def test_a_fifth_of_the_workloads_with_a_vision_lora(tmp_path):
    assert_main_features_work(SeeingPhiKit(tmp_path), FIRST_SEED, tmp_path)


def assert_main_features_work(kit, first, tmp_path):
    """It goes on to further seeds until they have engaged."""
    wanted = {"batched", "cached", "speculated", "preemptions", "adapter", *["image"] * bool(kit.images)}
    end = first + max(WORKLOADS // 5, 1)
    seen = run_workloads(range(first, end), [kit], tmp_path)
    for seed in range(end, end + TRIES):
        if wanted - engaged_names(seen):
            seen += run_workloads([seed], [kit], tmp_path)
    assert sorted(wanted - engaged_names(seen)) == []


def engaged_names(seen):
    return {name for key, count in seen.items() if count for name in ([key] if isinstance(key, str) else key)}


def assert_every_feature_works(kit, tmp_path):
    seen = run_workloads(range(FIRST_SEED, FIRST_SEED + WORKLOADS), [kit], tmp_path)
    features = {name for group in PER_REQUEST for name in group} - (set() if kit.images else {"image"})
    wanted = {*CACHE_COUNTERS, *PER_ENGINE, *features, *kit.drafters} - {"auto", "off"}
    assert sorted(wanted - engaged_names(seen)) == []
