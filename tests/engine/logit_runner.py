"""The history model with real logits, and what each way of decoding must make of them, worked out slowly."""

import math
import threading
from functools import cache

import numpy as np
from engine.history_runner import PATIENCE, HistoryRunner, state_after

from fleetwing.backends.reference import sample
from fleetwing.backends.step import SampleRequest
from fleetwing.engine.strategies.sampling import stream_key, uniform

VOCABULARY = 24


@cache
def _logits(state):
    return np.random.default_rng(state).normal(0, 2, VOCABULARY).astype(np.float32)


class LogitRunner(HistoryRunner):
    def decide(self, state, asked):
        return sample(_logits(state), asked)


class Script:
    """A guide that depends on its tokens: odd ones are forbidden, and each `cue` forces `chunk`."""

    def __init__(self, cue=4, chunk=(1, 3, 5), opening=(), last=None):
        self.cue, self.chunk, self.last, self.due = cue, chunk, last, tuple(opening)

    def forced(self):
        return self.due

    def allowed(self):
        assert not self.due
        return np.array([0x555555], np.int32)

    def accept(self, token):
        assert token == self.due[0] if self.due else token % 2 == 0
        self.due = self.chunk if token == self.cue else self.due[1:]
        return token == self.last

    def fork(self):
        return Script(self.cue, self.chunk, self.due, self.last)


def _outlook(runner, request, answer):
    """The next token's log-probabilities, the same after every rule, and the token that is forced, if any."""
    logits = _logits(state_after(runner, request.prompt + answer, request.adapter)).astype(np.float64)
    edited = logits.copy()
    for token in range(VOCABULARY):
        if token in request.prompt or token in answer:
            edited[token] *= request.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        edited[token] += request.logit_bias.get(token, 0)
        edited[token] -= request.presence_penalty * (token in answer)
        edited[token] -= request.frequency_penalty * answer.count(token)
        too_soon = token in request.stop_token_ids and len(answer) < request.min_tokens
        if too_soon or (request.guide and token % 2):
            edited[token] = -math.inf
    due = ()
    if request.guide:
        guide = request.guide.fork()
        for token in answer:
            guide.accept(token)
        due = guide.due
    total = np.logaddexp.reduce(logits)
    return logits - total, edited - total, due[0] if due else None


def _reason(request, answer):
    if answer[-1] in request.stop_token_ids or (request.guide and answer[-1] == request.guide.last):
        return "stop"
    return "length" if len(answer) == request.max_tokens else None


def _right_choice(runner, request, choice):
    answer, logprobs = [], []
    while not (answer and _reason(request, answer)):
        plain, edited, token = _outlook(runner, request, answer)
        if token is None:
            random = uniform(stream_key(request.seed, choice), len(request.prompt) + len(answer))
            asked = SampleRequest(0, request.temperature, uniform=random, min_p=request.min_p)
            token = sample(np.maximum(edited, -1e9).astype(np.float32), asked).token
        answer.append(token)
        logprobs.append(plain[token])
    return answer, logprobs, _reason(request, answer)


def _right_beams(runner, request):
    width, beams, done = request.beam_width, [(0.0, [], [])], []

    def penalized(beam):
        return beam[0] / len(beam[1]) ** request.length_penalty

    while beams:
        grown = []
        for score, answer, logprobs in beams:
            plain, edited, forced = _outlook(runner, request, answer)
            options = enumerate(edited) if forced is None else [(forced, plain[forced])]
            grown += [
                (score + gain, [*answer, t], [*logprobs, plain[t]]) for t, gain in options if gain > -1e9
            ]
        grown.sort(key=lambda beam: -beam[0])
        done += [beam for beam in grown[:width] if _reason(request, beam[1])]
        done = sorted(done, key=penalized, reverse=True)[:width]
        beams = [beam for beam in grown if not _reason(request, beam[1])][:width]
        if beams and len(done) == width and penalized(beams[0]) <= penalized(done[-1]):
            break
    return [(answer, logprobs, _reason(request, answer)) for _, answer, logprobs in done[: request.choices]]


class Answers:
    """Collects every choice, and checks the order of the calls."""

    def __init__(self, on_token=lambda choice, tokens: False):
        self.sampled, self.reasons = {}, {}
        self._on_token = on_token
        self._outcome = None
        self._done = threading.Event()

    def on_token(self, choice, sampled):
        assert choice not in self.reasons
        self.sampled.setdefault(choice, []).append(sampled)
        return self._on_token(choice, self.tokens(choice))

    def on_choice_end(self, choice, reason):
        self.reasons[choice] = "twice" if choice in self.reasons else reason

    def on_finish(self, outcome):
        self._outcome = outcome
        self._done.set()

    def tokens(self, choice=0):
        return [sampled.token for sampled in self.sampled.get(choice, [])]

    @property
    def outcome(self):
        assert self._done.wait(PATIENCE)
        return self._outcome


def decode(engine, runner, *requests) -> list[Answers]:
    """Submits the requests together, and checks every choice's tokens, log-probabilities and ending."""
    listeners = [Answers() for _ in requests]
    engine.submit(list(zip(requests, listeners, strict=True)))
    for request, listener in zip(requests, listeners, strict=True):
        assert listener.outcome.error is None
        if request.beam_width:
            right = _right_beams(runner, request)
        else:
            right = [_right_choice(runner, request, choice) for choice in range(request.choices)]
        assert listener.reasons == {choice: reason for choice, (_, _, reason) in enumerate(right)}
        for choice, (tokens, logprobs, _) in enumerate(right):
            assert listener.tokens(choice) == tokens
            if request.logprobs is not None:
                assert np.allclose(
                    [sampled.logprob for sampled in listener.sampled[choice]], logprobs, atol=1e-4
                )
                assert {len(sampled.top) for sampled in listener.sampled[choice]} == {request.logprobs}
        scored = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        assert [score.token for score in listener.outcome.prompt_scores] == request.prompt[1 : scored + 1]
    return listeners
