"""The edge/cloud split gives a family's own bits, or refuses it. The cloud is in this process."""

import pytest
from cluster.local_cloud import LocalTransport
from models.newer_families import FULL, SLIDING, save
from support.answers import outputs_of
from support.random_vision_models import save_tokenizer

from fleetwing import LLM, ConfigError, SamplingParams

PROMPTS = [list(range(10, 90)), [7, 8, 9]]
PARAMS = SamplingParams(max_tokens=12, seed=1, logprobs=2, ignore_eos=True)
# Its last layer attends to the one before.
SHARED = {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, FULL], "num_kv_shared_layers": 1}


@pytest.fixture(autouse=True)
def local_cloud(monkeypatch):
    monkeypatch.setattr("fleetwing.backends.split.runner.open_transport", lambda *_: LocalTransport())


@pytest.mark.parametrize(
    ("variant", "changes", "last_layers"),
    [("gpt-oss", {}, 1), ("Gemma 4, experts", SHARED, 2), ("Phi-4-mini", {}, 1)],
    ids=["experts", "shared keys", "long factors"],
)
def test_a_split_model_answers_as_the_whole_one(tmp_path, variant, changes, last_layers):
    save(tmp_path, variant, **changes)
    save_tokenizer(tmp_path, "smolvlm")
    options = {"threads": 1, "max_model_len": 200}
    with LLM(tmp_path, **options) as whole, LLM(tmp_path, **options, edge_last_layers=last_layers) as split:
        assert outputs_of(split.generate(PROMPTS, PARAMS)) == outputs_of(whole.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(
    ("variant", "changes", "last_layers", "named"),
    [
        ("Gemma 4, small", {}, 1, "would tell the cloud the text"),
        ("Gemma 4, experts", SHARED, 1, "edge_last_layers must be at least 2"),
        ("Gemma 4, small", {"hidden_size_per_layer_input": 0}, 1, "edge_last_layers must be at least 4"),
        ("Gemma 4, small", {"hidden_size_per_layer_input": 0}, 3, "edge_last_layers must be at least 4"),
    ],
)
def test_a_part_that_needs_more_than_the_stream_is_refused(tmp_path, variant, changes, last_layers, named):
    save(tmp_path, variant, **changes)
    save_tokenizer(tmp_path, "smolvlm")
    with pytest.raises(ConfigError, match=named):
        LLM(tmp_path, edge_last_layers=last_layers)
