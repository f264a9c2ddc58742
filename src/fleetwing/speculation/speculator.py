"""The drafters of one engine, and the rule that none of them may cost more than it brings."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fleetwing.speculation.drafters.base import DraftBudget, Drafter, DraftState, VerifiedDraft
from fleetwing.speculation.sizing import DraftSizer

# A drafter starts with some tokens to lose, and can save up what it gains to outlast a run of bad luck.
_FIRST_CREDIT, _MOST_CREDIT = 16.0, 48.0
# Once they are lost it works only out of this share of the tokens, which bounds what a bad drafter costs.
_ALLOWANCE = 0.005
# A stall of the whole process must not silence it for long: these bound a round's charge, and its debt.
_MOST_TIMES_USUAL, _MOST_DEBT = 8.0, 8.0


@dataclass(slots=True)
class _Account:
    """What one drafter has gained or lost, in tokens."""

    drafter: Drafter
    credit: float = _FIRST_CREDIT
    seconds: float = 0.0  # spent on the present round
    usual_seconds: float = 0.0


class Speculator:
    """Runs the drafters. A round is `propose`, the step, `learn` for each sequence, then `end_round`."""

    def __init__(self, drafters: Sequence[Drafter], sizer: DraftSizer) -> None:
        self.runner_ups = 0  # how many candidates the round's samples should list
        self.prefill_seconds = 0.0  # of the round, by a draft model
        self._accounts = [_Account(drafter) for drafter in drafters]
        self._sizer = sizer
        self._working: list[_Account] = []
        self._budget: DraftBudget | None = None
        self._verified: list[object] = []  # the source of each verified node, and of each accepted one
        self._accepted: list[object] = []
        self._hits = 0  # the trees of which any node was accepted

    def propose(self, drafts: list[DraftState], rows: int, seconds: float, spare_rows: int) -> bool:
        """Fills the trees, for a step of `rows` and `seconds` without them. False if there is no round."""
        self._budget = budget = self._sizer.budget(len(drafts), rows, seconds, spare_rows)
        if budget is None:
            return False
        self._working, self._verified, self._accepted = [], [], []
        self.runner_ups, self.prefill_seconds, self._hits = 0, 0.0, 0
        for account in self._accounts:
            account.credit = min(account.credit + _ALLOWANCE * len(drafts), _MOST_CREDIT)
            if account.credit > 0:
                drafter, started = account.drafter, time.perf_counter()
                before = drafter.prefill_seconds
                drafter.propose(drafts, budget)
                prefill_seconds = drafter.prefill_seconds - before
                account.seconds = time.perf_counter() - started - prefill_seconds
                self.prefill_seconds += prefill_seconds
                self.runner_ups = max(self.runner_ups, drafter.runner_ups(budget))
                self._working.append(account)
        self._sizer.trim(drafts, budget, spare_rows)
        return True

    def learn(self, verified: VerifiedDraft) -> None:
        sources = verified.draft.tree.sources
        self._verified += sources
        self._accepted += [sources[node] for node in verified.path]
        self._hits += bool(verified.path)
        for account in self._working:
            started = time.perf_counter()
            account.drafter.learn(verified)
            account.seconds += time.perf_counter() - started

    def end_round(self, step_seconds: float) -> None:
        assert self._budget is not None
        for account in self._working:
            usual = account.usual_seconds or account.seconds
            account.seconds = min(account.seconds, _MOST_TIMES_USUAL * usual)
            account.usual_seconds = 0.9 * usual + 0.1 * account.seconds
        verified, spent = self._verified, sum(account.seconds for account in self._working)
        rows_cost = self._sizer.end_round(len(verified), len(self._accepted), self._hits, step_seconds, spent)
        for account in self._working:
            share = verified.count(account.drafter) / len(verified) if verified else 0.0
            cost = rows_cost * share + account.seconds * self._budget.tokens_per_second
            account.credit = max(account.credit + self._accepted.count(account.drafter) - cost, -_MOST_DEBT)

    def forget(self, draft: DraftState) -> None:
        for account in self._accounts:
            account.drafter.forget(draft)
