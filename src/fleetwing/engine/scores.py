"""Log-probabilities kept in arrays, where one takes 12 bytes. In a tuple or a dict it takes 80 to 120."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from fleetwing.backends.base import Drawn


@dataclass
class Alternatives:
    """For each position, the likeliest tokens with their log-probabilities, best first."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    counts: "array[int]" = field(default_factory=lambda: array("B"))  # how many each position has

    def append(self, top: Mapping[int, float]) -> None:
        self.tokens.extend(top)
        self.logprobs.extend(top.values())
        self.counts.append(len(top))

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[dict[int, float]]:
        end = 0
        for count in self.counts:
            start, end = end, end + count
            yield dict(zip(self.tokens[start:end], self.logprobs[start:end], strict=True))


@dataclass
class Scores:
    """A run of scored tokens, such as a prompt's."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("d"))
    top: Alternatives = field(default_factory=Alternatives)

    def extend(self, scored: Iterable[Drawn]) -> None:
        for drawn in scored:
            self.tokens.append(drawn.token)
            self.logprobs.append(drawn.logprob)
            self.top.append(dict(drawn.top))

    def arrays(self) -> "list[array[int] | array[float]]":
        return [self.tokens, self.logprobs, self.top.tokens, self.top.logprobs, self.top.counts]

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[Drawn]:
        return map(Drawn, self.tokens, self.logprobs, ([*top.items()] for top in self.top))
