"""The guides that need no grammar: the thinking budget, and a request's own ways to stop."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fleetwing.engine.request import Guide
from fleetwing.frontend.text.detokenizer import ReplyParser
from fleetwing.frontend.text.reasoning import ReasoningPhase


@dataclass
class _ParsingGuide:
    """A guide that follows the reply's text, and otherwise leaves it to an inner guide, if there is one."""

    parser: ReplyParser
    inner: Guide | None

    def forced(self) -> Sequence[int]:
        return self.inner.forced() if self.inner else ()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.inner.allowed() if self.inner else None

    def accept(self, token: int) -> bool:
        self.parser.add(token)
        return self.inner is not None and self.inner.accept(token)

    def fork(self) -> Self:
        return replace(self, parser=self.parser.fork(), inner=self.inner and self.inner.fork())


@dataclass
class ThinkingBudgetGuide(_ParsingGuide):
    """A guide that forces the end of the reasoning after an exact number of tokens.

    It counts from the token after the opening tag, or from the first if the prompt has opened the reasoning.
    """

    budget: int  # the tokens that are left
    closing: Sequence[int]  # what to force once the budget is spent
    # It takes over after a forced closing, which may cut a character in two and so be more than `inner`,
    # the guide of both reasoning and answer, can follow.
    answer_guide: Guide | None
    closed: int = 0  # how many tokens of the closing have been forced

    def forced(self) -> Sequence[int]:
        return self.closing[self.closed :] if self._is_spent() else super().forced()

    def accept(self, token: int) -> bool:
        if not self._is_spent():
            self.budget -= self._is_thinking()
            return super().accept(token)
        self.parser.add(token)
        self.closed = (self.closed + 1) % len(self.closing)
        if not self.closed:
            self.inner = self.answer_guide and self.answer_guide.fork()
        return False

    def _is_thinking(self) -> bool:
        return self.parser.thinking is not None and self.parser.thinking.phase is ReasoningPhase.THINKING

    def _is_spent(self) -> bool:
        return self.closed > 0 or (self.budget == 0 and self._is_thinking())


class BeamStopGuide(_ParsingGuide):
    """A guide that ends a beam at a stop string or a call. For samples, the output processor does that."""

    def accept(self, token: int) -> bool:
        return super().accept(token) or self.parser.is_over


@dataclass
class StopTokenGuide:
    """A guide that allows a request's stop tokens wherever a grammar allows the model's end of text."""

    inner: Guide
    eos_ids: Collection[int]
    stop_ids: Collection[int]

    def forced(self) -> Sequence[int]:
        return self.inner.forced()

    def allowed(self) -> NDArray[np.int32] | None:
        mask = self.inner.allowed()
        if mask is None or not any(int(mask[token // 32]) >> token % 32 & 1 for token in self.eos_ids):
            return mask
        bits = mask.view(np.uint32).copy()
        for token in self.stop_ids:
            bits[token // 32] |= 1 << token % 32
        return bits.view(np.int32)

    def accept(self, token: int) -> bool:
        return self.inner.accept(token)

    def fork(self) -> Self:
        return replace(self, inner=self.inner.fork())
