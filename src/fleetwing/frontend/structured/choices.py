"""A request's choices as token paths, so that the one which a reply takes has a probability among them.

A plain `choice` may be spelled with any tokens, and one like "ne" does not say whether "negative" or
"neutral" follows. Here each choice has only its usual tokens, so the paths form a tree. At each fork the
model's probabilities are scaled to sum to 1, and a choice's probability is the product along its path.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.vocabulary import GrammarVocabulary
from fleetwing.results import Output

_Path = tuple[int, ...]

_SPARE_CANDIDATES = 16  # A fork may also allow ends of the text, line breaks or a thinking tag.


class ChoiceTree:
    """The tokens of each choice. Threads may share it."""

    def __init__(self, vocabulary: GrammarVocabulary, choices: Sequence[str], *, after_space: bool) -> None:
        self._eos_ids = frozenset(vocabulary.eos_token_ids)
        self._choice_of: dict[_Path, str] = {}
        self._branches: dict[_Path, set[int]] = {}
        for choice in choices:
            text = f"{' ' * after_space}{choice}".encode()
            path = tuple(vocabulary(text))
            if b"".join(vocabulary.tokens[token] for token in path) != text:
                raise RequestError(f"This model's vocabulary cannot spell the choice {choice[:60]!r}")
            self._choice_of[path] = choice
            for depth, token in enumerate(path):
                self._branches.setdefault(path[:depth], set()).add(token)
        self._mask_words = -(-len(vocabulary.tokens) // 32)
        self._masks: dict[_Path, NDArray[np.int32]] = {}
        self._longest = max(map(len, self._choice_of))
        self.candidates = max(map(len, self._branches.values())) + _SPARE_CANDIDATES  # to list at each token

    @property
    def lark(self) -> str:
        """The body of a rule that allows these paths alone."""
        return " | ".join(" ".join(f"<[{token}]>" for token in path) for path in self._choice_of)

    def only_branch(self, path: _Path) -> int | None:
        """The token that must follow, unless there is a fork or an end here."""
        branches = self._branches.get(path, ())
        return min(branches) if len(branches) == 1 and path not in self._choice_of else None

    def is_leaf(self, path: _Path) -> bool:
        return path not in self._branches

    def mask(self, path: _Path) -> NDArray[np.int32]:
        if path not in self._masks:
            bits = np.zeros(32 * self._mask_words, np.bool_)
            bits[[*self._branches[path], *(self._eos_ids if path in self._choice_of else ())]] = True
            self._masks[path] = np.packbits(bits, bitorder="little").view(np.int32)
        return self._masks[path]

    def check_within(self, vocab_map: Collection[int]) -> None:
        for path, choice in self._choice_of.items():
            if not all(token in vocab_map for token in path):
                raise RequestError(f"The vocabulary map lacks a token of the choice {choice[:60]!r}")

    def weigh(self, output: Output) -> tuple[str, float] | None:
        """The choice that an answer is, and its probability. None if the reply ended before it had one."""
        tokens, listed = output.token_ids, output.top_logprobs or []
        end = len(tokens) - (bool(tokens) and tokens[-1] in self._eos_ids)
        for start in range(max(end - self._longest, 0), end):  # Reasoning may come first.
            path = tuple(tokens[start:end])
            if (choice := self._choice_of.get(path)) and choice.strip() == output.text.strip():
                forks = enumerate(listed[start:])
                return choice, math.prod(self._share(path, depth, logprobs) for depth, logprobs in forks)
        return None

    def _share(self, path: _Path, depth: int, logprobs: Mapping[int, float]) -> float:
        """The share of the path's next token at this depth, or at its last that of ending there."""
        branches = self._branches.get(path[:depth], set())
        ends = self._eos_ids if path[:depth] in self._choice_of else frozenset()
        if len(branches) + bool(ends) == 1:
            return 1.0
        allowed = {token: value for token, value in logprobs.items() if token in branches or token in ends}
        best = max(allowed.values())
        weights = {token: math.exp(value - best) for token, value in allowed.items()}
        return sum(weights.get(token, 0.0) for token in path[depth : depth + 1] or ends) / sum(
            weights.values()
        )


@dataclass
class ChoiceGuide:
    """The guide of a reply that is a choice and nothing else. It is far quicker to make than a grammar's."""

    tree: ChoiceTree
    path: _Path = ()

    def forced(self) -> Sequence[int]:
        token = self.tree.only_branch(self.path)
        return () if token is None else (token,)

    def allowed(self) -> NDArray[np.int32]:
        return self.tree.mask(self.path)

    def accept(self, token: int) -> bool:
        self.path += (token,)
        return self.tree.is_leaf(self.path)

    def fork(self) -> "ChoiceGuide":
        return replace(self)
