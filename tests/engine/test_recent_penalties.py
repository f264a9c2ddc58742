"""`repeat_last_n`: penalties that count only the latest tokens."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fleetwing import LLM, SamplingParams
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.strategies.rules import penalties_for

PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.2}


def effect(penalties):
    edits, offsets = penalties.edits(0, None), np.zeros(8)
    if edits.offset_ids is not None:
        np.add.at(offsets, edits.offset_ids, edits.offsets)
    return sorted([] if edits.repeated is None else edits.repeated), offsets


@pytest.mark.parametrize("window", [0, 1, 4, 9, 100])
def test_only_the_window_counts_and_a_fork_goes_its_own_way(window):
    rng = random.Random(window)
    prompt, generated = rng.choices(range(8), k=6), []
    request = EngineRequest(
        prompt=prompt, max_tokens=99, logit_bias={2: 1.0}, repeat_last_n=window, **PENALTIES
    )
    penalties = penalties_for(request)
    for token in rng.choices(range(8), k=30):
        recent, own = ([*tokens[::-1][:window]] for tokens in (prompt + generated, generated))
        repeated, offsets = effect(penalties)
        assert repeated == sorted(set(recent))
        assert offsets == pytest.approx(
            [(id == 2) - 0.3 * (id in own) - 0.2 * own.count(id) for id in range(8)]
        )
        penalties.fork().add(7)
        penalties.add(token)
        generated.append(token)


def test_a_window_of_all_changes_nothing_and_one_of_none_turns_penalties_off(tiny_folder):
    plain = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logit_bias={5: 2, 6: 2})
    penalized = replace(plain, presence_penalty=2, frequency_penalty=2, repetition_penalty=1.5)
    params = [plain, replace(penalized, repeat_last_n=0), penalized, replace(penalized, repeat_last_n=99)]
    with LLM(tiny_folder, threads=1) as llm:
        results = llm.generate(["Once"] * 4, params)
    off, none, on, whole = (result.outputs[0].token_ids for result in results)
    assert off == none != on == whole
