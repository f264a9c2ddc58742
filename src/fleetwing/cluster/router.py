"""Chooses a replica for each leg of a request, from what each has cached and what each has to do."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cluster.settings import Role
from fleetwing.engine.media import MediaLayout
from fleetwing.engine.request import EngineRequest

# Costs are in rows of a step. A token computed again also delays all others there and evicts another's.
_RECOMPUTED = 4.0
_MOVED = 0.1
_USUAL_ANSWER = 128  # tokens, each of which waits one row for every other sequence in the step
# A prefix that all requests share would draw them all to one replica, and leave the other caches empty.
# So a replica that has lately been given much to store costs more, and a crowded one is passed over.
_MOST_STORED, _STORED_DECAY = 512, 0.98
_CROWD_FACTOR, _CROWD_SLACK = 2, 4


@dataclass(eq=False)
class ReplicaInfo:
    """A replica as the router sees it."""

    name: str
    role: Role
    is_up: bool = False
    fingerprint: str = ""
    max_model_len: int = 0
    picture_bytes: int = 0
    cached: set[str] = field(default_factory=set)  # hashes of blocks
    coming: Counter[str] = field(default_factory=Counter)  # those of prompts that it has yet to compute
    backlog: int = 0  # the tokens of those
    sequences: int = 0
    prefilling: int = 0  # legs that will be handed off
    decoding: int = 0  # all other legs
    stored: float = 0.0
    turn: int = -1  # when it was last chosen

    def blocks_of(self, hashes: Sequence[str], *, surely: bool = False) -> int:
        """How many leading blocks it has or, unless `surely`, soon will. With a block come its ancestors."""
        coming = () if surely else self.coming
        return bisect_left(hashes, True, key=lambda each: each not in self.cached and each not in coming)

    def takes_prompts(self) -> bool:
        return self.role in ("both", "prefill") or (self.role == "flexible" and not self.decoding)

    def takes_answers(self) -> bool:
        return self.role in ("both", "decode") or (self.role == "flexible" and not self.prefilling)


def block_hashes(request: EngineRequest) -> list[str]:
    """Of the prompt's reusable blocks, as a replica's cache will name them."""
    hashes = request.hashes(MediaLayout(request.media).extra_ids if request.media else ())
    return [hashes.hash(index).hex() for index in range((len(request.prompt) - 1) // BLOCK_TOKENS)]


class Assignment:
    """What one leg adds to a member's work, until it is removed."""

    def __init__(
        self, member: ReplicaInfo, hashes: Sequence[str], tokens: int, seats: int, prefills: bool
    ) -> None:
        self.member = member
        self.prefills = prefills
        self._hashes, self._tokens, self._seats = hashes, tokens, seats
        member.coming.update(hashes)
        member.backlog += tokens
        self._count(1)

    def prompt_done(self) -> None:
        coming = self.member.coming
        for each in self._hashes:
            coming[each] -= 1
            if not coming[each]:
                del coming[each]
        self.member.backlog -= self._tokens
        self._hashes, self._tokens = (), 0

    def remove(self) -> None:
        self.prompt_done()
        self._count(-1)

    def _count(self, change: int) -> None:
        self.member.sequences += change * self._seats
        self.member.prefilling += change * self.prefills
        self.member.decoding += change * (not self.prefills)


class Router:
    def __init__(self, members: Sequence[ReplicaInfo], *, follows_prefixes: bool) -> None:
        self._members = members
        self._follows_prefixes = follows_prefixes
        self._turns = count()

    def welcome(self, member: ReplicaInfo) -> None:
        """A restarted replica starts level, or it would take chats away from the caches that hold them."""
        member.stored = min((other.stored for other in self._members if other.is_up), default=0.0)
        member.is_up = True

    def place(
        self,
        request: EngineRequest,
        hashes: Sequence[str],
        *,
        is_begun: bool = False,
        pulls: bool = False,
        fingerprint: str | None = None,
    ) -> Assignment | None:
        """None if no replica is up. When none of the right role is, any other does the whole of the work.

        A request that `is_begun` goes on to its end, where it can with the arithmetic of `fingerprint`.
        """
        up = [member for member in self._members if member.is_up]
        if not up:
            return None
        fitting = [
            each for each in up if each.max_model_len >= len(request.prompt) + request.max_tokens
        ] or up
        choices = [each for each in fitting if (each.takes_answers() if is_begun else each.takes_prompts())]
        if fingerprint:
            alike = [each for each in fitting if each.fingerprint == fingerprint]
            choices = [each for each in choices if each in alike] or (choices if pulls else alike) or choices
        has_role = bool(choices)
        choices = choices or [each for each in fitting if each.role != "prefill"] or fitting

        reusable = hashes if request.prompt_logprobs is None or pulls else ()

        def missing(member: ReplicaInfo) -> int:
            return len(request.prompt) - BLOCK_TOKENS * member.blocks_of(reusable)

        def cost(member: ReplicaInfo) -> float:
            waits = member.backlog + member.sequences * min(request.max_tokens, _USUAL_ANSWER)
            return waits + (missing(member) + member.stored / _RECOMPUTED) * (
                _MOVED if pulls else _RECOMPUTED
            )

        if self._follows_prefixes:
            crowd = _CROWD_FACTOR * min(each.sequences for each in choices) + _CROWD_SLACK
            choices = [each for each in choices if each.sequences <= crowd]
        member = min(choices, key=lambda each: (cost(each) if self._follows_prefixes else 0, each.turn))

        member.turn = next(self._turns)
        for each in choices:
            each.stored *= _STORED_DECAY
        member.stored += min(missing(member), _MOST_STORED)
        has_decoder = any(each.role != "prefill" for each in fitting)
        prefills = (
            has_role and not is_begun and member.role != "both" and has_decoder and request.max_tokens > 1
        )
        seats = request.beam_width or request.choices
        return Assignment(member, hashes, 0 if pulls else missing(member), seats, prefills)
