"""Ends reasoning after an exact number of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fleetwing.engine.request import Guide
from fleetwing.frontend.text.reply import ReplyReader
from fleetwing.frontend.text.thinking import Phase


@dataclass
class BudgetGuide:
    """Counts from the token after the opening tag, or from the first if the prompt has opened it."""

    reader: ReplyReader
    budget: int  # what is left of it
    closing: Sequence[int]  # what is left to force once the budget is spent
    constraint: Guide | None  # of the reasoning and the answer
    # Of the answer alone. It takes over after a forced closing, which may cut a character in two and so
    # be more than `constraint` can follow.
    answer_constraint: Guide | None
    is_closing: bool = False

    def forced(self) -> Sequence[int]:
        if self._is_spent():
            return self.closing
        return self.constraint.forced() if self.constraint else ()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.constraint.allowed() if self.constraint else None

    def accept(self, token: int) -> bool:
        if self._is_spent():
            self.reader.add(token)
            self.closing = self.closing[1:]
            self.is_closing = bool(self.closing)
            if not self.closing:
                self.constraint = self.answer_constraint and self.answer_constraint.fork()
            return False
        self.budget -= self._is_thinking()
        self.reader.add(token)
        return self.constraint is not None and self.constraint.accept(token)

    def fork(self) -> "BudgetGuide":
        return replace(self, reader=self.reader.fork(), constraint=self.constraint and self.constraint.fork())

    def _is_thinking(self) -> bool:
        return self.reader.thinking is not None and self.reader.thinking.phase is Phase.THINKING

    def _is_spent(self) -> bool:
        return self.is_closing or (self.budget == 0 and self._is_thinking())
