"""Guides that let a reply end where its request says."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fleetwing.engine.request import Guide
from fleetwing.frontend.text.reply import ReplyReader


@dataclass
class EndingGuide:
    """Ends a beam where its text says so. Samples need no guide for that: their listener reads along."""

    reader: ReplyReader
    inner: Guide | None

    def forced(self) -> Sequence[int]:
        return self.inner.forced() if self.inner else ()

    def allowed(self) -> NDArray[np.int32] | None:
        return self.inner.allowed() if self.inner else None

    def accept(self, token: int) -> bool:
        self.reader.add(token)
        is_complete = self.inner is not None and self.inner.accept(token)
        return is_complete or self.reader.is_over

    def fork(self) -> "EndingGuide":
        return EndingGuide(self.reader.fork(), self.inner and self.inner.fork())


@dataclass
class StopTokenGuide:
    """Allows a request's stop tokens wherever a grammar allows the model's end of text."""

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

    def fork(self) -> "StopTokenGuide":
        return replace(self, inner=self.inner.fork())
