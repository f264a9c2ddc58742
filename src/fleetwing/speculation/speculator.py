"""The drafters of one engine, and the rule that none of them may cost more than it brings."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fleetwing.speculation.drafters.base import DraftBudget, Drafter, DraftState, VerifiedDraft
from fleetwing.speculation.sizing import DraftSizer

if TYPE_CHECKING:
    from fleetwing.speculation.drafters.model import DraftModel

# A drafter starts with some tokens to lose, and can save up what it gains to outlast a run of bad luck.
_FIRST_CREDIT, _MOST_CREDIT = 16.0, 48.0
# Once they are lost it works only out of this share of the tokens, which bounds what a bad drafter costs.
_ALLOWANCE = 0.005
# A stall of the whole process must not silence it for long: these bound a round's charge, and its debt.
_MOST_TIMES_USUAL, _MOST_DEBT = 8.0, 8.0


@dataclass(slots=True)
class _Account:
    drafter: Drafter
    credit: float = _FIRST_CREDIT
    seconds: float = 0.0  # spent on the present round
    usual_seconds: float = 0.0


class Speculator:
    """A round is `propose`, the step, `learn` for each sequence, then `settle`."""

    def __init__(self, drafters: list[Drafter], size: DraftSizer, draft: "DraftModel | None" = None) -> None:
        self.draft = draft
        self.runner_ups = 0  # how many candidates the round's draws should list
        self.prefill_seconds = 0.0  # of the round, by the draft
        self._accounts = [_Account(drafter) for drafter in drafters]
        self._size = size
        self._working: list[_Account] = []
        self._terms: DraftBudget | None = None
        self._guessed: list[object] = []  # the source of each verified node, and of each accepted one
        self._hits: list[object] = []

    def propose(self, tracks: list[DraftState], rows: int, spare_rows: int) -> bool:
        """Gives each track its tree, for a step that has `rows` without them. False if there is no round."""
        self._terms = terms = self._size.terms(len(tracks), rows, spare_rows)
        if terms is None:
            return False
        self._working, self._guessed, self._hits = [], [], []
        self.runner_ups, self.prefill_seconds = 0, 0.0
        for account in self._accounts:
            account.credit = min(account.credit + _ALLOWANCE * len(tracks), _MOST_CREDIT)
            if account.credit > 0:
                drafter, started = account.drafter, time.perf_counter()
                before = drafter.prefill_seconds
                drafter.propose(tracks, terms)
                prefill_seconds = drafter.prefill_seconds - before
                account.seconds = time.perf_counter() - started - prefill_seconds
                self.prefill_seconds += prefill_seconds
                self.runner_ups = max(self.runner_ups, drafter.runner_ups(terms))
                self._working.append(account)
        self._size.trim(tracks, terms, spare_rows)
        return True

    def learn(self, verdict: VerifiedDraft) -> None:
        sources = verdict.track.tree.sources
        self._guessed += sources
        self._hits += [sources[node] for node in verdict.path]
        for account in self._working:
            started = time.perf_counter()
            account.drafter.learn(verdict)
            account.seconds += time.perf_counter() - started

    def settle(self, step_seconds: float) -> None:
        assert self._terms is not None
        for account in self._working:
            usual = account.usual_seconds or account.seconds
            account.seconds = min(account.seconds, _MOST_TIMES_USUAL * usual)
            account.usual_seconds = 0.9 * usual + 0.1 * account.seconds
        guessed, spent = self._guessed, sum(account.seconds for account in self._working)
        bill = self._size.settle(len(guessed), len(self._hits), step_seconds, spent)
        for account in self._working:
            share = guessed.count(account.drafter) / len(guessed) if guessed else 0.0
            cost = bill * share + account.seconds * self._terms.tokens_per_second
            account.credit = max(account.credit + self._hits.count(account.drafter) - cost, -_MOST_DEBT)

    def forget(self, track: DraftState) -> None:
        for account in self._accounts:
            account.drafter.forget(track)
