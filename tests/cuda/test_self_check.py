"""The GPU's self-check: correct kernels pass, broken ones fail, and what follows from each."""

import importlib
import json
import runpy
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from cuda.conftest import SMALL
from models import qwen_hybrids
from support.random_models import MIXTRAL, save_random_llama
from support.random_vision_models import save_random_phi4, save_random_smolvlm, save_tokenizer
from support.stand_in_gpu import StandIn
from triton.runtime.interpreter import InterpretedFunction

from fleetwing import LLM, ConfigError, system
from fleetwing.backends import open_device
from fleetwing.backends.cuda import device, self_check
from fleetwing.backends.cuda.kernels import linear
from fleetwing.backends.cuda.self_check import child, probes, selection
from fleetwing.backends.cuda.self_check.checkpoint import STORED_KINDS, Storage
from fleetwing.backends.cuda.self_check.trial import Verdict, try_probes
from fleetwing.config import EngineConfig, Option
from fleetwing.models import load_model
from fleetwing.server.models import ModelOffer
from fleetwing.server.service import Service
from fleetwing.server.settings import ServerSettings
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.sources.quantized import Encoding

NORM, PRODUCT, SAMPLING = selection.BASIC_PROBES
ATTENTION, EXPERTS = probes.AttentionProbe(16, 1, "fp16", 8), probes.ExpertsProbe()
DELTA_NET, CONVOLUTION = probes.RecurrenceProbe("DeltaNet", 16, 16), probes.ConvolutionProbe(4, False, "silu")
INT4 = probes.ProductProbe(quantization="int4")
Q8_0, ADAPTED = replace(PRODUCT, weights=Storage("BF16", "Q8_0")), replace(PRODUCT, adapter=True)
ROTATION, WIDE_ROTATION = probes.RotationProbe(), probes.RotationProbe(quantization="int4", step=32)
SEGMENTS = replace(ATTENTION, mask="segment", axes=True)
CROSS = replace(ATTENTION, mask="cross", borrows=True, kv_dtype="int4")
GEMMA = replace(ATTENTION, norms=True, norms_values=True, keys_are_values=True, looks_ahead=True)
SHARED_EXPERT = replace(EXPERTS, residual=True, gains=True, sigmoid=True, choice_bias=True)
CAPPED, ONE_GATE = probes.SamplingProbe(soft_cap=True, vocab_map=True), probes.GateProbe("gelu_tanh", True)
ON_GPU = EngineConfig(device="cuda")


@pytest.fixture
def records(monkeypatch, tmp_path):
    """Turns the check on, and gives the folder of its verdicts."""
    monkeypatch.delenv("FLEETWING_GPU_CHECK")
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(self_check, "_passed", set())
    return tmp_path / "cache/gpu-checks"


@pytest.fixture
def verdicts(stand_in, records, monkeypatch):
    """Stands in for the trials. Each kind of probe passes unless it is listed, and `tried` has them all."""

    class Verdicts(dict):
        tried = []  # noqa: RUF012

    given = Verdicts()

    def try_in_child(wanted):
        given.tried += wanted
        return [given.get(each.label, Verdict("passed")) for each in wanted]

    monkeypatch.setattr(child, "try_in_child", try_in_child)
    return given


@pytest.fixture
def breaks(stand_in, monkeypatch, tmp_path):
    """Replaces some text in the source of one Triton function."""

    def rewrite(name, old, new):
        file, function = name.split(".")
        module = importlib.import_module(f"fleetwing.backends.cuda.kernels.{file}")
        before, head, rest = Path(module.__file__).read_text().partition(f"def {function}(")
        assert old in rest.partition("\n@triton")[0]
        (tmp_path / "broken.py").write_text(before + head + rest.replace(old, new, 1))
        broken = runpy.run_path(tmp_path / "broken.py")[function].rewrite()
        monkeypatch.setitem(InterpretedFunction.rewritten_fn, getattr(module, function).fn, broken)

    return rewrite


def verdict_of(probe):
    return next(try_probes(device.CUDADevice(), [probe]))


def restart():
    self_check._passed.clear()


KV_DTYPES = EngineConfig.__dataclass_fields__["kv_dtype"].metadata[Option].kind.metavar.split("|")
CORRECT = [
    *(replace(PRODUCT, weights=each) for each in [*STORED_KINDS, Storage("BF16", "Q8_0")]),
    *(
        replace(ATTENTION, kv_dtype=name, window=True, sinks=True, key_bias=name != "fp16", axes=True)
        for name in KV_DTYPES
        if name not in ("auto", "int16")
    ),
    replace(ATTENTION, mask="all", window=True, bias=True, norms=True, sink_logits=True),
    *(ADAPTED, ROTATION, WIDE_ROTATION, SEGMENTS, CROSS, replace(GEMMA, query_growth=True), SHARED_EXPERT),
    *(CAPPED, ONE_GATE, probes.ClampProbe(), probes.CopyProbe(), *map(probes.OverlayProbe, (False, True))),
    replace(EXPERTS, weights=Storage("BF16", "MXFP4"), activation="quick_gelu", limit=True),
    replace(EXPERTS, quantization="int8", activation="relu2", gated=False, sigmoid=True),
    *(INT4, SAMPLING, DELTA_NET, CONVOLUTION, replace(DELTA_NET, rule="Mamba2")),
    *(probes.NormProbe("layer", residual=True), probes.GateProbe(), probes.GatedNormProbe(gates_first=True)),
]


@pytest.mark.parametrize("probe", CORRECT, ids=str)
def test_correct_kernels_pass_with_room_to_spare(gpu, probe):
    outcome, detail = verdict_of(probe)
    assert outcome == "passed", detail
    assert float(detail.split()[1]) <= probe.bound / 2


def test_every_stored_kind_can_be_probed():
    assert {each.kind for each in STORED_KINDS} == set(get_args(Encoding))


BROKEN = {
    "a product drops its last tile": (
        PRODUCT,
        "linear._float_product",
        "range(0, DEPTH,",
        "range(0, DEPTH - 64,",
    ),
    "int4 reads the wrong nibble": (INT4, "linear._table_levels", "shifted(high,", "shifted(low,"),
    "attention sees no own key": (ATTENTION, "attention._seen", "position + 1", "tl.maximum(position, 1)"),
    "spans merge unscaled": (ATTENTION, "attention._merged", "part * new[:, None]", "part"),
    "a norm loses a column": (NORM, "rows.norm", "tl.sum(x * x,", "tl.sum(tl.where(column > 0, x * x, 0.0),"),
    "top-k is ignored": (SAMPLING, "sampling._choose", "tl.load(record + 11)", "0 * tl.load(record + 11)"),
    "experts get no shares": (EXPERTS, "experts.route", "shares + visit, share,", "shares + visit, 0.5,"),
    "a state never decays": (DELTA_NET, "recurrent.scan", "tl.exp(-step * rate)", "1.0"),
    "a convolution lags": (CONVOLUTION, "recurrent.convolve", "tap + 1 - TAPS", "tap - TAPS"),
    "8-bit levels are one off": (Q8_0, "linear.byte_levels", "1152.0", "1151.0"),
    "a table's levels are not scaled": (Q8_0, "rows.embed", "column // GROUP * HEIGHT", "0 * column"),
    "a rotation keeps one turn": (ROTATION, "rotation._rotated", "(OPERAND), total)", "(OPERAND))"),
    "a rotation skips half a step": (WIDE_ROTATION, "rotation._rotated", "arange(0, STEP)", "arange(0, 16)"),
    "an int4 cache rounds down": (CROSS, "store._put", "MIDDLE + 0.5", "MIDDLE + 0.4"),
    "an fp8 cache rounds down": (replace(CROSS, kv_dtype="fp8"), "store._e4m3_codes", "+ 0x7FFFF ", ""),
    "an adapter keeps one step of ranks": (
        ADAPTED,
        "low_rank.expand",
        "factor, total)",
        "factor, 0 * total)",
    ),
    "an adapter keeps one turn": (ADAPTED, "low_rank.shrink", "factor, total)", "factor, 0 * total)"),
    "an overlay adds": (probes.OverlayProbe(), "rows.gather", "real if ADDS else real & ~found", "real"),
    "shifts have one axis": (SEGMENTS, "store.turn", "+ tl.load(axes", "+ 0 * tl.load(axes"),
    "a segment sees those before": (SEGMENTS, "attention._seen", "= floor, tl.load", "= 0 * floor, tl.load"),
    "a source is too long": (CROSS, "attention._seen", "(floor), floor", "(floor), floor + 1"),
    "values are not normed": (GEMMA, "store.store", "given *= gain", "pass"),
    "an image is causal": (GEMMA, "attention._seen", "high += ", "high += 0 * "),
    "logits are not capped": (CAPPED, "linear.linear", "SOFT_CAP > 0", "False"),
    "a norm has no residual": (replace(NORM, residual=True), "rows.norm", "residual is not None", "False"),
    "a gate is the first row's": (ONE_GATE, "rows.gate", "gates + row,", "gates + 0 * row,"),
    "a second activation": (ONE_GATE, "linear.activate", "0.044715", "0.04"),
    "experts have no residual": (SHARED_EXPERT, "experts.mix", "residual is not None", "False"),
    "a choice has no bias": (SHARED_EXPERT, "experts.route", "choice_bias is not None", "False"),
}


@pytest.mark.parametrize(("probe", "function", "old", "new"), BROKEN.values(), ids=BROKEN)
def test_a_kernel_that_computes_wrongly_fails(breaks, probe, function, old, new):
    breaks(function, old, new)
    outcome, detail = verdict_of(probe)
    assert outcome == "failed" and "reference" in detail


TABLE = linear._TABLE >> 32
SWAPPED = int.from_bytes(bytes(TABLE.to_bytes(4, "little")[index] for index in (0, 1, 3, 2)), "little")


@pytest.mark.parametrize(("old", "new"), [(str(TABLE), str(SWAPPED)), ("0x7F7F7F7F", "0x7E7E7E7E")])
def test_a_wrong_look_up_of_4_bit_levels_fails(breaks, old, new):
    breaks("linear._table_levels", "(_LOOK_UP,", f"(_LOOK_UP.value.replace({old!r}, {new!r}),")
    outcome, detail = verdict_of(INT4)
    assert outcome == "failed" and "reference" in detail


@pytest.mark.parametrize(
    ("probe", "function", "old", "new"),
    [
        (PRODUCT, "linear.linear", "place, y,", "place, y * (1 + 2e-7 * (TILE_OUTPUTS > 64)),"),
        (ATTENTION, "attention.merge", "top, sums, part)", "top, sums * (1 + 2e-7), part)"),
        (
            DELTA_NET,
            "recurrent.scan",
            "snapshot * BLOCK_WORDS, state,",
            "snapshot * BLOCK_WORDS, state * 1.000001,",
        ),
        (ATTENTION, "attention.attend", "if TREES:", "if False:"),
    ],
    ids=["wide tiles", "decoding", "a snapshot", "a tree"],
)
def test_a_last_bit_that_depends_on_the_batch_fails(breaks, probe, function, old, new):
    breaks(function, old, new)
    outcome, detail = verdict_of(probe)
    assert outcome == "failed" and "not bit-identical" in detail


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (RuntimeError("PassManager::run failed"), "failed"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "failed"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "undecided"),
        (torch.OutOfMemoryError(), "undecided"),
        (OSError(28, "Triton's cache is full"), "undecided"),
    ],
    ids=repr,
)
def test_an_error_ends_the_trials_and_fails_unless_it_may_pass(stand_in, monkeypatch, error, outcome):
    def launch(*arguments, **constants):
        raise error

    monkeypatch.setattr(StandIn, "launch", launch)
    (verdict,) = try_probes(device.CUDADevice(), [NORM, PRODUCT])
    assert verdict.outcome == outcome and str(error) in verdict.detail


def test_with_a_broken_kernel_auto_takes_the_cpu_and_cuda_refuses(
    breaks, records, small_folder, monkeypatch, caplog
):
    monkeypatch.setattr(child, "try_in_child", lambda wanted: None)
    breaks(*BROKEN["spans merge unscaled"][1:])
    with LLM(small_folder, max_model_len=32) as llm:
        assert llm._runtime.engine.runner.settings["device"] == "cpu"
    monkeypatch.delattr(child, "try_in_child")  # The verdict is remembered.
    restart()
    with pytest.raises(
        ConfigError, match=r"stand-in failed its self-check, in attention \(size 16"
    ) as refusal:
        LLM(small_folder, device="cuda")
    assert f"Running on the CPU. {refusal.value}" in caplog.text and f"delete {records}" in caplog.text


def test_a_crash_ends_only_the_checks_own_process(stand_in, records, monkeypatch):
    program = """
import os, resource
from support.stand_in_gpu import StandIn
from fleetwing.backends.cuda import device
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
class Crashing(StandIn):
    def launch(self, kernel, *arguments, **constants):
        print("Triton's own output", end="", flush=True)
        os.abort() if kernel.fn.__name__ == "linear" else super().launch(kernel, *arguments, **constants)
device.CUDADevice = Crashing
"""
    monkeypatch.setattr(child, "PROGRAM", program + child.PROGRAM)
    with pytest.raises(ConfigError, match=r"failed its self-check, in product.*ended with SIGABRT"):
        open_device(ON_GPU)
    kept = {
        record["probe"]: record["outcome"]
        for record in map(json.loads, map(Path.read_text, records.iterdir()))
    }
    assert kept == {str(NORM): "passed", str(PRODUCT): "failed"}


@pytest.mark.parametrize(
    ("then", "why"),
    [("os.kill(os.getpid(), 9)", "SIGKILL"), ("pass", "status 0"), ("time.sleep(60)", "did not end within")],
)
def test_a_check_that_is_killed_stops_short_or_hangs_decides_nothing(monkeypatch, then, why):
    said = child._MARK + b'"open"\n' + child._MARK + b'["passed", ""]\n'
    monkeypatch.setattr(child, "PROGRAM", f"import os, time; os.write(1, {said}); {then}")
    monkeypatch.setattr(child, "MOST_SECONDS", 0.3 if "sleep" in then else 60)
    verdict = child.try_in_child(selection.BASIC_PROBES)[-1]
    assert verdict.outcome == "undecided" and why in verdict.detail


def test_a_gpu_that_no_other_process_can_open_is_checked_in_this_one(stand_in, records, monkeypatch):
    monkeypatch.setattr(child, "PROGRAM", "raise SystemExit('the device is busy')")
    self_check.require_passed(device.CUDADevice(), [NORM])
    assert "of the reference" in next(records.iterdir()).read_text()


@pytest.mark.gpu
def test_a_real_gpu_passes_in_a_process_of_its_own():
    if not system.has_nvidia_gpu():
        pytest.skip("needs an NVIDIA GPU, and pytest -m gpu")
    assert [each.outcome for each in child.try_in_child(selection.BASIC_PROBES)] == ["passed"] * 3


def test_only_what_is_new_is_tried(verdicts, small):
    open_device(ON_GPU)
    assert verdicts.tried == list(selection.BASIC_PROBES)
    for options, new in [
        ({}, ["product", "attention"]),  # The model is in fp16.
        ({}, []),
        ({"kv_dtype": "int4"}, ["attention"]),
        ({"quantization": "int4"}, ["product", "product", "rotation"]),  # Its head keeps 8 bits.
        ({"adapters": {"tuned": Path("tuned")}}, ["product"]),
    ]:
        restart()
        verdicts.tried.clear()
        open_device(replace(ON_GPU, **options), small)
        assert [each.label for each in verdicts.tried] == new


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("triton.__version__", "9"),
        ("torch.__version__", "9"),
        ("fleetwing.system.nvidia_driver", lambda: "9"),
        ("fleetwing.backends.cuda.self_check.source_digest", lambda: "9"),
        ("uuid", "9"),
        ("TRITON_PTXAS_PATH", "9"),
    ],
)
def test_another_card_or_build_is_checked_anew(stand_in, verdicts, monkeypatch, name, value):
    open_device(ON_GPU)
    if "." in name:
        monkeypatch.setattr(name, value)
    else:
        monkeypatch.setenv(name, value) if name.isupper() else stand_in.properties.update({name: value})
    open_device(ON_GPU)
    assert verdicts.tried == 2 * list(selection.BASIC_PROBES)


@pytest.mark.parametrize(
    "content", [b"", b"\xff{", b"[]", b'{"version": 2, "outcome": "failed", "detail": ""}']
)
def test_a_damaged_record_means_checking_again(verdicts, records, content):
    open_device(ON_GPU)
    next(records.iterdir()).write_bytes(content)
    for _ in range(2):
        restart()
        open_device(ON_GPU)
    assert len(verdicts.tried) == len(selection.BASIC_PROBES) + 1


def test_with_no_place_for_records_each_process_checks_once(verdicts, records):
    records.parent.write_text("a file")
    for _ in range(2):
        restart()
        open_device(ON_GPU), open_device(ON_GPU)
    assert verdicts.tried == 2 * list(selection.BASIC_PROBES)


def test_a_cause_that_may_pass_is_not_remembered(verdicts):
    verdicts["product"] = Verdict("undecided", "out of memory")
    with pytest.raises(ConfigError, match=r"could not finish.*out of memory.*tries again"):
        open_device(ON_GPU)
    verdicts.clear()
    assert open_device(ON_GPU).memory and verdicts.tried[3:] == [PRODUCT]


def test_deleting_the_records_clears_a_failure_and_the_check_can_be_off(verdicts, records, monkeypatch):
    verdicts["norm"] = Verdict("failed", "wrong")
    assert not open_device(EngineConfig()).memory
    verdicts.clear()
    assert not open_device(EngineConfig()).memory
    monkeypatch.setenv("FLEETWING_GPU_CHECK", "off")
    assert open_device(ON_GPU).memory
    monkeypatch.setenv("FLEETWING_GPU_CHECK", "no")
    with pytest.raises(ConfigError, match='FLEETWING_GPU_CHECK must be "on" or "off", not "no"'):
        open_device(ON_GPU)
    monkeypatch.setenv("FLEETWING_GPU_CHECK", "on")
    for record in records.iterdir():
        record.unlink()
    assert open_device(ON_GPU).memory


def test_every_way_to_the_gpu_refuses(verdicts, small, small_folder, tmp_path):
    from fleetwing.backends.split.side import Side
    from fleetwing.cli.bench import bench
    from fleetwing.measure.fit import estimate_fit
    from fleetwing.measure.quality import compare_formats

    def refused(way, *arguments, **options):
        with pytest.raises(ConfigError, match="failed its self-check"):
            way(*arguments, **options)

    verdicts["attention"] = Verdict("failed", "wrong")
    refused(open_device(ON_GPU).open, small, ON_GPU)
    refused(Side, "edge", small, ON_GPU, [])
    refused(bench, str(small_folder), device="cuda")
    refused(compare_formats, small, [[1, 2, 3]], [], None, print, "cuda")
    refused(Service([ModelOffer("lone", str(small_folder), ON_GPU)], ServerSettings()).loader.start)
    verdicts["product"] = Verdict("failed", "wrong")
    restart()
    for record in (tmp_path / "cache/gpu-checks").iterdir():
        record.unlink()
    refused(estimate_fit, str(small_folder), ON_GPU)


def test_an_adapter_that_comes_later_is_checked_then_and_its_failure_leaves_the_model(verdicts, small):
    runner = open_device(ON_GPU, small).open(small, ON_GPU)
    module = small.program.head.modules[0]
    factors = np.ones((1, small.program.hidden_size)), np.ones((small.vocab_size, 1))
    adapter = Adapter({module: LoRAFactors(*factors)}, b"")
    verdicts.tried.clear()
    verdicts["product"] = Verdict("undecided", "out of memory")
    with pytest.raises(ConfigError, match=r"adapter cannot be loaded.*could not finish, in product.*adapter"):
        runner.load_adapter(adapter)
    verdicts["product"] = Verdict("failed", "wrong")
    with pytest.raises(
        ConfigError, match=r"adapter cannot be loaded.*failed its self-check.*adapter\): wrong"
    ):
        runner.load_adapter(adapter)
    assert [each.adapter for each in verdicts.tried] == [True, True] and not runner.resources.adapters.loaded
    assert open_device(ON_GPU, small).memory


def test_a_vision_lora_is_checked_with_its_model(verdicts, tmp_path):
    open_device(ON_GPU, load_model(save_random_phi4(tmp_path)))
    assert any(each.label == "product" and each.adapter for each in verdicts.tried)


def test_a_draft_that_fails_takes_its_model_to_the_cpu(verdicts, small_folder, tmp_path):
    open_device(ON_GPU, load_model(small_folder))
    verdicts["attention"] = Verdict("failed", "wrong")
    draft = save_random_llama(
        tmp_path / "draft", tokenizer_from=small_folder, **SMALL | {"num_key_value_heads": 2}
    )
    with LLM(small_folder, max_model_len=32, speculation="draft", draft_model=draft) as llm:
        assert llm._runtime.engine.runner.settings["device"] == "cpu"


def test_a_server_plans_a_model_that_fails_in_the_hosts_memory(stand_in, verdicts, small_folder, tmp_path):
    stand_in.properties["memory"] = 4 << 30
    mixture = save_random_llama(tmp_path / "mixture", **MIXTRAL)
    save_tokenizer(mixture, "smolvlm")
    verdicts["experts"] = Verdict("failed", "wrong")
    folders = {"dense": small_folder, "mixture": mixture}
    offers = [
        ModelOffer(name, str(folder), EngineConfig(max_model_len=32)) for name, folder in folders.items()
    ]
    service = Service(offers, ServerSettings())
    service.loader._plan_all()
    assert [model.place for model in service.catalog.models] == ["gpu", "host"]


def test_an_op_with_no_probe_is_refused(small, monkeypatch):
    monkeypatch.setattr(selection.ops, "Embed", selection.ops.Input)  # No case then matches an embedding.
    with pytest.raises(ConfigError, match="no probe for the op Embed"):
        selection.probes_for(small, "none", "fp16")


def test_a_models_own_ops_and_formats_are_probed(tmp_path):
    qwen_hybrids.save(tmp_path / "hybrid", "Qwen3-Next", torch.bfloat16)
    found = selection.probes_for(load_model(tmp_path / "hybrid"), "int4", "int8")
    kinds = {"norm", "gate", "gated norm", "product", "rotation", "experts", "attention", "convolution"}
    assert {each.label for each in found} == kinds | {"recurrence", "sampling"}
    # The routers are never rounded, and the head keeps 8 bits.
    assert {each.quantization for each in found if each.label == "product"} == {"none", "int8", "int4"}
    assert len(found) == len(set(map(type, found))) + 3  # There are also two kinds of gate.

    found = selection.probes_for(load_model(save_random_smolvlm(tmp_path / "vision")), "none", "int8")
    attention = {(each.kv_dtype, each.mask) for each in found if each.label == "attention"}
    assert attention == {("int8", "causal"), ("fp16", "all")} and probes.NormProbe("layer") in found
