"""Beams and choices through the public API and the CPU runner."""

import pytest
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams

PROMPTS = [[1, 17, 250, 9], list(range(100, 135)), [5] * 70]
# So many that hypotheses end at many lengths, which is what the length penalty and early stopping act on.
STOP_IDS = [2, *range(3, 300, 15)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol_folder):
    path = tmp_path_factory.mktemp("beams")
    save_random_llama(path, tokenizer_from=smol_folder, tie_word_embeddings=False)
    return path


@pytest.fixture(scope="module")
def oracle(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def search(prompt, width, **options):
        rows = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            do_sample=False,
            num_beams=width,
            num_return_sequences=width,
            eos_token_id=STOP_IDS,
            pad_token_id=2,
            **options,
        )
        answers = [row[len(prompt) :] for row in rows.tolist()]
        ends = [next((i + 1 for i, token in enumerate(row) if token in STOP_IDS), None) for row in answers]
        return [row[:end] for row, end in zip(answers, ends, strict=True)]

    return search


def beams(width, **fields):
    return SamplingParams(beam_width=width, n=width, max_tokens=16, stop_token_ids=STOP_IDS, **fields)


def tokens(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("width", [2, 4])
def test_beam_search_returns_the_sequences_of_transformers(folder, oracle, width, length_penalty):
    with LLM(folder, quantization="none", threads=1) as llm:
        ours = tokens(llm.generate(PROMPTS, beams(width, length_penalty=length_penalty, min_tokens=3)))
    options = {"length_penalty": length_penalty, "max_new_tokens": 16, "min_new_tokens": 3}
    assert ours == [oracle(prompt, width, **options) for prompt in PROMPTS]


@pytest.mark.parametrize(
    "params", [beams(4, logprobs=2), SamplingParams(n=8, temperature=1.0, seed=0, max_tokens=16, logprobs=2)]
)
def test_pressure_changes_no_bit(folder, params):
    outputs = []
    for options in ({}, {"kv_cache_tokens": 128}, {"max_step_tokens": 1}):
        with LLM(folder, threads=1, **options) as llm:
            outputs.append([result.outputs for result in llm.generate(PROMPTS, params)])
            assert bool(llm.cache_stats().preemptions) == ("kv_cache_tokens" in options)
    assert outputs[0] == outputs[1] == outputs[2]


def test_eight_choices_prefill_once_and_hold_under_half_as_many_blocks_again(folder):
    def most_blocks(n):
        with LLM(folder, threads=1) as llm:
            held, engine = [], llm._runtime.engine

            def counting(batch):
                held.append(llm.cache_stats().held_blocks)
                return engine.runner.step(batch)

            params = SamplingParams(n=n, temperature=1.0, seed=0, max_tokens=32, ignore_eos=True)
            with engine.steps_through(counting):
                llm.generate([[index % 300 for index in range(1000)]], params)
            assert llm.profile()["prefill"]["computed_tokens"] == 1000
            return max(held)

    assert (most_blocks(1), most_blocks(8)) == (33, 31 + 8 * 2)
