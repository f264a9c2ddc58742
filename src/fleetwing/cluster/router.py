"""Chooses a replica for each attempt, from what each replica has cached and what it has to do.

The driver mirrors every cache as a set of block hashes, and counts the work that it has assigned. Among the
replicas whose role fits, an attempt goes where it costs least: the prompt tokens that the replica lacks, plus
the work that it would wait behind.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cluster.settings import Role
from fleetwing.engine.media import MediaLayout
from fleetwing.engine.request import EngineRequest

# Costs are in rows of a step. A token that is computed also delays all others there, and evicts another.
_COMPUTE_COST = 4.0
_TRANSFER_COST = 0.1
_USUAL_OUTPUT = 128  # tokens, each of which waits one row for every other sequence in the step
# A prefix that all requests share would draw them all to one replica, and leave the other caches empty.
# So a replica that has lately been given much to store costs more, and a crowded one is passed over.
_MOST_STORED, _STORED_DECAY = 512, 0.98
_CROWD_FACTOR, _CROWD_SLACK = 2, 4


@dataclass(eq=False)
class ReplicaInfo:
    """The driver's view of one replica: what it said of itself, its cache, and the work assigned to it."""

    name: str
    role: Role
    is_up: bool = False
    fingerprint: str = ""  # Replicas with the same one give the same tokens.
    settings: dict[str, Any] = field(default_factory=dict)  # its formats and hardware
    max_model_len: int = 0
    image_bytes: int = 0
    needs_snapshots: bool = False  # Its model has recurrent layers.
    cached: set[str] = field(default_factory=set)  # block hashes, and each `snapshot_mark`
    pending: Counter[str] = field(default_factory=Counter)  # those of the prompts that it has yet to compute
    pending_tokens: int = 0
    sequences: int = 0
    prefills: int = 0  # attempts that will be handed off
    decodes: int = 0  # all other attempts, but for those that pool
    recently_stored: float = 0.0  # tokens, decaying with each request
    last_chosen: int = -1

    def cached_blocks(self, hashes: Sequence[str], *, with_pending: bool = False) -> int:
        """How many leading blocks it has. A block implies its ancestors, so a binary search will do."""
        pending = self.pending if with_pending else ()
        return bisect_left(hashes, True, key=lambda each: each not in self.cached and each not in pending)

    def reusable_blocks(self, hashes: Sequence[str]) -> int:
        """How many leading blocks it need not compute, once it has computed the prompts that it was given."""
        blocks = self.cached_blocks(hashes, with_pending=True)
        while self.needs_snapshots and blocks:
            if hashes[blocks - 1] in self.pending or snapshot_mark(hashes[blocks - 1]) in self.cached:
                break
            blocks -= 1
        return blocks

    def takes_prefills(self) -> bool:
        return self.role in ("both", "prefill") or (self.role == "flexible" and not self.decodes)

    def takes_pooling(self) -> bool:
        """Whether it takes texts to embed or rerank. They are prefills, but an idle decode replica helps."""
        return self.takes_prefills() or not self.decodes

    def takes_decodes(self) -> bool:
        return self.role in ("both", "decode") or (self.role == "flexible" and not self.prefills)


def snapshot_mark(block_hash: str) -> str:
    """What stands in a mirror for the snapshots that lie less than a block past the end of this one."""
    return f"{block_hash}+"


def block_hashes(request: EngineRequest) -> list[str]:
    """The hashes of the prompt's reusable blocks, as a replica's cache will name them."""
    if request.pool_from is not None and request.max_reuse == 0:
        return []
    hashes = request.hashes(MediaLayout(request.media).extra_ids if request.media else ())
    return [hashes.hash(index).hex() for index in range((len(request.prompt) - 1) // BLOCK_TOKENS)]


class Assignment:
    """One attempt's load on a replica. It counts there until it is released."""

    def __init__(
        self,
        replica: ReplicaInfo,
        hashes: Sequence[str],
        tokens: int,
        sequences: int,
        is_prefill: bool,
        pools: bool = False,
    ) -> None:
        self.replica = replica
        self.is_prefill, self._is_decode = is_prefill, not (is_prefill or pools)
        self._hashes, self._tokens, self._sequences = hashes, tokens, sequences
        replica.pending.update(hashes)
        replica.pending_tokens += tokens
        self._count(1)

    def prompt_done(self) -> None:
        pending = self.replica.pending
        for each in self._hashes:
            pending[each] -= 1
            if not pending[each]:
                del pending[each]
        self.replica.pending_tokens -= self._tokens
        self._hashes, self._tokens = (), 0

    def release(self) -> None:
        self.prompt_done()
        self._count(-1)

    def _count(self, change: int) -> None:
        self.replica.sequences += change * self._sequences
        self.replica.prefills += change * self.is_prefill
        self.replica.decodes += change * self._is_decode


class Router:
    """Assigns attempts to replicas: by cost if it `follows_prefixes`, else in turn."""

    def __init__(self, replicas: Sequence[ReplicaInfo], *, follows_prefixes: bool) -> None:
        self._replicas = replicas
        self._follows_prefixes = follows_prefixes
        self._clock = count()

    def mark_up(self, replica: ReplicaInfo) -> None:
        """A restarted replica starts level with the others, or it would draw chats away from their caches."""
        others = (other.recently_stored for other in self._replicas if other.is_up)
        replica.recently_stored, replica.is_up = min(others, default=0.0), True

    def assign(
        self,
        request: EngineRequest,
        hashes: Sequence[str],
        *,
        is_prefilled: bool = False,
        pulls: bool = False,
        fingerprint: str | None = None,
    ) -> Assignment | None:
        """Chooses the replicas for a request.

        None if no replica is up. When none of the right role is, any other does the whole of the work.

        A request that `is_prefilled` runs to its end, if possible on a replica with the same `fingerprint`.
        """
        up = [each for each in self._replicas if each.is_up]
        if not up:
            return None
        length = len(request.prompt) + request.max_tokens
        fitting = [each for each in up if each.max_model_len >= length] or up
        takes_it = ReplicaInfo.takes_decodes if is_prefilled else ReplicaInfo.takes_prefills
        pools = request.pool_from is not None
        of_role = list(filter(ReplicaInfo.takes_pooling if pools else takes_it, fitting))
        if fingerprint:
            alike = [each for each in fitting if each.fingerprint == fingerprint]
            of_role = [each for each in of_role if each in alike] or (of_role if pulls else alike) or of_role
        decoders = [each for each in fitting if each.role != "prefill"]
        candidates = of_role or decoders or fitting

        reusable = hashes if request.prompt_logprobs is None else ()

        def missing(replica: ReplicaInfo) -> int:
            if pulls:  # A recurrent state comes along in any case.
                return len(request.prompt) - BLOCK_TOKENS * replica.cached_blocks(hashes, with_pending=True)
            return len(request.prompt) - BLOCK_TOKENS * replica.reusable_blocks(reusable)

        def cost(replica: ReplicaInfo) -> float:
            waiting = replica.pending_tokens + replica.sequences * min(request.max_tokens, _USUAL_OUTPUT)
            tokens = missing(replica) + replica.recently_stored / _COMPUTE_COST
            return waiting + tokens * (_TRANSFER_COST if pulls else _COMPUTE_COST)

        if self._follows_prefixes:
            crowd = _CROWD_FACTOR * min(each.sequences for each in candidates) + _CROWD_SLACK
            candidates = [each for each in candidates if each.sequences <= crowd]
        chosen = min(candidates, key=lambda it: (cost(it) if self._follows_prefixes else 0, it.last_chosen))

        chosen.last_chosen = next(self._clock)
        for each in candidates:
            each.recently_stored *= _STORED_DECAY
        chosen.recently_stored += min(missing(chosen), _MOST_STORED)
        can_hand_off = bool(of_role and decoders) and chosen.role != "both"
        is_prefill = can_hand_off and not is_prefilled and request.max_tokens > 1
        sequences = request.beam_width or request.choices
        return Assignment(chosen, hashes, 0 if pulls else missing(chosen), sequences, is_prefill, pools)
