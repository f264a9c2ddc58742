"""A model that would be run wrongly is refused, by the name of what is wrong."""

import json

import pytest
from support.random_models import CONFIG, save_random_llama

from fleetwing import ConfigError, ModelError
from fleetwing.models import load_model, trace_model
from fleetwing.sources.huggingface import HuggingFaceSource


@pytest.fixture
def folder(tmp_path):
    return save_random_llama(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, 'model_type = "mamba".*supported: llama'),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": "LlamaForCausalLM"}, "architectures.*list"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"hidden_act": "mish"}, 'hidden_act = "mish"'),
        ({"rope_scaling": {"type": "su", "factor": 2.0}}, 'rope_scaling.type = "su"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "no rope_parameters.original_max_position"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "no rope_scaling.low_freq_factor"),
        ({"rope_scaling": 2}, "rope_scaling = 2"),
        ({"rope_theta": 0}, "rope_theta = 0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3"),
        ({"head_dim": 15}, "head_dim = 15"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "64"}, 'hidden_size = "64"'),
        ({"num_hidden_layers": 0}, "num_hidden_layers = 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers = true"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps = NaN"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        # Sound values that disagree with the weights.
        ({"num_hidden_layers": 10**9}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, r"model.layers.1.\S+ and 8 more"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"vocab_size": 301}, r"embed_tokens.weight has shape \[300, 64\].*\[301, 64\]"),
    ],
)
def test_an_unsupported_config_is_refused(folder, change, named):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ModelError, match=named):
        load_model(folder)


@pytest.mark.parametrize(
    ("content", "named"),
    [(b'{\n  "a": ,\n}', "line 2, column 8"), (b"[]", "JSON object"), (b"\x80\x81", "not valid JSON")],
)
def test_a_damaged_config_is_refused(folder, content, named):
    (folder / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=rf"config\.json.*{named}"):
        load_model(folder)


def test_a_missing_config_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"Cannot read .*config\.json"):
        trace_model(HuggingFaceSource(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(folder, encoding):
    expected = load_model(folder).program
    (folder / "config.json").write_text(json.dumps(CONFIG), encoding=encoding)
    assert load_model(folder).program == expected


@pytest.mark.parametrize(
    ("windows", "sink_tokens", "named"),
    [
        ([64, 64, 64], 0, "3 windows.*2 layers"),
        (None, 4, "sink_tokens needs an attention_window"),
        ([64, 4], 4, r"\(4\) must be larger than sink_tokens"),
        ([2049], 0, "2049.*2048"),
    ],
)
def test_windows_that_do_not_fit_are_refused(folder, windows, sink_tokens, named):
    with pytest.raises(ConfigError, match=named):
        load_model(folder, windows, sink_tokens)


def test_windows_repeat_over_the_layers(tmp_path):
    program = load_model(save_random_llama(tmp_path, num_hidden_layers=5), [64, 0], 4).program
    groups = [[(op.window, op.sink_tokens) for op in layers] for layers in program.cache_groups.values()]
    assert groups == [[(64, 4)] * 3, [(None, 0)] * 2]
