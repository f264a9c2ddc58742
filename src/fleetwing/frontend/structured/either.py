"""Follows several grammars at once, for a reply that may be an answer or calls, with or without reasoning.

As alternatives of one grammar they would share llguidance's greedy lexer, in which an answer that begins
like a tag or a call could only go on to be one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.constraint import GrammarGuide


@dataclass
class EitherGuide:
    """A grammar is dropped at the first token that it cannot take."""

    answers: list[GrammarGuide]
    reasoned: list[GrammarGuide]  # These start with `opening`, and once that is written they alone are left.
    opening: bytes
    texts: Sequence[bytes]  # of the tokens
    start: bytes = b""  # of the reply, without white space before it

    def forced(self) -> Sequence[int]:
        places = zip(*(guide.forced() for guide in self.answers + self.reasoned), strict=False)
        return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, places)]

    def allowed(self) -> NDArray[np.int32]:
        first, *others = self.answers + self.reasoned
        if not others:
            return first.allowed()
        mask = first.allowed_unforced()
        for other in others:
            mask |= other.allowed_unforced()
        return mask

    def accept(self, token: int) -> bool:
        if self.reasoned and len(self.start) < len(self.opening):
            self.start = (self.start + self.texts[token]).lstrip()
        self.answers = [guide for guide in self.answers if guide.can_take(token)]
        # White space that an answer allows may yet turn out to come before reasoning.
        is_waiting = self.answers and not self.start
        if not is_waiting:
            self.reasoned = [guide for guide in self.reasoned if guide.can_take(token)]
        if self.reasoned and self.start.startswith(self.opening):
            self.answers = []
        guides = self.answers if is_waiting else self.answers + self.reasoned
        if not guides:
            raise RequestError("The request's constraints allow no next token")
        are_complete = [guide.accept(token) for guide in guides]
        return all(are_complete)

    def fork(self) -> "EitherGuide":
        return replace(
            self,
            answers=[guide.fork() for guide in self.answers],
            reasoned=[guide.fork() for guide in self.reasoned],
        )
