import math

import numpy as np
import pytest
import torch
from models import qwen_hybrids
from models.checkpoints import save_t5
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.errors import ConfigError
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.measure import quality
from fleetwing.measure.quality import NumberFormat, compare_formats, cut_chunks
from fleetwing.models import load_model
from fleetwing.sources.huggingface import HuggingFaceSource

TEXT = " ".join(f"Line {number} of the text." for number in range(200))


def test_chunks_are_whole_and_follow_each_other(tiny_folder):
    tokenizer = Tokenizer(HuggingFaceSource(tiny_folder))
    ids = tokenizer.encode(TEXT)
    assert cut_chunks(TEXT, tokenizer, 50, 2) == [ids[:50], ids[50:100]]
    assert len(cut_chunks(TEXT, tokenizer, 50, 10**6)) == len(ids) // 50
    assert cut_chunks(TEXT, tokenizer, len(ids), 1) == [ids]
    assert cut_chunks(TEXT, tokenizer, len(ids) + 1, 1) == []


def test_reading_only_the_start_of_a_text_of_long_tokens_changes_none(tiny_folder):
    tokenizer, text = Tokenizer(HuggingFaceSource(tiny_folder)), " international responsibilities" * 500
    assert cut_chunks(text, tokenizer, 100, 1) == [tokenizer.encode(text)[:100]]


def test_a_bos_replaces_the_first_token_of_every_chunk(tiny_folder, tmp_path):
    from tokenizers import Tokenizer as Inner
    from tokenizers.processors import TemplateProcessing

    inner = Inner.from_file(str(tiny_folder / "tokenizer.json"))
    ids = inner.encode(TEXT).ids
    inner.post_processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    assert cut_chunks(TEXT, Tokenizer(HuggingFaceSource(tmp_path)), 10, 2) == [
        [1, *ids[:9]],
        [1, *ids[10:19]],
    ]


@pytest.mark.parametrize("chunk_tokens", [5, 600])
def test_the_figures_agree_with_those_of_the_public_api(tiny_folder, tmp_path, chunk_tokens):
    """With 20 tokens in all, `prompt_logprobs` lists the whole distribution."""
    folder = save_random_llama(tmp_path, tokenizer_from=tiny_folder, vocab_size=20)
    chunks = np.random.default_rng(0).integers(3, 20, (2, chunk_tokens)).tolist()
    first = chunk_tokens // 2 + 1

    def scored(quantization, kv_dtype):
        with LLM(folder, quantization=quantization, kv_dtype=kv_dtype) as llm:
            results = llm.generate(chunks, SamplingParams(max_tokens=1, prompt_logprobs=20))
        rows = [row for result in results for row in result.prompt_top_logprobs[first:]]
        own = [logprob for result in results for logprob in result.prompt_logprobs[first:]]
        return np.array([[row[token] for token in range(20)] for row in rows]), math.exp(-np.mean(own))

    (exact, exact_perplexity), (rough, rough_perplexity) = scored("none", "fp16"), scored("int4", "int8")
    formats = [NumberFormat("int4", "int8"), quality.REFERENCE]
    reference, result = compare_formats(load_model(folder), chunks, formats, None, lambda: None)
    assert len(exact) == 2 * quality.scored_per_chunk(chunk_tokens)
    assert (reference.mean_kl, reference.same_top_token) == (0, 1)
    assert reference.perplexity == pytest.approx(exact_perplexity, rel=1e-4)
    assert result.perplexity == pytest.approx(rough_perplexity, rel=1e-4)
    assert result.mean_kl == pytest.approx((np.exp(exact) * (exact - rough)).sum(axis=1).mean(), rel=1e-3)
    assert result.same_top_token == (exact.argmax(axis=1) == rough.argmax(axis=1)).mean()


def test_t5_answers_the_first_half_of_a_chunk_with_the_second(tmp_path, target):
    oracle, half = save_t5(tmp_path), target.sized(300, 6)
    chunk = np.random.default_rng(0).integers(3, 256, 2 * half).tolist()
    source, answer = torch.tensor([[*chunk[2 : half + 1], 1]]), torch.tensor([chunk[half + 1 :]])
    formats, device = [NumberFormat("none", "int8")], target.device
    reference, rough = compare_formats(load_model(tmp_path), [chunk], formats, None, lambda: None, device)
    loss = oracle(input_ids=source, labels=answer).loss.item()
    assert math.log(reference.perplexity) == pytest.approx(loss, abs=0.005)
    assert 0 < rough.mean_kl < 0.01


def test_a_recurrent_state_lasts_through_a_chunk_and_not_into_the_next(tmp_path):
    oracle, chunks = qwen_hybrids.save(tmp_path), np.random.default_rng(0).integers(3, 256, (2, 80))
    labels = torch.tensor(chunks).masked_fill(torch.arange(80) <= 40, -100)
    formats = [NumberFormat("int8", "int8")]
    reference, rough = compare_formats(load_model(tmp_path), chunks.tolist(), formats, 1, lambda: None)
    loss = oracle(input_ids=torch.tensor(chunks), labels=labels).loss.item()
    assert math.log(reference.perplexity) == pytest.approx(loss, abs=0.002)
    assert 0 < rough.mean_kl < 0.02


def test_formats_that_do_not_fit_together_are_refused_before_loading(tiny_folder, monkeypatch):
    monkeypatch.setattr(quality, "available_memory", lambda: 1000)
    with pytest.raises(ConfigError, match="compare fewer"):
        compare_formats(load_model(tiny_folder), [[1, 2, 3, 4]], [], None, lambda: None)
