"""One budget, and the context length that follows from it."""

import gc
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetwing import system
from fleetwing.backends.base import KVGroup
from fleetwing.config import EngineConfig
from fleetwing.engine.memory import ENDLESS_CONTEXT, INTERPRETER_BYTES, plan_memory
from fleetwing.errors import ConfigError
from fleetwing.ir.cache_spec import RecurrentSpec, attention_spec

MIB = 1 << 20
FIXED = 420 * MIB + INTERPRETER_BYTES


@pytest.fixture
def plan(monkeypatch):
    """Plans for a model whose blocks are 1 MiB, so that its 8,192 tokens take 256 MiB."""

    def plan(windows=((None, 0),), available=64 << 30, mapped=0, pageable=0, state=0, **options):
        monkeypatch.setattr(system, "available_memory", lambda: available)
        monkeypatch.setattr(system, "mapped_memory", lambda: mapped)
        groups = [KVGroup(attention_spec(window, sinks), 1, MIB) for window, sinks in windows]
        groups += [KVGroup(RecurrentSpec(), 1, state)] if state else []
        runner = SimpleNamespace(
            store=SimpleNamespace(groups=groups),
            weight_bytes=400 * MIB,
            pageable_bytes=pageable,
            scratch_bytes=20 * MIB,
            device=SimpleNamespace(memory=None),
            encoding_bytes=lambda tokens: 0,
        )
        return plan_memory(runner, EngineConfig(**options), 8192, vocab_size=50 << 10)

    return plan


def test_the_default_is_modest_on_a_large_machine(plan):
    result = plan()
    assert result.max_model_len == 8192 and 1000 <= result.groups[0].blocks <= 1024


def test_a_servers_memory_pays_for_preparing_a_request(plan):
    own, served = (plan(memory=FIXED + 1000 * MIB, is_served=each) for each in (False, True))
    assert own.groups[0].blocks - served.groups[0].blocks == pytest.approx(140e6 / MIB + 50 + 32, abs=1)
    assert plan(is_served=True) == plan()  # Half of the memory is left free anyway.
    with pytest.raises(ConfigError, match=r"requests 215\.5 MiB"):
        plan(memory=FIXED + 100 * MIB, is_served=True)


def test_the_longest_prompts_get_at_most_a_quarter_of_a_servers_memory(plan):
    endless = {"windows": [(1024, 4)], "is_served": True}
    assert plan(memory=FIXED + 2000 * MIB, **endless).prompt_chars == 500 * MIB // 140
    assert plan(memory=FIXED + 400 * MIB, **endless).prompt_chars == 1_000_000
    assert plan(**endless).prompt_chars == 12 * ENDLESS_CONTEXT


def test_the_default_shrinks_under_a_small_limit(plan, caplog):
    result = plan(available=300 * MIB)
    assert 100 <= result.groups[0].blocks <= 150
    assert result.max_model_len == result.groups[0].blocks * 32
    assert "shrunk from 8192" in caplog.text
    assert plan(available=400 * MIB, max_model_len=8192).groups[0].blocks == 256


def test_mapped_weights_are_not_counted_as_free_too(plan):
    assert plan(available=700 * MIB, mapped=400 * MIB) == plan(available=300 * MIB)
    with pytest.raises(ConfigError, match=r"8192 needs .* the memory available"):
        plan(available=600 * MIB, mapped=400 * MIB, max_model_len=8192)


def test_a_file_counts_once_and_only_while_it_is_mapped(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(5000))
    gc.collect()
    before = system.mapped_memory()
    with (tmp_path / "weights").open("rb") as file:
        views = [system.map_file(file), system.map_file(file)]
    assert system.mapped_memory() == before + 5000
    views.pop()
    assert system.mapped_memory() == before + 5000
    views.pop()
    assert system.mapped_memory() == before


def test_a_budget_beyond_the_containers_limit_shrinks_to_it(plan, caplog):
    [group] = plan(available=500 * MIB, memory=8 << 30).groups
    assert 400 <= group.blocks <= 450
    assert "memory is 8,192.0 MiB, but only 1,010.0 MiB is available" in caplog.text
    assert plan(available=0, memory=8 << 30) == plan(memory=8 << 30)


@pytest.mark.parametrize("windows", [[(None, 0)], [(512, 0), (None, 0)]])
@pytest.mark.parametrize("room", [100, 2000])
def test_the_budget_covers_everything(plan, windows, room):
    groups = plan(windows, memory=FIXED + (room + 50) * MIB, kv_host_memory=50 * MIB).groups
    assert 0.97 * room <= sum(group.blocks for group in groups) <= room
    assert 48 <= sum(group.secondary_blocks for group in groups) <= 50


def test_an_explicit_length_that_cannot_fit_is_refused_with_advice_that_works(plan):
    memory = FIXED + 100 * MIB
    with pytest.raises(
        ConfigError, match=r"8192 needs 256\.4 MiB.*leaves 100\.0 MiB.*weights 400"
    ) as refusal:
        plan(memory=memory, max_model_len=8192)
    length, window = map(int, re.search(r"=(\d+) fits.*window=(\d+)", str(refusal.value)).groups())
    assert plan(memory=memory, max_model_len=length).max_model_len == length
    assert plan([(window, 0)], memory=memory, max_model_len=8192).max_model_len == 8192


def test_only_windows_allow_more_than_the_trained_context(plan):
    assert plan([(512, 0)]).max_model_len == 8192
    assert plan([(512, 0)], attention_window=[512], max_model_len=100_000).max_model_len == 100_000
    assert plan([(128, 0), (512, 4)]).max_model_len == ENDLESS_CONTEXT
    with pytest.raises(ConfigError, match="trained context of 8192"):
        plan([(512, 0)], max_model_len=8193)  # The window is the model's own.
    assert plan([(512, 4)]).max_model_len == ENDLESS_CONTEXT
    with pytest.raises(ConfigError, match="trained context of 8192"):
        plan([(512, 4), (None, 0)], max_model_len=8193)


def test_kv_cache_tokens_sets_the_pool(plan):
    result = plan(kv_cache_tokens=100)
    assert (result.max_model_len, result.groups[0].blocks) == (128, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": 100 * MIB}, "shortest context"),
        ({"memory": FIXED + MIB, "kv_cache_tokens": 4096}, "kv_cache_tokens=4096 needs"),
        ({"max_model_len": 200, "kv_cache_tokens": 100}, "at least 224"),
        ({"kv_host_memory": 1000}, "holds no block"),
        ({"kv_disk_size": 5}, "needs kv_cache_dir"),
        ({"kv_cache_dir": Path("kv"), "kv_disk_size": MIB}, "kv_disk_size=1048576 holds no block"),
        ({"kv_cache_dir": Path("kv"), "prefix_caching": False}, "need prefix_caching"),
    ],
)
def test_bad_settings_are_refused_by_name(plan, options, message):
    with pytest.raises(ConfigError, match=message):
        plan(**options)


@pytest.mark.parametrize("limit", [{"available": 900 * MIB}, {"memory": 600 * MIB}])
def test_experts_that_do_not_fit_run_from_their_file(plan, caplog, limit):
    assert plan(**limit, mapped=400 * MIB).max_model_len < 8192
    caplog.clear()
    assert plan(**limit, mapped=400 * MIB, pageable=380 * MIB).max_model_len == 8192
    [warning] = caplog.messages
    assert "of the experts' 380" in warning and "mapped file" in warning


def test_experts_that_fit_change_nothing(plan, caplog):
    assert plan(pageable=380 * MIB) == plan()
    assert "mapped file" not in caplog.text


def test_the_other_weights_must_still_fit(plan):
    with pytest.raises(ConfigError, match="after weights 100"):
        plan(memory=200 * MIB, pageable=300 * MIB)


@pytest.mark.parametrize(
    ("state", "options", "states"),
    [
        (20 * MIB, {}, 51),  # 1 GiB
        (144 * MIB, {}, 20),
        (144 * MIB, {"available": 4 << 30}, 12),  # half of the room
        (MIB // 8, {}, 1024),
        (20 * MIB, {"memory": FIXED + 3100 * MIB}, 51),  # a third
        (20 * MIB, {"memory": FIXED + 300 * MIB, "max_model_len": 8192}, 2),  # what the context leaves
        (20 * MIB, {"memory": FIXED + 30 * MIB}, 1),
        (20 * MIB, {"kv_cache_states": 200}, 200),
    ],
)
def test_recurrent_states_have_a_share_of_the_one_budget(plan, state, options, states):
    kv, recurrent = plan(state=state, **options).groups
    assert recurrent.blocks == states
    assert FIXED + kv.blocks * MIB + states * state <= options.get("memory", 64 << 30)


def test_states_that_cannot_be_had_are_refused(plan):
    with pytest.raises(ConfigError, match="kv_cache_states=9 needs 180"):
        plan(state=20 * MIB, memory=FIXED + 100 * MIB, kv_cache_states=9)
    with pytest.raises(ConfigError, match=r"after .* recurrent states 20"):
        plan(state=20 * MIB, memory=FIXED + 10 * MIB)
    with pytest.raises(ConfigError, match="holds no block: it needs 41946112 bytes"):
        plan(state=20 * MIB, kv_host_memory=30 * MIB)
    with pytest.raises(ConfigError, match="no recurrent layers"):
        plan(kv_cache_states=9)
