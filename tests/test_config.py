import json
from pathlib import Path

import pytest

from fleetwing import LLM, ConfigError
from fleetwing.config import OPTIONS, EngineArgs, EngineConfig


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("memory", 1000, 1000),
        ("memory", "1000", 1000),
        ("memory", "2GiB", 2 << 30),
        ("memory", "1.5 gb", 1_500_000_000),
        ("kv_host_memory", "0", 0),
        ("threads", 1024, 1024),
        ("threads", 1025, 1024),
        ("threads", 10**11, 1024),
        ("max_batch_size", None, 64),
        ("prefix_caching", False, False),
        ("attention_window", 128, [128]),
        ("attention_window", (128, None, 0), [128, None, None]),
        ("attention_window", "128, 0", [128, None]),
        ("adapters", ["a=x=y"], {"a": Path("x=y")}),
        ("adapters", {"a": "~/x"}, {"a": Path.home() / "x"}),
        ("thinking_tags", "<a>, </a>", ("<a>", "</a>")),
        ("tpot_target", 1, 1.0),
        ("kv_cache_dir", "~/kv", Path.home() / "kv"),
    ],
)
def test_values_are_made_plain(name, given, expected):
    assert getattr(EngineConfig.resolve(**{name: given}), name) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantisation": "int8"}, "Did you mean 'quantization'"),
        ({"dtype": "float16"}, "quantization sets the format"),
        ({"replicas": 2}, "Unknown keyword 'replicas'"),
        ({"quantization": "q4"}, "quantization must be one of .*'int4'"),
        ({"device": "tpu"}, "device .* not 'tpu'"),
        ({"threads": 0}, "threads"),
        ({"threads": True}, "threads"),
        ({"memory": "lots"}, "memory .*2GiB"),
        ({"memory": 0.9}, "memory"),
        ({"memory": "0.9"}, "memory"),
        ({"prefix_caching": "no"}, "prefix_caching"),
        ({"attention_window": []}, "attention_window"),
        ({"attention_window": [64, -1]}, "attention_window"),
        ({"adapters": ["a=x", "a=y"]}, "adapters"),
        ({"adapters": ["x"]}, "NAME=PATH"),
        ({"thinking_tags": ["<a>"]}, "thinking_tags"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_step_tokens": 0}, "max_step_tokens"),
        ({"max_model_len": 1.5}, "max_model_len"),
        ({"admission": "greedy"}, "admission"),
        ({"ttft_target": 0}, "ttft_target"),
        ({"ttft_target": float("nan")}, "ttft_target"),
        ({"tpot_target": 0}, "tpot_target"),
        ({"stage_policy": "fast"}, "stage_policy .*'latency-first'"),
        ({"kv_disk_size": "1GB"}, "kv_cache_dir"),
    ],
)
def test_bad_keywords_are_refused_before_the_model_is_looked_for(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path / "absent", **options)


def test_type_checkers_know_every_keyword():
    assert list(EngineArgs.__annotations__) == list(OPTIONS)


def test_the_wire_form_means_the_same_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chat.jinja").touch()
    plain = {"thinking_tags": "<r>,</r>", "attention_window": [64, 0], "memory": "1GiB", "draft_model": "a/b"}
    paths = {"chat_template": "chat.jinja", "kv_cache_dir": "kv", "vocab_map": "map"}
    sent = json.dumps(EngineConfig.resolve(**plain, **paths, adapters={"a": "lora"}).to_wire())
    whole = {name: str(tmp_path / path) for name, path in paths.items()}
    expected = EngineConfig.resolve(**plain, **whole, adapters={"a": tmp_path / "lora"})
    assert EngineConfig.resolve(**json.loads(sent)) == expected


def test_the_cloud_is_told_only_what_its_layers_need():
    own = {"chat_template": "secret", "kv_cache_dir": "kv", "threads": 3, "edge_first_layers": 2}
    config = EngineConfig.resolve(**own, kv_dtype="int8", cloud_device="cuda")
    assert config.for_cloud() == EngineConfig(kv_dtype="int8", device="cuda")
