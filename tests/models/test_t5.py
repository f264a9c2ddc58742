"""T5's encoder, source and decoder give the numbers of `transformers`, on random models and on Flan-T5."""

from itertools import permutations

import numpy as np
import pytest
import torch
import transformers
from backends.running import assert_same_bits, chunks, cpu_runner, log_softmax, random_ids, scattered_table
from models.checkpoints import edit_config, save_t5, slide_t5
from models.oracle import TOLERANCE, load_oracle
from safetensors.numpy import load_file, save_file
from support.random_adapters import save_peft_adapter
from support.random_models import save_random_llama
from tokenizers import Tokenizer

from fleetwing import ModelError
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import NO_ADAPTER, OverlayRows, SampleRequest, Step
from fleetwing.loader import load_draft
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter
from fleetwing.models.media import EncoderInput
from fleetwing.sources import open_source

FLAN = {"own_head": True, "tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}
VARIANTS = {
    "original": {},
    "v1.1": FLAN | {"num_decoder_layers": 3},
    "few buckets": {"relative_attention_num_buckets": 10, "relative_attention_max_distance": 20},
    "gated SiLU": {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.05},
}
NEWER_KEYS = ["scale_decoder_outputs", "dense_act_fn", "is_gated_act", "tie_word_embeddings"]


def answer_logits(runner, source, answer, sizes=(29, 1), adapter=NO_ADAPTER):
    """`answer` begins with the start token. Chunks run across the end of the source."""
    encoded, ids = runner.encode(EncoderInput(token_ids=source), adapter), source + answer
    table = scattered_table(len(ids))
    runner.store.allocate([len(table)] * len(runner.store.groups))
    tables = [[table]] * len(runner.store.groups)
    logits = []
    for chunk, context in chunks(ids, sizes):
        overlaid = encoded[context - len(chunk) : context]
        samples = [SampleRequest(row, logprobs=0) for row in range(len(overlaid), len(chunk))]
        step = Step(
            chunk, [0, len(chunk)], [context], tables, samples, [adapter], source_lengths=[len(source)]
        )
        if len(overlaid):
            step.overlay = OverlayRows(np.arange(len(overlaid), dtype=np.int32), overlaid)
        logits += list(runner.logits(step))
    return np.array(logits)


@torch.inference_mode()
def oracle_logprobs(oracle, source, answer):
    output = oracle(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([answer]))
    return output.logits[0].log_softmax(-1).numpy()


def differences(folder, oracle, adapter=None, target=None, windows=()):
    """On the reference, and on the target or else the CPU. Source and answer reach beyond the last bucket."""
    model = load_model(folder, *windows)
    length = target.sized(140, 22) if target else 140
    source, answer = random_ids(model, length + 10), random_ids(model, length, seed=1)
    expected, found = oracle_logprobs(oracle, source, answer), []
    for runner in ReferenceRunner(model), (target.open if target else cpu_runner)(model):
        slot = runner.load_adapter(read_adapter(adapter, model)) if adapter else NO_ADAPTER
        found.append(
            np.abs(log_softmax(answer_logits(runner, source, answer, adapter=slot)) - expected).max()
        )
    return found


@pytest.mark.interpreted({"variant": "few buckets"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_random_models_match(tmp_path, target, variant):
    assert max(differences(tmp_path, save_t5(tmp_path, **VARIANTS[variant]), target=target)) < TOLERANCE


@pytest.mark.interpreted({"sinks": 3})
@pytest.mark.parametrize(("windows", "sinks"), [([16], 0), ([9, 0], 3), ([50, 100], 40)])
def test_a_window_slides_over_the_answer_and_leaves_the_source_whole(tmp_path, target, windows, sinks):
    oracle = slide_t5(save_t5(tmp_path, **VARIANTS["v1.1"]), windows, sinks)
    assert max(differences(tmp_path, oracle, target=target, windows=(windows, sinks))) < TOLERANCE
    assert min(differences(tmp_path, oracle, windows=([windows[0] + 1, *windows[1:]], sinks))) > 5 * TOLERANCE


def test_a_window_passes_whole_blocks_behind_its_sinks(tmp_path, target):
    """The sinks lie across the edge of a span, or in the interpreter of a block."""
    oracle, model = slide_t5(save_t5(tmp_path), [20], 9), load_model(tmp_path, [20], 9)
    source, answer = random_ids(model, target.sized(252, 28)), random_ids(model, 95, seed=1)
    found = log_softmax(answer_logits(target.open(model), source, answer))
    assert np.abs(found - oracle_logprobs(oracle, source, answer)).max() < TOLERANCE


@pytest.mark.parametrize(("variant", "older"), [("original", {}), ("v1.1", {"tie_word_embeddings": False})])
def test_the_older_spelling_of_tying_and_scaling(tmp_path, variant, older):
    save_t5(tmp_path, **VARIANTS[variant])
    expected = load_model(tmp_path).program
    edit_config(tmp_path, remove=NEWER_KEYS, **older)
    assert load_model(tmp_path).program == expected


@pytest.mark.parametrize(
    "mistake",
    [{"scale_decoder_outputs": False}, {"relative_attention_max_distance": 120}, {"dense_act_fn": "gelu"}],
)
def test_these_models_would_show_a_small_mistake(tmp_path, mistake):
    oracle = save_t5(tmp_path)
    edit_config(tmp_path, **mistake)
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE


def test_the_embedding_may_have_any_of_its_names(tmp_path):
    oracle, file = save_t5(tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(file)
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    tensors["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = np.ones((32, 3), "f")
    save_file(tensors, file)
    assert max(differences(tmp_path, oracle)) < TOLERANCE


def test_an_adapter_reaches_the_encoder_the_source_and_the_decoder(tmp_path):
    save_t5(tmp_path, **FLAN)
    layers = ["q", "k", "v", "o", "wi_0", "wi_1", "wo"]
    oracle = save_peft_adapter(tmp_path, tmp_path / "adapter", spread=0.03, target_modules=layers)
    assert max(differences(tmp_path, oracle, tmp_path / "adapter")) < TOLERANCE
    assert min(differences(tmp_path, oracle)) > 10 * TOLERANCE


def test_chunks_and_threads_change_no_bit(tmp_path):
    save_t5(tmp_path, **FLAN)
    model = load_model(tmp_path)
    source, answer = random_ids(model, 45), random_ids(model, 30, seed=1)
    whole = answer_logits(cpu_runner(model, quantization="int8", threads=1), source, answer, [75])
    assert_same_bits(answer_logits(cpu_runner(model, quantization="int8"), source, answer, [7, 1]), whole)


def test_what_does_not_fit_is_refused(tmp_path):
    save_t5(tmp_path)
    for change, named in [
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"relative_attention_max_distance": 16}, "relative_attention_max_distance = 16"),
        ({"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
    ]:
        edit_config(tmp_path, **change)
        with pytest.raises(ModelError, match=named):
            load_model(tmp_path)


def test_it_neither_takes_a_draft_nor_is_one(tmp_path):
    save_t5(tmp_path / "t5")
    llama = save_random_llama(tmp_path / "llama")
    for folder in tmp_path / "t5", llama:
        (folder / "tokenizer.json").write_text("{}")
    for draft, base in permutations([tmp_path / "t5", llama]):
        with pytest.raises(ModelError, match=r"as the draft: .*encoder-decoder model"):
            load_draft(draft, load_model(base))


def test_flan_t5_small_matches():
    folder = open_source("google/flan-t5-small").path
    model, encode = load_model(folder), Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    source = encode("Translate to German: " + "The house is wonderful, and the garden is large. " * 14).ids
    answer = [*model.sequence_format.separator, *encode("Das Haus ist schön, und der Garten ist groß.").ids]
    expected = oracle_logprobs(load_oracle(folder, transformers.T5ForConditionalGeneration), source, answer)
    found = log_softmax(answer_logits(cpu_runner(model), source, answer))
    assert np.abs(found - expected).max() < TOLERANCE
