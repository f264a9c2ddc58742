"""Samples drawn through `LLM`, against the distribution that transformers' processors define."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support.random_models import save_random_llama
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaForCausalLM
from transformers.generation import logits_process as processors

from fleetwing import LLM, SamplingParams

VOCAB = 16
PROMPT = [3, 4, 5, 6, 7, 3]
REQUESTS, CHOICES = 200, 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_random_llama(
        tmp_path_factory.mktemp("letters"), vocab_size=VOCAB, tie_word_embeddings=False
    )
    tokenizer = Tokenizer(models.BPE({chr(ord("a") + token): token for token in range(VOCAB)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, quantization="none") as llm:
        yield llm


@pytest.fixture(scope="module")
def logits(folder):
    """transformers' own, after the prompt and after each token that may follow it."""
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([[*PROMPT, token] for token in range(VOCAB)])).logits
    return {(): rows[0, -2]} | {(token,): rows[token, -1] for token in range(VOCAB)}


def next_token_odds(logits, params, generated):
    ids = torch.tensor([PROMPT + generated])
    scores = processors.RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)(
        ids, logits[tuple(generated)][None].clone()
    )
    for token, count in Counter(generated).items():  # transformers has no such penalties.
        scores[0, token] -= params.presence_penalty + count * params.frequency_penalty
    steps = [
        params.logit_bias
        and processors.SequenceBiasLogitsProcessor({(t,): b for t, b in params.logit_bias.items()}),
        processors.TemperatureLogitsWarper(params.temperature),
        params.top_k and processors.TopKLogitsWarper(params.top_k),
        params.top_p and processors.TopPLogitsWarper(params.top_p),
        params.min_p and processors.MinPLogitsWarper(params.min_p),
    ]
    for step in filter(None, steps):
        scores = step(ids, scores)
    return scores[0].double().softmax(0).numpy()


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.25},
        {"temperature": 1.5, "repetition_penalty": 1.8, "presence_penalty": -0.5, "frequency_penalty": -1},
        {
            "temperature": 2.0,
            "top_k": 9,
            "top_p": 0.9,
            "min_p": 0.15,
            "logit_bias": {4: 3.0, 9: -2.0},
            "repetition_penalty": 1.3,
            "presence_penalty": 0.6,
            "frequency_penalty": 0.4,
        },
    ],
)
def test_pairs_of_tokens_follow_the_exact_distribution(llm, logits, fields):
    params = SamplingParams(max_tokens=2, n=CHOICES, ignore_eos=True, **fields)
    first = next_token_odds(logits, params, [])
    odds = np.stack([first[token] * next_token_odds(logits, params, [token]) for token in range(VOCAB)])

    seen = np.zeros_like(odds)
    for result in llm.generate([PROMPT] * REQUESTS, [replace(params, seed=seed) for seed in range(REQUESTS)]):
        for output in result.outputs:
            seen[tuple(output.token_ids)] += 1
    assert not seen[odds == 0].any()

    # The test is sound only where at least 5 are expected, so rarer pairs share one bin.
    expected = odds * REQUESTS * CHOICES
    bins = np.where(expected < 5, -1, np.arange(odds.size).reshape(odds.shape))
    masks = [mask for label in np.unique(bins) if expected[mask := bins == label].any()]
    assert len(masks) > 10
    assert (
        chisquare([seen[mask].sum() for mask in masks], [expected[mask].sum() for mask in masks]).pvalue
        > 0.001
    )
