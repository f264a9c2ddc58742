"""The unit of scheduling, and the two protocols through which a decoding strategy plugs into the loop."""

from typing import Protocol

from fleetwing.backends.base import NO_ADAPTER, Draw, Drawn
from fleetwing.cache.keys import History
from fleetwing.cache.lease import Lease
from fleetwing.engine.task import RequestFailure, Task


class Branches(Protocol):
    """What a decoder may do to its request's sequences. None of it can fail for want of room."""

    def fork(self, parent: "Sequence", decoder: "Decoder") -> "Sequence":
        """A copy that shares the parent's blocks, or queues for its own. Give it a token, or end it."""

    def wake(self, sequence: "Sequence") -> None:
        """Says that a sequence which was left without a gap in an earlier step has one again."""

    def end(self, sequence: "Sequence") -> None:
        """Frees its blocks, and leaves its tokens cached."""

    def prune(self, sequence: "Sequence") -> None:
        """The same for a sequence that no later prompt will continue."""


class Decoder(Protocol):
    """Decides what follows one sequence. Either method may raise `RequestFailure`."""

    seats: int  # how many sequences this one is about to become

    @property
    def can_run_ahead(self) -> bool:
        """Whether its one draw adds one token, and the next draw is due and the same whichever that is."""

    @property
    def needs_guide(self) -> bool:
        """Whether its next draw depends on a guide."""

    def draws(self, sequence: "Sequence", row: int) -> list[Draw]:
        """What it wants of the row that closes the sequence's gap."""

    def advance(self, sequence: "Sequence", results: list[Drawn], branches: Branches) -> None:
        """Takes their results. A sequence that gets no new token keeps its place, and waits to be woken."""


class Sequence:
    """Its lease says how many of `tokens` are computed. When that gap closes, its decoder adds more."""

    __slots__ = (
        "adapter_slot", "awaited", "cached", "decoder", "history", "id", "lease",
        "placeholder", "scores", "task", "tokens", "unscored",
    )  # fmt: skip
    lease: Lease  # set each time it gets blocks

    def __init__(self, id: int, task: Task, history: History, decoder: Decoder) -> None:
        self.id = id
        self.task = task
        self.history = history
        self.tokens = history.tokens
        self.decoder = decoder
        self.adapter_slot = task.request.adapter.slot if task.request.adapter else NO_ADAPTER
        # So many of the last tokens were given and not drawn, and are still owed a log-probability.
        self.unscored = 0
        self.scores: list[Drawn] = []  # where those go, unless they are the prompt's
        # While a step that closes its gap is in flight, it has a placeholder for its next token, or waits.
        self.placeholder = 0
        self.awaited = False
        self.cached: int | None = None  # while it waits: its tokens that the cache had, if that is known
        task.sequences[id] = self

    @property
    def rank(self) -> tuple[int, int]:
        """Lower ranks are served first and preempted last."""
        return self.task.turn or 0, self.id

    @property
    def gap(self) -> int:
        """How many tokens it could compute now."""
        return 1 if self.placeholder else len(self.tokens) - self.lease.computed

    @property
    def is_in_mid_answer(self) -> bool:
        """Whether its next token is neither the first of its answer nor bound to be the last."""
        request = self.task.request
        return 0 < len(self.tokens) - len(request.prompt) < request.max_tokens - 1

    @property
    def max_reuse(self) -> int | None:
        """The cache holds no logits, so rows that still owe a score must be computed."""
        asked = self.task.request.max_reuse
        if not self.unscored:
            return asked
        scored = len(self.tokens) - self.unscored - 1
        return scored if asked is None else min(asked, scored)

    def add_draws(self, draws: list[Draw], first_row: int, start: int, end: int) -> None:
        """Asks for what it needs of a step whose rows from `first_row` are its positions `start` to `end`."""
        known = len(self.tokens)
        if self.unscored:
            request = self.task.request
            in_prompt = known == len(request.prompt)
            listed = (request.prompt_logprobs if in_prompt else request.logprobs) or 0
            for position in range(max(start, known - self.unscored - 1), min(end, known - 1)):
                row, token = first_row + position - start, self.tokens[position + 1]
                draws.append(Draw(row, token=token, logprobs=listed, in_prompt=in_prompt))
        if end >= known:
            draws += self.decoder.draws(self, first_row + end - start - 1)

    def advance(self, results: list[Drawn], branches: Branches, now: float) -> None:
        """Takes the results of its draws, once the step is committed."""
        task = self.task
        if self.unscored:
            scores, results = results[: self.unscored], results[self.unscored :]
            for score in scores:
                if score.token < 0:
                    raise RequestFailure.of(score)
            in_prompt = len(self.tokens) == len(task.request.prompt)
            (task.prompt_scores if in_prompt else self.scores).extend(scores)
            self.unscored -= len(scores)
        if self.lease.computed == len(self.tokens):
            if results:
                task.last_token_at = now
                if task.first_token_at is None:
                    task.first_token_at = now
            self.decoder.advance(self, results, branches)
