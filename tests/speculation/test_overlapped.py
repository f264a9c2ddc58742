"""Drafters, trees and a head's features, on a runner whose steps overlap and which loses its blocks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from backends.running import open_runner
from speculation.test_same_output import GREEDY, answers, ask_all, common, plain, prompt_for  # noqa: F401
from support.deferred import Deferred

from fleetwing import LLM
from fleetwing.backends.base import BlocksLost, ModelRunner
from fleetwing.backends.step import BODY


class DeferredBase(Deferred):
    """Keeps the payload itself, so that it is fetched from steps that are still in flight."""

    def __init__(self, model, config):
        program = replace(model.program, payload=None)
        super().__init__(inner := open_runner(replace(model, program=program), config))
        ModelRunner.__init__(self, inner.device, model.program, self.store, inner.settings)

    step = ModelRunner.step

    def run(self, parts):
        return super().step(parts[BODY])


@pytest.fixture
def deferred(monkeypatch):
    """The base model's runner, once it is open. A draft opens on the real device."""
    opened = []
    device = SimpleNamespace(open=lambda *arguments: opened.append(DeferredBase(*arguments)) or opened[-1])
    monkeypatch.setattr("fleetwing.loader.open_device", lambda config, *models: device)
    return opened


@pytest.mark.parametrize("drafting", ["auto"], indirect=True)
def test_answers_are_those_of_plain_decoding(base, common, drafting, plain, moves, deferred):  # noqa: F811
    with LLM(base, threads=1, kv_cache_tokens=768, max_step_tokens=96, **common, **drafting) as llm:
        [runner] = deferred
        runner.loses = lambda: len(runner.launched) > 20 and not runner.losses and BlocksLost("gone")
        assert answers(ask_all(llm)) == answers(plain)
        assert llm.cache_stats().held_blocks == 0
    assert all([moves, runner.overlapped, runner.losses])


def test_a_head_drafts_as_well_from_features_that_were_in_flight(base, head, request, monkeypatch):
    monkeypatch.setattr("fleetwing.engine.verifier._REST_STEPS", 0)

    def tokens_per_step():
        with LLM(
            base, threads=1, draft_model=head, speculation="eagle", draft_steps=2, max_step_tokens=24
        ) as llm:
            return llm.generate(prompt_for("long", 90), GREEDY)[0].metrics.tokens_per_step

    expected = tokens_per_step()
    opened = request.getfixturevalue("deferred")
    assert tokens_per_step() == expected > 1
    assert opened[0].overlapped


def test_a_drafter_with_nothing_to_offer_makes_way_for_overlap(base, deferred):
    with LLM(base, threads=1) as llm:
        llm._runtime.engine._core.verifier.speculator._accounts.clear()
        llm.generate("12", GREEDY)
    assert deferred[0].placeholders >= 24
