"""Models with recurrent layers come back from llama.cpp's converter and quantizers."""

import functools
import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from backends.running import cpu_runner, log_softmax, logits_of, random_ids
from gguf_files.making import name_the_tokenizer, quantize, rewrite
from gguf_files.test_quantized import MOST_KL
from models import mamba_hybrids, qwen_hybrids
from models.checkpoints import differences, edit_config
from models.oracle import TOLERANCE
from safetensors.numpy import load_file
from speculation.hybrids import MTPOracle
from speculation.test_eagle import candidates  # noqa: F401
from support.random_adapters import save_peft_adapter
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model, trace_model
from fleetwing.sources.gguf.header import read_header
from fleetwing.sources.gguf.source import GGUFSource

# With 2 key heads and 4 value heads, the two orders of heads would be each other's inverse.
QWEN = {"linear_num_value_heads": 6}
VARIANTS = {name: (name, QWEN) for name in qwen_hybrids.VARIANTS}
VARIANTS |= {name: (name, {}) for name in mamba_hybrids.VARIANTS}
VARIANTS["Granite 4, only attention"] = (
    "Granite 4",
    {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
)


def as_published(folder):
    """The converter knows Granite's layers by their older names, and expects Qwen to name an MTP head."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        older = ["attention" if "full" in kind else "mamba" for kind in config["layer_types"]]
        edit_config(folder, layer_types=older)
    elif "qwen" in config["model_type"]:
        edit_config(folder, mtp_num_hidden_layers=1)
    save_tokenizer(folder, "qwen_vl")
    name_the_tokenizer(folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, convert):
    """Gives a variant's folder, oracle and file."""

    @functools.cache
    def make(name, *options, **changes):
        folder, (variant, settings) = tmp_path_factory.mktemp("hybrid"), VARIANTS[name]
        family = qwen_hybrids if "Qwen" in name else mamba_hybrids
        oracle = family.save(folder, variant, **settings | {"vocab_size": VOCAB_SIZE} | changes)
        as_published(folder)
        file = convert(folder, folder / "files/model.gguf", *options, type="f32")
        return SimpleNamespace(folder=folder, oracle=oracle, file=file)

    return make


def logprobs(path, runner=cpu_runner):
    model = load_model(path)
    return log_softmax(logits_of(runner(model), random_ids(model, 40)))


def assert_same_model(path, other):
    assert np.abs(logprobs(path) - logprobs(other)).max() < 1e-3


def with_settings(file, target, changes, **options):
    """A copy with other values for keys under the architecture's name."""
    architecture = read_header(file).metadata["general.architecture"]
    return rewrite(file, target, metadata={f"{architecture}.{k}": v for k, v in changes.items()}, **options)


def stored(file):
    return {each.name: each.data for each in gguf.GGUFReader(file).tensors}


def without(*parts):
    return lambda name, values: None if any(part in name for part in parts) else (name, values)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_family(tmp_path, converted, name):
    made = converted(name)
    assert max(differences(made.file, made.oracle)) < TOLERANCE
    assert_same_model(made.file, made.folder)
    header = read_header(made.file)._replace(path=tmp_path / "absent.gguf")
    remote = GGUFSource(tmp_path, "absent.gguf", ["absent.gguf"], lambda _: header, False)
    assert len(trace_model(remote, from_config=True).program.ops) == len(load_model(made.file).program.ops)


def test_the_converters_fused_tensors(converted):
    made = converted("Qwen3.5, experts", "--fuse-qkv", "--fuse-gate-up-exps")
    assert {"blk.1.attn_qkv.weight", "blk.0.ffn_gate_up_exps.weight"} < read_header(made.file).tensors.keys()
    assert_same_model(made.file, made.folder)


def with_projections_apart(file, target, **options):
    """Qwen3.5 as earlier converters wrote it, and as today's writes its models with experts."""
    added = {}
    for name, values in stored(file).items():
        if "attn_qkv_gate" in name:
            parts = zip(("attn_qkv", "attn_gate"), np.split(values, [-6 * 16]), strict=True)
            added |= {name.replace("attn_qkv_gate", part): rows for part, rows in parts}
        elif "ssm_beta_alpha" in name:
            parts = zip(("ssm_beta", "ssm_alpha"), np.split(values, 2), strict=True)
            added |= {name.replace("ssm_beta_alpha", part): rows for part, rows in parts}
    assert len(added) == 8
    changes = {"attention.recurrent_layers": None, "full_attention_interval": 2}
    return with_settings(
        file, target, changes, tensors=without("qkv_gate", "beta_alpha"), added=added, **options
    )


def test_an_earlier_qwen3_5(tmp_path, converted):
    made = converted("Qwen3.5")
    assert_same_model(with_projections_apart(made.file, tmp_path / "early.gguf"), made.folder)


def test_an_early_qwen3_next_has_the_folders_projection(tmp_path, converted):
    made = converted("Qwen3-Next")
    weights = load_file(made.folder / "model.safetensors")
    added = {
        f"blk.{n}.ssm_in.weight": weights[f"model.layers.{n}.linear_attn.in_proj_qkvz.weight"] for n in (0, 2)
    }
    early = rewrite(made.file, tmp_path / "early.gguf", tensors=without("attn_qkv", "attn_gate"), added=added)
    assert_same_model(early, made.folder)


def test_a_dense_nemotron_as_it_is_published(tmp_path, converted):
    made = converted("Nemotron-H")
    metadata = {
        key.replace("nemotron_h_moe.", "nemotron_h."): value
        for key, value in read_header(made.file).metadata.items()
        if key.startswith("nemotron_h") and "expert" not in key
    }
    metadata |= {"general.architecture": "nemotron_h", "nemotron_h.feed_forward_length": [0, 128, 0, 0, 128]}
    assert_same_model(rewrite(made.file, tmp_path / "dense.gguf", metadata=metadata), made.folder)


def test_llama_quantize_drops_leading_axes_of_1(tmp_path, converted):
    def squeezed(name, values):
        return name, values[0] if len(values) == 1 else values

    for made in map(converted, ("Qwen3-Next", "Granite 4")):
        assert_same_model(rewrite(made.file, tmp_path / "model.gguf", tensors=squeezed), made.folder)


ATTENTION = "q_proj k_proj v_proj "


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("Qwen3.5", ATTENTION + "in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"),
        ("Qwen3-Next", ATTENTION + "in_proj_qkvz in_proj_ba out_proj"),
        ("LFM2", ATTENTION + "in_proj out_proj w1"),
        ("Granite 4", "v_proj o_proj in_proj input_linear output_linear"),
        ("Nemotron-H", ATTENTION + "in_proj up_proj"),
    ],
    ids=lambda value: "" if "proj" in value else value,
)
def test_an_adapter_in_either_format_fits_a_model_in_either(tmp_path, converted, convert, name, modules):
    made, peft = converted(name), tmp_path / "peft"
    oracle = save_peft_adapter(made.folder, peft, spread=0.03, target_modules=modules.split())
    pairs = [(made.file, peft)]
    if name != "Qwen3-Next":  # The converter cannot sort the rows of an adapter's in_proj_qkvz.
        adapter = convert.adapter(peft, made.folder, tmp_path / "lora.gguf")
        pairs += [(made.file, adapter), (made.folder, adapter)]
    for model, lora in pairs:
        assert max(differences(model, oracle, lora)) < TOLERANCE
    assert min(differences(made.file, oracle)) > 5 * TOLERANCE


def test_an_adapter_whose_order_of_rows_is_unknown_is_refused(tmp_path, converted, convert):
    made, peft = converted("Granite 4"), tmp_path / "peft"
    oracle = save_peft_adapter(made.folder, peft, spread=0.03, target_modules=["q_proj", "k_proj"])
    with pytest.raises(ModelError, match="either of two orders"):
        differences(made.file, oracle, convert.adapter(peft, made.folder, tmp_path / "lora.gguf"))
    assert max(differences(made.file, oracle, peft)) < TOLERANCE


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3-Next", "Nemotron-H, latent experts"])
def test_a_files_mtp_head_drafts(tmp_path, convert, candidates, name):  # noqa: F811
    oracle = MTPOracle(tmp_path, name, vocab_size=VOCAB_SIZE)
    as_published(tmp_path)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    file = convert(tmp_path, tmp_path / "files/model.gguf", type="f32")
    with LLM(file, speculation="mtp", draft_top_k=2, draft_steps=2, threads=1) as llm:
        llm.generate(["Once upon a time"], SamplingParams(max_tokens=4, ignore_eos=True))
    assert {len(path) for _, path, _ in candidates} == {0, 1}
    for known, path, found in candidates:
        expected = oracle.logprobs(known, path).tolist()
        assert found == [(token, pytest.approx(expected[token], abs=TOLERANCE)) for token, _ in found]
    with pytest.raises(ModelError, match="holds only a multi-token-prediction head"):
        load_model(convert(tmp_path, tmp_path / "files/mtp-model.gguf", "--mtp"))


def mixed_types(name):
    """Neighbours in one product differ wherever a file can have them differ, but in the experts."""
    kind = name.split(".")[-2]
    if kind in ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "conv", "ssm_norm"):
        return None
    return "Q5_0" if kind in ("attn_qkv", "attn_v", "ffn_gate", "ffn_gate_shexp", "ssm_alpha") else "Q8_0"


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "Granite 4, only attention"])
def test_quantized_tensors_keep_their_types(tmp_path, converted, caplog, name):
    """Every expert is chosen, so that rounding cannot change which are."""

    def rounded(name, values):
        if not (type := values.ndim > 1 and name.endswith(".weight") and mixed_types(name)):
            return name, values
        return name, gguf.dequantize(quantize(values, type), gguf.GGMLQuantizationType[type])

    whole = converted(name).file
    changes = {"expert_used_count": 6} if "expert" in name or "Next" in name else {}
    model = load_model(with_settings(whole, tmp_path / "model.gguf", changes, types=mixed_types))
    runner = cpu_runner(model, quantization="auto")
    wide = [
        tensor
        for names, slot in runner.layout.matrices.items()
        for tensor in names
        if slot.format.name not in ("Q5_0", "Q8_0")
    ]
    small = ("gate.weight", "router.weight", "in_proj_a.weight", "in_proj_b.weight")
    assert all(tensor.endswith(small) and model.checkpoint.tensors[tensor].shape[0] <= 6 for tensor in wide)
    assert "int8" not in caplog.text
    expected = logprobs(
        with_settings(whole, tmp_path / "plain.gguf", changes, tensors=rounded), ReferenceRunner
    )
    found = log_softmax(logits_of(runner, random_ids(model, 40)))
    assert np.abs(logprobs(tmp_path / "model.gguf", ReferenceRunner) - expected).max() < 1e-4
    # A random DeltaNet magnifies the rounding of activations: llama.cpp too loses up to 0.007 on these.
    assert (np.exp(expected) * (expected - found)).sum(axis=1).mean() < MOST_KL * (3 if "Qwen" in name else 1)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Qwen3.5", {"ssm.group_count": 4}, "does not fit the 6 heads"),
        ("Qwen3.5", {"ssm.inner_size": 100}, "does not fit the 6 heads"),
        ("Qwen3.5", {"nextn_predict_layers": 5}, r"less than block_count \(5\)"),
        ("Qwen3.5", {"attention.recurrent_layers": [True]}, "true or false for each of 5 layers"),
        ("Qwen3.5", {"attention.causal": False}, "writes no text"),
        ("Qwen3-Next", {"ssm.state_size": 1 << 30}, "do not fit the sizes under ssm"),
        ("LFM2", {"attention.sliding_window": 30}, "attends to the whole context"),
        ("LFM2", {"attention.head_count_kv": [1, 2, 0]}, "the same for each layer with attention"),
        ("LFM2, experts", {"expert_gating_func": 1}, "router has sigmoids"),
        ("Granite 4", {"attention.head_count_kv": [0, 0, 0]}, "the same for each layer with attention"),
        ("Granite 4", {"rope.dimension_count": 8}, "the size of a head, 16"),
        ("Nemotron-H, experts", {"expert_group_count": 2}, "not among groups"),
        ("Nemotron-H, experts", {"expert_used_count": [0, 2, 0, 0, 3]}, "expert_used_count = .0, 2"),
    ],
)
def test_what_we_would_run_wrongly_is_refused(tmp_path, converted, name, changes, message):
    with pytest.raises(ModelError, match=message):
        load_model(with_settings(converted(name).file, tmp_path / "model.gguf", changes))


def test_a_state_that_would_grow_is_refused(tmp_path, converted):
    def negated(name, values):
        return name, -values if name == "blk.2.ssm_a" else values

    with pytest.raises(ModelError, match=r"blk\.2\.ssm_a has values above 0"):
        cpu_runner(load_model(rewrite(converted("Granite 4").file, tmp_path / "model.gguf", tensors=negated)))
