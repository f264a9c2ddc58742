"""T5 through `LLM`: Flan-T5 beside `transformers`, and every feature on a small random one."""

from dataclasses import replace

import pytest
import torch
import transformers
from models.checkpoints import save_t5, slide_t5
from models.oracle import TOLERANCE, load_oracle
from support.answers import outputs_of, start
from support.random_adapters import save_peft_adapter
from tokenizers import Tokenizer, decoders, models

from fleetwing import LLM, SamplingParams
from fleetwing.sources import open_source

FLAN = "google/flan-t5-small"
TASKS = [
    "translate English to German: The house is wonderful, and the house is large.",
    "Write a sentence about the harbour and the boats.",
]
REVIEW = "Review: I {} this film. Is the review positive or negative?"


@pytest.fixture(scope="module")
def flan():
    with LLM(FLAN, quantization="none", threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle():
    folder = open_source(FLAN).path
    model = load_oracle(folder, transformers.T5ForConditionalGeneration)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.inference_mode()
def logprobs_of(model, source, answer):
    logits = model(input_ids=torch.tensor([source]), labels=torch.tensor([answer])).logits[0]
    return logits.log_softmax(-1)[range(len(answer)), answer].tolist()


@pytest.mark.parametrize("beams, penalty", [(1, 1.0), (1, 1.8), (3, 1.0)])
def test_flan_answers_as_in_transformers(flan, oracle, beams, penalty):
    model, tokenizer = oracle
    params = SamplingParams(max_tokens=16, logprobs=0, beam_width=beams, n=beams, repetition_penalty=penalty)
    for task, result in zip(TASKS, flan.generate(TASKS, params), strict=True):
        source = tokenizer(task).input_ids
        options = {"num_beams": beams, "num_return_sequences": beams, "repetition_penalty": penalty}
        expected = model.generate(torch.tensor([source]), max_new_tokens=16, **options).tolist()
        assert result.prompt_token_ids == source
        for output, (_, *ids) in zip(result.outputs, expected, strict=True):
            assert output.token_ids == ids[: ids.index(1) + 1 if 1 in ids else None]
            assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
        best = result.outputs[0]
        assert best.logprobs == pytest.approx(logprobs_of(model, source, best.token_ids), abs=TOLERANCE)


def test_a_chat_is_its_contents_and_a_stream_stops_where_told(flan):
    order, _, sentence = TASKS[0].partition(": ")
    chat = [{"role": "system", "content": f"{order}:"}, {"role": "user", "content": sentence}]
    [plain], [chatted] = flan.generate(TASKS[0]), flan.chat(chat)
    assert (chatted.prompt_token_ids, chatted.outputs) == (plain.prompt_token_ids, plain.outputs)
    streamed = "".join(delta.text for delta in flan.stream(TASKS[0], SamplingParams(stop=" ist")))
    assert streamed == plain.outputs[0].text.partition(" ist")[0] == "Das Haus"


@pytest.mark.parametrize("constraint", [{"choice": ["positive", "negative"]}, {"regex": "[a-z]{3,9}"}])
def test_a_constraint_leaves_the_model_its_usual_tokens(flan, constraint):
    results = flan.generate([REVIEW.format("loved"), REVIEW.format("hated")], SamplingParams(**constraint))
    assert [result.outputs[0].text for result in results] == ["positive", "negative"]


def test_a_schema_binds_unless_the_vocabulary_cannot_write_it(flan):
    digits = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    params = [SamplingParams(json_schema=schema) for schema in (digits, {"type": "object"})]
    listed, braced = flan.generate(TASKS, params)
    assert listed.outputs[0].text in {f"[{a}, {b}]" for a in "12" for b in "12"}
    assert braced.error == "json_schema cannot be enforced: This model's vocabulary has no token with '{'"


def test_what_has_no_meaning_is_refused(flan):
    assert "no prompt_logprobs" in flan.generate("Hi", SamplingParams(prompt_logprobs=0))[0].error
    [continued] = flan.chat([{"role": "assistant", "content": "Hi"}], continue_final_message=True)
    assert "needs messages that are its input" in continued.error


def test_a_final_message_starts_the_answer_and_is_scored(flan, oracle):
    model, tokenizer = oracle
    source, begun = tokenizer(TASKS[0]).input_ids, tokenizer("Das Gebäude ist").input_ids[:-1]
    chat = [{"role": "user", "content": TASKS[0]}, {"role": "assistant", "content": "Das Gebäude ist"}]
    [result] = flan.chat(chat, SamplingParams(max_tokens=5, prompt_logprobs=1), continue_final_message=True)
    start = torch.tensor([[0, *begun]])
    [expected] = model.generate(torch.tensor([source]), decoder_input_ids=start, max_new_tokens=5).tolist()
    assert [0, *begun, *result.outputs[0].token_ids] == expected
    assert "Das Gebäude ist" + result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert result.prompt_token_ids == source + begun
    assert result.prompt_logprobs[: len(source)] == [None] * len(source)
    scores = result.prompt_logprobs[len(source) :]
    assert scores == pytest.approx(logprobs_of(model, source, begun), abs=TOLERANCE)


SOURCE = [2 + index * 7 % 250 for index in range(70)]
GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=1.0, seed=1)
PROMPTS = [SOURCE, SOURCE[:69], SOURCE[:3], SOURCE[5:37], SOURCE, SOURCE[::-1]]
PARAMS = [
    *(GREEDY, SAMPLED, replace(SAMPLED, n=3), replace(GREEDY, beam_width=3, max_tokens=10)),
    replace(SAMPLED, adapter="tuned"),
    replace(GREEDY, logit_bias={20: 50.0, 21: 50.0}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_t5(folder := tmp_path_factory.mktemp("t5"))
    tokenizer = Tokenizer(models.WordLevel({f"▁{id}": id for id in range(256)}, "▁0"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    return save_peft_adapter(folder, folder / "adapter", spread=0.03, target_modules=["q", "k", "v", "wo"])


@pytest.fixture(scope="module")
def alone(folder, tuned):
    with start(folder, prefix_caching=False) as llm:
        return outputs_of([llm.generate(*request)[0] for request in zip(PROMPTS, PARAMS, strict=True)])


def test_an_adapter_reaches_the_encoder_though_the_plain_output_is_cached(folder, tuned):
    with start(folder, quantization="none") as llm:
        llm.generate(SOURCE, GREEDY)
        [[output]] = outputs_of(llm.generate(SOURCE, PARAMS[4]))
    assert output.logprobs == pytest.approx(logprobs_of(tuned, SOURCE, output.token_ids), abs=TOLERANCE)


@pytest.mark.parametrize("step_tokens", [9, 512])
def test_batches_and_chunks_change_nothing_and_only_whole_inputs_are_reused(folder, alone, step_tokens):
    with start(folder, max_step_tokens=step_tokens) as llm:
        first, again = llm.generate(PROMPTS, PARAMS), llm.generate(PROMPTS, PARAMS)
        assert "multimodal" not in llm.profile()
    assert outputs_of(first) == outputs_of(again) == alone
    assert [result.num_cached_tokens for result in first] == [0] * len(PROMPTS)
    assert [result.num_cached_tokens for result in again] == list(map(len, PROMPTS))


def test_a_source_that_is_only_partly_on_disk_does_not_count_as_cached(folder, alone, tmp_path):
    for _ in range(2):
        with start(folder, kv_cache_dir=tmp_path) as llm:
            [result] = llm.generate(SOURCE, replace(GREEDY, max_tokens=2))
    assert result.outputs[0].logprobs == alone[0][0].logprobs[:2]
    assert (result.num_cached_tokens, result.metrics.reused_blocks) == (0, 2)


def test_preemption_changes_nothing(folder, alone):
    with start(folder, kv_cache_tokens=192) as llm:
        assert outputs_of(llm.generate(PROMPTS, PARAMS)) == alone
        assert llm.cache_stats().preemptions


def test_guesses_are_accepted_and_change_nothing(folder, alone):
    with start(folder, speculation="lookup", draft_top_k=2, draft_steps=3, draft_tree_size=6) as llm:
        assert outputs_of(results := llm.generate(PROMPTS, PARAMS)) == alone
    assert results[-1].metrics.tokens_per_step > 1.5


def test_a_long_answer_holds_its_source_and_its_window(folder, tuned):
    source, params = SOURCE * 2, replace(SAMPLED, max_tokens=200)
    options = {"quantization": "none", "attention_window": 40, "sink_tokens": 3}
    with start(folder, **options) as llm:
        [result], [again] = llm.generate(source, params), llm.generate(source, params)
        held, engine = [], llm._runtime.engine

        def step(step):
            held.append(llm.cache_stats().held_blocks)
            return engine.runner.step(step)

        with engine.steps_through(step):
            llm.generate(source, params)
    [output] = result.outputs
    oracle = slide_t5(load_oracle(folder, transformers.T5ForConditionalGeneration), [40], 3)
    assert output.logprobs == pytest.approx(logprobs_of(oracle, source, output.token_ids), abs=TOLERANCE)
    assert (again.outputs, again.num_cached_tokens) == (result.outputs, len(source))
    assert max(held) == 5 + 3  # of 11 without a window


def test_beams_share_a_pinned_source(folder, tuned):
    source = SOURCE * 4
    with start(folder) as llm, llm.pin_prefix(source) as pin:
        [result] = llm.generate(source, replace(GREEDY, beam_width=4, max_tokens=2))
        assert result.num_cached_tokens == pin.num_tokens == len(source)
    assert result.metrics.allocated_blocks <= 5 < result.metrics.reused_blocks
