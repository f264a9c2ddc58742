"""Which device is chosen, and what a user is told when it cannot be the GPU."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from backends.running import open_runner
from triton.runtime import OutOfResources

from fleetwing import LLM, ConfigError, system
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.config import EngineConfig


def device_of(model, **options):
    return open_runner(model, EngineConfig(**options)).settings["device"]


def test_without_a_gpu_nothing_imports_torch(small_folder):
    program = "import sys, fleetwing; fleetwing.LLM(sys.argv[1]).close(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, small_folder], text=True) == "False\n"


def test_asking_for_a_gpu_that_is_not_there_says_what_to_do(small_folder):
    with pytest.raises(ConfigError, match=r'no NVIDIA GPU.*nvidia-smi.*device="cpu"'):
        LLM(small_folder, device="cuda")


@pytest.mark.parametrize(("status", "gpus", "found"), [(0, 1, True), (0, 0, False), (100, 1, False)])
def test_the_driver_is_asked_for_its_gpus(monkeypatch, status, gpus, found):
    driver = SimpleNamespace(
        cuInit=lambda flags: status, cuDeviceGetCount=lambda count: setattr(count._obj, "value", gpus)
    )
    monkeypatch.setattr("ctypes.CDLL", lambda name: driver)
    assert system.has_nvidia_gpu() is found


@pytest.mark.parametrize(
    ("missing", "advice"), [("triton", r"pip install \"fleetwing\[cuda\]\""), (None, "Install a build")]
)
def test_a_gpu_without_its_software(small, monkeypatch, caplog, missing, advice):
    monkeypatch.setattr(system, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr("fleetwing.backends.find_spec", lambda name: name != missing)
    with pytest.raises(ConfigError, match=advice) as refusal:
        device_of(small, device="cuda")
    assert device_of(small) == "cpu" and str(refusal.value) in caplog.text


def test_auto_prefers_a_gpu_that_is_new_enough(stand_in, small, caplog):
    assert [device_of(small, device=name) for name in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]
    assert device_of(small, threads=2) == "cuda" and "threads has no effect" in caplog.text
    stand_in.properties |= {"major": 7, "minor": 5}
    assert device_of(small) == "cpu" and "compute capability 7.5" in caplog.text


@pytest.mark.parametrize(("name", "value"), [("quantization", "int5"), ("kv_dtype", "int16")])
def test_a_format_that_only_a_cpu_has_is_refused(stand_in, small, name, value):
    with pytest.raises(ConfigError, match=f'Only a CPU has {name}="{value}"'):
        device_of(small, device="cuda", **{name: value})


def torch_cuda():
    """Refuses any call that the signatures of `torch.cuda` would."""
    cuda = mock.NonCallableMock(spec=[])
    functions = (
        "is_available get_device_properties empty_cache mem_get_info max_memory_reserved current_stream"
    )
    for name in (*functions.split(), "current_device", "is_initialized"):
        setattr(cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    for name in ("Stream", "Event", "CUDAGraph"):
        kind = getattr(torch.cuda, name)
        made = mock.create_autospec(kind.__new__, return_value=mock.create_autospec(kind, instance=True))
        setattr(cuda, name, lambda made=made, kind=kind, **options: made(kind, **options))
    cuda.stream = mock.create_autospec(torch.cuda.stream, return_value=mock.MagicMock())
    cuda.current_stream.return_value, cuda.max_memory_reserved.return_value = cuda.Stream(), 5
    cuda.mem_get_info.return_value, cuda.current_device.return_value = (3, 4), 0
    gpu = {"name": "", "major": 9, "minor": 0, "multi_processor_count": 1, "is_integrated": 0}
    cuda.get_device_properties.return_value = SimpleNamespace(**gpu)
    return cuda


def test_the_device_calls_torch_as_its_signatures_ask():
    device, launches = CUDADevice(torch_cuda(), mock.Mock()), mock.Mock()
    event = device.mark(timed=True)
    with device.transferring():
        event.wait(), event.query(), event.synchronize(), event.elapsed_time(event)
    device.capture(launches).replay()
    device.finish()
    with mock.patch.object(torch.accelerator, "empty_host_cache", autospec=True) as unpin:
        assert (device.free(), device.peak(), launches.call_count, unpin.call_count) == (3, 5, 1, 1)
    with (
        mock.patch.object(torch.accelerator, "empty_host_cache", None),
        mock.patch.object(torch._C, "_host_emptyCache", create=True) as unpin,  # A CPU build lacks it.
    ):
        device.give_back()
    assert unpin.call_count == 1


def test_another_current_gpu_is_refused():
    cuda = torch_cuda()
    cuda.current_device.return_value = 1
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        CUDADevice(cuda, mock.Mock())


def test_memory_taken_in_inference_mode_can_be_written_outside_it(monkeypatch):
    device = CUDADevice(torch_cuda(), mock.Mock())
    monkeypatch.setattr(torch, "empty", lambda size, dtype, **_: torch.zeros(size, dtype=dtype))
    with torch.inference_mode():
        on_gpu, pinned = device.empty(2, dtype=torch.int32), device.pinned(2, torch.int32)
    pinned.fill_(7)
    device.copy(on_gpu, pinned)
    assert on_gpu.tolist() == [7, 7]


def test_triton_without_a_c_compiler_says_what_to_install():
    driver = mock.Mock(**{"active.get_current_target.side_effect": RuntimeError("Failed to find C compiler")})
    with pytest.raises(ConfigError, match="install gcc"):
        CUDADevice(torch_cuda(), driver)


def test_a_kernel_too_large_for_the_gpu_gets_fewer_stages():
    device, too_large = CUDADevice(torch_cuda(), mock.Mock()), OutOfResources(2, 1, "shared memory")
    launch = mock.Mock(side_effect=[too_large, too_large, None, too_large])
    device.launch({(1,): launch}, (1,), num_stages=4)
    assert [call.kwargs["num_stages"] for call in launch.call_args_list] == [4, 3, 2]
    with pytest.raises(OutOfResources):
        device.launch({(1,): launch}, (1,), num_stages=1)
