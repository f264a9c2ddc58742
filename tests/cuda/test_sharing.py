"""Several engines on one GPU, each with a thread of its own."""

import gc
import threading
from functools import partial
from unittest import mock

import pytest
from cuda.test_graphs import decoding, opened
from cuda.test_llm import answers, on_gpu, params
from support.interpreter import MEMORY
from support.stand_in_gpu import StandIn

from fleetwing.backends.cuda.device import CUDADevice


def test_no_engine_transfers_on_the_stream_that_another_captures():
    first = StandIn()
    second = StandIn(cuda=first.cuda)
    assert first._transfers is second._transfers is not first._captures is second._captures


@pytest.mark.parametrize("action", ["launch", "capture", "give_back", "close"])
def test_another_engine_waits_for_a_capture_to_end(stand_in, small, action):
    runner = opened(stand_in, small)
    runner.step(decoding((1,), 0)).result()
    device, order = runner.device, []
    work = {
        "launch": partial(CUDADevice.launch, device, mock.MagicMock(), (1,)),
        "capture": partial(device.capture, lambda: None),
        "give_back": device.give_back,
        "close": runner.close,
    }[action]
    other = threading.Thread(target=lambda: (work(), order.append(action)))
    StandIn(cuda=device.cuda).capture(lambda: (other.start(), other.join(0.02), order.append("captured")))
    other.join()
    assert order == ["captured", action]


def test_a_closed_engine_holds_no_memory_and_the_other_goes_on(stand_in, small_folder):
    request = params(max_tokens=3)
    with on_gpu(small_folder) as staying:
        expected = answers(staying.generate([[9]], request))
        gc.collect()
        gc.disable()  # Nothing may wait for a collection, or for the last reference to the engine.
        try:
            before = MEMORY.in_use()
            options = {"speculation": "draft", "draft_model": small_folder, "kv_host_memory": "8KiB"}
            with on_gpu(small_folder, max_model_len=32, kv_cache_tokens=32, **options) as leaving:
                assert answers(leaving.generate([[9]], request)) == expected
                leaving.generate([[8, 7]], params(max_tokens=1))
                assert MEMORY.in_use() > before and leaving.cache_stats().secondary_used_blocks
            assert MEMORY.in_use() == before and not stand_in.gpus[-1]._host.in_use()
        finally:
            gc.enable()
        assert answers(staying.generate([[9]], request)) == expected
