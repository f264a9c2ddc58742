"""The stores that serve every back end, and the device that several models share."""

import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from backends.encoded import traced_model, vision
from backends.running import step_for
from support.random_models import save_random_llama

from fleetwing.backends.base import KVGroup
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS, NO_BLOCK
from fleetwing.backends.store import ArrayStore, JoinedStore
from fleetwing.config import EngineConfig
from fleetwing.ir.cache_spec import PayloadSpec, attention_spec
from fleetwing.models import load_model
from fleetwing.models.eagle import with_taps

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def array_store(*windows):
    return ArrayStore([KVGroup(attention_spec(window), 1, BLOCK_TOKENS) for window in windows], np.uint8)


def test_a_joined_block_is_its_pieces_end_to_end():
    first, second = array_store(8, 16), array_store(None)
    joined = JoinedStore((first, [0, 1]), (second, [1]))
    assert [(group.spec.window, group.layers, group.block_bytes) for group in joined.groups] == [
        (8, 1, BLOCK_TOKENS),
        (None, 2, 2 * BLOCK_TOKENS),
    ]
    joined.allocate([1, 2])
    data = np.arange(2 * BLOCK_TOKENS, dtype=np.uint8)[None]
    joined.import_blocks(1, [0], data)
    np.testing.assert_array_equal(joined.export_blocks(1, [0]), data)
    joined.copy_block(1, 0, 1, 2)
    joined.move_slots(1, [1, 0], [(BLOCK_TOKENS + 5, 3)])
    assert first.export_blocks(1, [1])[0, :4].tolist() == [0, 1, 0, 5]
    assert second.export_blocks(0, [1])[0, :4].tolist() == [32, 33, 0, 37]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tapped = with_taps(load_model(save_random_llama(tmp_path_factory.mktemp("model"), **SHAPE)), [1])
    return replace(tapped, program=replace(tapped.program, payload=PayloadSpec(32)))


def check_payload(sender, receiver):
    for runner in sender, receiver:
        runner.store.allocate([2])
    sender.step(step_for(sender, [5, 6, 7], 3, [1]))
    taps = sender.taps(3)
    sender.step(step_for(sender, [8], 4, [1]))
    receiver.store.import_blocks(0, [0], sender.store.export_blocks(0, [1]))
    kept = receiver.payload.read([[0]], 0, 4)
    np.testing.assert_allclose(kept, np.concatenate([taps, sender.taps(1)]), rtol=2**-8)
    assert kept.any() and not receiver.payload.read([[NO_BLOCK]], 0, 4).any()


def test_a_payload_travels_with_its_blocks(model, target):
    check_payload(target.open(model), target.open(model))


def test_the_reference_keeps_a_payload_too(model):
    check_payload(ReferenceRunner(model), ReferenceRunner(model))


def test_a_payload_does_not_make_a_step_wait_for_its_gpu(model, monkeypatch):
    from support.targets import Target

    runner = Target("interpreted", monkeypatch).open(model)
    runner.store.allocate([1])
    assert not runner.step(step_for(runner, [5], 1, [0])).started.query()
    assert runner.payload.read([[0]], 0, 1).any()


def test_the_runners_of_a_device_share_its_threads_until_the_last_closes(model):
    device, config = CPUDevice(threads=2), EngineConfig(quantization="none")
    first, second = device.open(model, config), device.open(model, config)
    threads = weakref.ref(first.context)
    first.close()
    third = device.open(model, config)
    assert second.context is third.context is threads()
    second.close(), third.close()
    assert threads() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_a_runner_ends_its_threads_and_its_encoders(tmp_path):
    model, before = traced_model(tmp_path, vision), set(Path("/proc/self/task").iterdir())
    runner = CPUDevice(threads=3).open(model, EngineConfig(quantization="none"))
    started = set(Path("/proc/self/task").iterdir()) - before
    assert len(started) >= 4  # Each pool counts its caller as one thread.
    runner.close()
    deadline = time.monotonic() + 10  # A joined thread can stay listed for a moment.
    while any(thread.exists() for thread in started):
        assert time.monotonic() < deadline
