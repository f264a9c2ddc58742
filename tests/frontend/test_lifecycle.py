import _thread
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.random_vision_models import save_random_smolvlm

import fleetwing
from fleetwing import LLM, EngineError, SamplingParams
from fleetwing.frontend.runtime import Runtime

ENDLESS = SamplingParams(ignore_eos=True)


def assert_cancelled_at_once(processor):
    [output] = processor.future.result(60).outputs
    assert (output.finish_reason, len(output.token_ids)) == ("cancelled", 1)


def run_python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_closing_a_stream_cancels_it(llm, submitted, brake):
    llm.stream("never started", ENDLESS).close()
    stream = llm.stream("a", ENDLESS)
    next(stream)
    stream.close()
    brake.released.set()
    [processor] = submitted
    assert_cancelled_at_once(processor)


def test_ctrl_c_cancels_and_leaves_the_llm_usable(llm, submitted, brake):
    def press_ctrl_c():
        while not (brake.reached.wait(60) and submitted):
            pass
        _thread.interrupt_main()

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], ENDLESS)
    brake.released.set()
    for processor in submitted:
        assert_cancelled_at_once(processor)
    assert llm.generate("a", SamplingParams(max_tokens=1))[0].error is None


def test_requests_from_threads_share_batches(llm, brake, monkeypatch):
    params = SamplingParams(max_tokens=8, temperature=1.0, seed=3)
    all_submitted = threading.Barrier(4, action=brake.released.set)
    submit = Runtime.submit
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(Runtime, "submit", lambda *args: (submit(*args), all_submitted.wait(60)))
        results = [result for [result] in pool.map(lambda prompt: llm.generate(prompt, params), "abcd")]
    for prompt, result in zip("abcd", results, strict=True):
        assert result.metrics.mean_batch_size > 3
        assert result.outputs == llm.generate(prompt, params)[0].outputs


def test_close_ends_open_streams_and_refuses_new_work(tiny_folder):
    llm = LLM(tiny_folder, attention_window=32, sink_tokens=1, max_model_len=100_000)
    stream = llm.stream("a", ENDLESS)
    next(stream)
    llm.close()
    llm.close()
    assert list(stream)[-1].finish_reason == "cancelled"
    for call in (llm.generate, llm.pin_prefix, lambda prompt: next(llm.stream(prompt))):
        with pytest.raises(EngineError, match="closed"):
            call("a")


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_an_abandoned_llm_stops_its_threads(tiny_folder, tmp_path, on_main_thread):
    before = set(threading.enumerate())
    held = [LLM(tiny_folder, kv_cache_dir=tmp_path)]
    held[0].generate("a", SamplingParams(max_tokens=1))
    started = set(threading.enumerate()) - before
    assert started
    if on_main_thread:
        held.clear()
    else:
        threading.Thread(target=held.clear).start()
    for thread in started:
        thread.join(60)
        assert not thread.is_alive()


def test_a_process_exits_cleanly_in_mid_stream(tiny_folder):
    code = """
import sys, fleetwing
stream = fleetwing.LLM(sys.argv[1]).stream("a", fleetwing.SamplingParams(ignore_eos=True))
print(len(next(stream).token_ids))
"""
    assert run_python(code, tiny_folder) == "1\n"


def test_start_up_imports_only_what_it_needs(tiny_folder, smol_folder):
    code = """
import sys, fleetwing
assert "numpy" not in sys.modules
from fleetwing.sources import open_source
open_source("HuggingFaceTB/SmolLM2-135M-Instruct")
fleetwing.LLM(sys.argv[1]).generate("a", fleetwing.SamplingParams(max_tokens=1))
print(*sys.modules)
"""
    heavy = {"asyncio", "huggingface_hub", "jinja2", "pydantic", "rich", "torch", "transformers", "typer"}
    heavy |= {"llguidance", "fleetwing.frontend.structured", "fleetwing.models.adapters"}
    heavy |= {"fleetwing.frontend.text.reasoning", "fleetwing.frontend.tools.parser"}
    assert heavy & set(run_python(code, tiny_folder).split()) == set()


def test_every_public_name_can_be_imported():
    assert all(getattr(fleetwing, name) for name in fleetwing.__all__)
    assert not hasattr(fleetwing, "Runtime")


def test_a_thread_that_outlives_the_main_one_can_use_constraints_and_images(tmp_path):
    code = """if True:
        import sys, threading
        from PIL import Image
        from fleetwing import LLM, SamplingParams

        def ask():
            threading.main_thread().join()
            chat = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (8, 8))}]}]
            with LLM(sys.argv[1], threads=1) as llm:
                print(llm.chat(chat, SamplingParams(choice=["yes"]))[0].outputs[0].text)

        threading.Thread(target=ask).start()
    """
    assert run_python(code, save_random_smolvlm(tmp_path)) == "yes\n"
