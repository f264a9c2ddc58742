"""Ends a beam where its text says so. Samples need no guide for that, since their listener reads along."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetwing.engine.request import Guide
from fleetwing.text.reply import ReplyReader


@dataclass
class EndingGuide:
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
