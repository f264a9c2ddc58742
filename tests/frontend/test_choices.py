import itertools
from dataclasses import replace

import pytest

from fleetwing import RequestError, SamplingParams

SAMPLED = SamplingParams(max_tokens=8, temperature=1.0, seed=5)
BEAMS = SamplingParams(max_tokens=8, beam_width=3, n=3)
EOS = 2


def outputs_of(llm, params):
    [result] = llm.generate("Once upon", params)
    assert result.error is None
    return result.outputs


def test_choices_differ_and_do_not_depend_on_how_many_there_are(llm):
    four = outputs_of(llm, replace(SAMPLED, n=4))
    assert len({output.text for output in four}) == 4
    assert four[:1] == outputs_of(llm, SAMPLED)


def test_each_streamed_choice_adds_up_and_ends_by_itself(llm):
    early = outputs_of(llm, replace(SAMPLED, n=3))[1].token_ids[2]
    params = replace(SAMPLED, n=3, stop_token_ids=[early], logprobs=1)
    *earlier, last = deltas = list(llm.stream("Once upon", params))
    outputs = outputs_of(llm, params)
    assert (last.result.outputs, {delta.result for delta in earlier}) == (outputs, {None})
    assert [(len(output.token_ids), output.stop_reason) for output in outputs] == [
        (8, None),
        (3, early),
        (8, None),
    ]
    for index, output in enumerate(outputs):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == output.text
        assert [top for delta in own for top in delta.top_logprobs] == output.top_logprobs
        assert [delta.finish_reason for delta in own] == [None] * len(output.token_ids) + [
            output.finish_reason
        ]
        assert own[-1].cumulative_logprob == output.cumulative_logprob


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_best_of_keeps_the_best_samples(llm, penalty):
    params = replace(SAMPLED, logit_bias={EOS: 10})
    samples = outputs_of(llm, replace(params, n=6, logprobs=0))
    assert len({len(sample.token_ids) for sample in samples}) > 1
    samples.sort(key=lambda sample: -sample.cumulative_logprob / len(sample.token_ids) ** penalty)
    best = outputs_of(llm, replace(params, n=2, best_of=6, length_penalty=penalty))
    assert best == [replace(sample, logprobs=None, top_logprobs=None) for sample in samples[:2]]


def test_a_cancelled_best_of_says_so_even_if_its_best_sample_had_ended(llm):
    params = replace(SAMPLED, logit_bias={EOS: 10}, speculate=False)
    lengths = [len(sample.token_ids) for sample in outputs_of(llm, replace(params, n=6))]
    runtime, steps = llm._runtime, itertools.count(1)
    # With no length penalty the shortest is the best.
    processor = runtime.prepare("Once upon", replace(params, best_of=6, length_penalty=0))

    def step(step):
        if next(steps) == max(lengths) - 1:
            runtime.cancel([processor])
        return runtime.engine.runner.step(step)

    with runtime.engine.steps_through(step):
        runtime.submit([processor])
        [output] = processor.future.result(timeout=60).outputs
    assert (output.token_ids[-1], output.finish_reason) == (EOS, "cancelled")


@pytest.mark.parametrize("params", [SAMPLED, replace(SAMPLED, n=2), replace(SAMPLED, best_of=3), BEAMS])
def test_a_request_that_is_cancelled_before_it_has_an_id_says_so(llm, params):
    processor = llm._runtime.prepare("Once upon", params)
    llm._runtime.cancel([processor])
    llm._runtime.engine.submit([(processor.request, processor)])
    assert {output.finish_reason for output in processor.future.result(timeout=60).outputs} == {"cancelled"}


def test_beams_come_best_first_and_end_at_stop_strings(llm):
    beams = outputs_of(llm, BEAMS)
    scores = [beam.cumulative_logprob for beam in beams]
    assert (len(set(scores)), scores) == (3, sorted(scores, reverse=True))
    stop = beams[0].text[2:5]
    best = outputs_of(llm, replace(BEAMS, stop=stop, length_penalty=0))[0]
    assert (best.text, best.stop_reason) == (beams[0].text.partition(stop)[0], stop)
    assert len(best.token_ids) < 8


@pytest.mark.parametrize("params", [BEAMS, replace(SAMPLED, best_of=2)])
def test_what_is_ranked_at_the_end_cannot_be_streamed(llm, params):
    with pytest.raises(RequestError, match="streaming"):
        llm.stream("a", params)


def test_min_tokens_holds_back_every_kind_of_stop(llm):
    [word] = llm.generate(" cat", SAMPLED)[0].prompt_token_ids
    eager = replace(SAMPLED, min_tokens=3)
    for token, stop in [(EOS, {}), (word, {"stop_token_ids": [word]}), (word, {"stop": "cat"})]:
        [output] = outputs_of(llm, replace(eager, logit_bias={token: 100}, **stop))
        assert (len(output.token_ids), output.token_ids[-1], output.finish_reason) == (4, token, "stop")
    assert output.text == " cat cat cat "


@pytest.mark.parametrize("field", [{"logit_bias": {49152: 1}}, {"stop_token_ids": [49152]}])
def test_ids_beyond_the_vocabulary_are_refused(llm, field):
    assert llm.generate("a", SamplingParams(**field))[0].error.startswith(
        f"{next(iter(field))} has the id 49152"
    )
