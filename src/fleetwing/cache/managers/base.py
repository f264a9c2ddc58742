"""What the coordinator and the memory plan ask of each cache group.

A manager owns one group's pool, and its table in every sequence. It alone knows what that kind of state needs
to resume from a prefix, and how long it needs each block. The coordinator asks every manager whether a call
can succeed before it lets any of them act, so the methods that act need not check for room.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fleetwing.backends.base import BlockStore
from fleetwing.backends.step import Step
from fleetwing.cache.blocks import BlockTable, SequenceBlocks
from fleetwing.cache.events import BlocksStored, StoredBlock
from fleetwing.cache.hashing import TokenHashes, key_tokens
from fleetwing.cache.pool import BlockPool, KVBlock
from fleetwing.cache.tiers.disk import DiskTier
from fleetwing.cache.tiers.transfer import KVTransfer
from fleetwing.ir.cache_spec import CacheSpec


@dataclass(frozen=True, slots=True)
class Geometry:
    """A group's capacity arithmetic, which assumes no reuse. This one is for a group that keeps every block.

    Position p is always in block p // block_tokens.
    """

    block_tokens: int

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def passed(self, position: int) -> range:
        """The blocks that no token from `position` onwards attends to."""
        return range(0)

    def attended(self, position: int, blocks: int) -> list[int]:
        """Those of the first `blocks` blocks that are not passed at `position`."""
        passed = self.passed(position)
        return [*range(min(passed.start, blocks)), *range(passed.stop, blocks)]

    def beam_blocks(self, length: int, step_tokens: int = 1) -> int:
        """The most that one beam holds at once on its way to `length`, in steps of up to `step_tokens`."""
        return self.blocks(length)

    def request_blocks(self, prompt: int, new_tokens: int, step_tokens: int, beams: int = 1) -> int:
        """The most that a request holds at once: the prompt in steps, then one token a step in each beam."""
        prefill = self.beam_blocks(prompt, step_tokens)
        if not new_tokens:
            return prefill
        length = prompt + new_tokens
        per_beam = self.beam_blocks(length)
        # Beams share what they hold of the prompt's full blocks, and own all they hold after those.
        private = min(self.blocks(length) - prompt // self.block_tokens, per_beam)
        return max(prefill, per_beam + (beams - 1) * private)

    def attention_work(self, start: int, end: int) -> tuple[float, float]:
        """Roughly, the query-key pairs that these positions score, and the keys that they read."""
        return (end - start) * (start + end) / 2, end


class CacheHit(NamedTuple):
    """What one group needs to resume a sequence after its first `tokens`. Finding one changes nothing."""

    tokens: int
    blocks: dict[int, KVBlock | None]  # by index. None is a block on disk, or in the transfer.
    partial: KVBlock | None = None  # the block to copy from, if the hit ends within one
    transfer: KVTransfer | None = None  # If there is one, it has that last block instead.
    partial_file: bytes = b""  # Or that block is on disk, under this hash.
    offered: int = 0  # the length that it was asked for, if it can resume only at a snapshot


class CacheSetup(NamedTuple):
    """What all the managers of one cache are told."""

    store: BlockStore
    block_tokens: int
    disk: DiskTier | None
    reuse: bool
    capacity: int  # the blocks of the widest group
    has_snapshots: bool  # Some group `needs_snapshots`, so hits end only at those.


class CacheManager(ABC):
    """The manager of one cache group."""

    # Whether an `attention_window` would bound what a sequence holds, however long it is.
    is_bounded_by_window: ClassVar[bool] = True
    keeps_prefixes: ClassVar[bool] = True  # whether a block is of any use to another sequence
    needs_snapshots: ClassVar[bool] = False  # whether it can resume only at the lengths where it kept one

    def __init__(self, spec: CacheSpec, pool: BlockPool, setup: CacheSetup) -> None:
        self.pool = pool
        self.group = pool.group
        self.weight = 1  # what one of its blocks counts for in a call's share of the cache
        self._block_store, self._block_tokens, self._disk, self._reuse, _, self._has_snapshots = setup
        self._geometry = self.geometry_of(spec, setup.block_tokens)

    @staticmethod
    @abstractmethod
    def geometry_of(spec: CacheSpec, block_tokens: int) -> Geometry:
        """The arithmetic for a plain sequence."""

    @classmethod
    def planned_geometry(cls, spec: CacheSpec, block_tokens: int) -> Geometry:
        """The arithmetic that is enough for any sequence, by which the pool is sized."""
        return cls.geometry_of(spec, block_tokens) if cls.is_bounded_by_window else Geometry(block_tokens)

    def geometry(self, hashes: TokenHashes) -> Geometry:
        """The arithmetic for one sequence."""
        return self._geometry

    def new_table(self, peak: int) -> BlockTable:
        return BlockTable(peak)

    def attention_work(self, start: int, end: int, hashes: TokenHashes | None) -> tuple[float, float]:
        """As in `Geometry`, for this sequence or for a plain one."""
        return self._geometry.attention_work(start, end)

    def saved_tokens(self, seq: SequenceBlocks) -> int:
        """How many of its reused tokens spare the model their work."""
        return seq.reused

    def fill_step(self, step: Step, batch: Sequence[SequenceBlocks]) -> None:
        """Gives the step what this group's kernels need to know of these sequences."""
        group = self.group
        step.block_tables.append([seq.tables[group].block_ids for seq in batch])

    def headroom(self, live: Iterable[SequenceBlocks]) -> int:
        """The blocks that an admission beside these sequences must leave free."""
        return 0

    def filled_tokens(self, seq: SequenceBlocks) -> int:
        """The least length at which it can leave the sequence cached. Steps have computed that many."""
        return seq.computed

    def ask_for(self, seq: SequenceBlocks, length: int) -> bool:
        """Has the sequence leave a snapshot at this length. False if it needs none, or it is too late."""
        return False

    def keep_end(self, seq: SequenceBlocks, length: int) -> None:  # noqa: B027
        """Makes exactly the first `length` tokens reusable in every tier, as another group has a snapshot."""

    def keep_all(self) -> None:  # noqa: B027
        """Gives the disk tier what it has held back so far, as the cache is about to close."""

    def forget(self) -> None:  # noqa: B027
        """Drops what it keeps of the live sequences, whose blocks are lost."""

    @abstractmethod
    def longest_hit(self, hashes: TokenHashes, tokens: int, reusable: int) -> CacheHit:
        """The longest hit of at most `tokens`. Blocks are compared with the first `reusable` tokens."""

    @abstractmethod
    def hit_at(self, hashes: TokenHashes, tokens: int) -> CacheHit:
        """The full blocks needed to resume after exactly `tokens`, whether the pool has them or not."""

    @abstractmethod
    def lacks(self, block_hash: bytes) -> bool:
        """Whether computing the block with this hash would lengthen a later hit."""

    @abstractmethod
    def blocks_to_admit(self, seq: SequenceBlocks, hit: CacheHit) -> int:
        """The free blocks that a new sequence takes, for this hit and then on its way to its limit."""

    @abstractmethod
    def outlook(self, seq: SequenceBlocks) -> tuple[int, int]:
        """Two bounds that hold up to its limit: on the blocks that it will add, and on all that it holds."""

    @abstractmethod
    def take_hit(self, seq: SequenceBlocks, hit: CacheHit, found: Counter[str]) -> bool:
        """Fills an empty table, and counts the blocks `found` in each tier. False if a file was bad."""

    @abstractmethod
    def check_allocate(self, seq: SequenceBlocks, length: int) -> None:
        """Raises `OutOfBlocks` if `allocate` has no room."""

    @abstractmethod
    def allocate(self, seq: SequenceBlocks, length: int) -> int:
        """Makes the slots from `seq.length` to `length` writable. Returns how far it can then grow."""

    @abstractmethod
    def keep_path(self, seq: SequenceBlocks, start: int, path: Sequence[int]) -> None:
        """Makes these nodes of the tree whose slots begin at `start` the sequence's next tokens."""

    @abstractmethod
    def commit(self, seq: SequenceBlocks, before: int) -> int:
        """Acts on the tokens computed since `before`. Returns the count at which it must be called again."""

    def check_roll_back(self, seq: SequenceBlocks, length: int) -> None:  # noqa: B027 (most kinds always can)
        """Raises `ValueError` if the sequence could not go on from `length`."""

    @abstractmethod
    def roll_back(self, seq: SequenceBlocks, length: int) -> None:
        """Gives back what lies beyond `length` tokens."""

    @abstractmethod
    def fork(self, seq: SequenceBlocks) -> BlockTable:
        """A table that shares this sequence's blocks until either is written. It takes no free block."""

    def reparent(self, seq: SequenceBlocks, parent: SequenceBlocks) -> BlockTable:
        """What `fork(parent)` gives, in place of the table of `seq`, which has computed as many tokens."""
        self.roll_back(seq, 0)
        return self.fork(parent)

    @abstractmethod
    def seal(self, seq: SequenceBlocks) -> None:
        """Makes every computed token reusable, and keeps holding it."""

    @abstractmethod
    def blocks_to_send(self, seq: SequenceBlocks, tokens: int, skip: int) -> list[int]:
        """What another cache needs to resume after `tokens`, if it has seen the first `skip` blocks."""

    def _announce(self, seq: SequenceBlocks, first: int, blocks: list[KVBlock]) -> None:
        """Emits the event for a run of consecutive blocks, from index `first`, that have joined the tree."""
        if not blocks or not self.pool.events.enabled:
            return
        self.pool.events.emit(
            BlocksStored,
            group=self.group,
            parent=seq.hashes.hash(first - 1).hex() if first else None,
            adapter=seq.hashes.adapter,
            blocks=tuple(
                StoredBlock(block.hash.hex(), key_tokens(block.key), block.level, block.retention.priority)
                for block in blocks
            ),
        )
