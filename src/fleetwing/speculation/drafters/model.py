"""Drafts from a model: a small one with the same vocabulary, or a head (EAGLE or MTP).

`DraftModel` runs it over a paged cache of its own. It computes nothing until it is asked for drafts, and then
catches up with the sequence. `ModelDrafter` grows trees from it a level at a time, continuing the likeliest
nodes of each.
"""

import itertools
import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import KVGroup, ModelRunner
from fleetwing.backends.step import BLOCK_TOKENS, MOST_RECURRENT_NODES, SampleRequest, Step
from fleetwing.backends.store import JoinedStore, PayloadStore
from fleetwing.cache.blocks import OutOfBlocks, SequenceBlocks
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
from fleetwing.ir.cache_spec import CacheSpec, attention_spec
from fleetwing.ir.program import Program
from fleetwing.speculation.drafters.base import (
    ROOT,
    AcceptanceRates,
    DraftBudget,
    DraftState,
    DraftTree,
    Offers,
    TokenPath,
    VerifiedDraft,
    rates_by_salt,
)

STEP_TOKENS = 128  # the most in one step of the draft model
_DEAR = 0.7  # At a higher price for a row, too few tokens are sure enough to repay the draft's own rows.
_PLENTY = 2.5  # A tree that already promises so many tokens is not worth a draft's steps.
_LEAST_ROOM = 1 / 16  # of the tokens that a draft must first read; a shorter answer cannot repay that
_USUAL_ANSWER = 256  # tokens; `max_tokens` is often far more than an answer takes
_SMOOTHING = 0.05
_RECENT_TOKENS = 48
_MOST_UNLISTED = 1 / 4  # A text with a larger share of those outside the shortlist gets all logits.

Candidates = list[tuple[int, float]]  # ids of the base model with their log-probabilities, best first


class TreeLevel(NamedTuple):
    """The nodes of one tree to continue. `parents` number the nodes that the round has continued so far."""

    draft: DraftState
    paths: list[TokenPath]  # the likeliest first
    parents: list[int]


@dataclass(slots=True, eq=False)
class _DraftSequence:
    """One sequence in the draft model's own cache."""

    draft: DraftState
    id: int
    blocks: SequenceBlocks
    is_new: bool = True
    # Of the present round:
    parents: list[int] = field(default_factory=list)  # of the nodes that have slots
    hidden: list[NDArray[np.float32]] = field(default_factory=list)  # a head's; the root's, then each node's


class _DraftRows(NamedTuple):
    """One sequence's part of a draft model's step. Its slots are allocated already."""

    seq: _DraftSequence
    tokens: list[int]
    samples: int  # for so many of the last rows


class DraftModel:
    """A draft's runner and cache. Given `features`, it is a head.

    A head's position n pairs the base model's features at n with token n + 1. A `shortlist` says that the
    runner's `vocab_map` is the first so many ids, and is only there to save time.
    """

    def __init__(
        self,
        runner: ModelRunner,
        vocab_size: int,
        token_ids: Sequence[int],
        features: PayloadStore | None = None,
        shortlist: int = 0,
    ) -> None:
        self.runner = runner
        self.prefill_seconds = 0.0
        self._vocab_size = vocab_size  # of its embedding, which padding can make shorter than the base's
        self._token_ids = token_ids  # the base model's id for each logit that has one
        self._features = features
        self._shortlist = shortlist
        self._shift = int(features is not None)
        # One block table serves all its attention, whatever the windows. A recurrent state has a second.
        self._tables = [int(group.is_recurrent) for group in runner.store.groups]
        self._is_recurrent = any(self._tables)
        self._sequences: dict[DraftState, _DraftSequence] = {}
        self._ids = itertools.count()

    def allocate(self, blocks: int, states: int, step_tokens: int, reuse: bool) -> None:
        """Makes its cache. Under a window, `blocks` hold a sequence only in chunks of `step_tokens`."""
        self._chunk = min(step_tokens, STEP_TOKENS)
        store = JoinedStore((self.runner.store, self._tables))
        plans = [GroupPlan(group.spec, states if group.is_recurrent else blocks) for group in store.groups]
        store.allocate([plan.blocks for plan in plans])
        self._cache = KVCacheCoordinator(
            plans,
            store,
            block_tokens=BLOCK_TOKENS,
            step_tokens=self._chunk,
            # What a head makes of features that have left the window is of no use to a shorter prompt.
            reuse=reuse and not (self._features and plans[0].spec.window),
        )

    def begin(
        self, drafts: list[DraftState], children: int, prefill_tokens: float
    ) -> dict[DraftState, Candidates]:
        """Starts a round: what may follow each sequence that it can catch up with."""
        # A head needs the features of every token but the last, and forced tokens have none yet.
        ready = [draft for draft in drafts if not self._features or draft.computed == len(draft.tokens) - 1]
        roots: dict[DraftState, Candidates] = {}
        known = [seq for draft in ready if draft in self._sequences and (seq := self._follow(draft))]
        prefill_tokens = self._catch_up(sorted(known, key=_uncomputed), children, prefill_tokens, roots)
        for draft in ready:  # One by one, so that each finds what it shares with the last in the cache.
            if prefill_tokens > 0 and draft not in self._sequences and (seq := self._follow(draft)):
                prefill_tokens = self._catch_up([seq], children, prefill_tokens, roots)
        return roots

    def backlog(self, draft: DraftState) -> int:
        """How many tokens it would have to read first, at most."""
        seq = self._sequences.get(draft)
        return len(draft.tokens) - (seq.blocks.computed if seq else 0)

    def extend(self, levels: list[TreeLevel], children: int) -> dict[DraftState, list[Candidates]]:
        """What may follow the nodes of each level, or as many of its first ones as there is room for."""
        batches: list[list[_DraftRows]] = [[]]
        most = MOST_RECURRENT_NODES if self._is_recurrent else STEP_TOKENS
        for draft, paths, parents in levels:
            seq, tokens, samples = self._sequences[draft], [path[-1] for path in paths], len(paths)
            if self._is_recurrent:  # No state is kept for a node, so its ancestors run again.
                self._drop_tree(seq)
                tree, samples = _with_ancestors(paths, most)
                tokens, parents = tree.tokens, tree.parents
            if self._allocate_slots(seq, len(tokens)):
                seq.parents += parents
                if sum(len(rows.tokens) for rows in batches[-1]) + len(tokens) > most:
                    batches.append([])
                batches[-1].append(_DraftRows(seq, tokens, samples))
        return {
            rows.seq.draft: found
            for batch in batches
            for rows, found in zip(batch, self._run(batch, children), strict=True)
        }

    def end(self, draft: DraftState) -> None:
        """Ends a round. Accepted tokens are computed again in the next, where their rows are nearly free."""
        self._drop_tree(self._sequences[draft])

    def forget(self, draft: DraftState) -> None:
        if seq := self._sequences.pop(draft, None):
            self._cache.release(seq.id)

    def _drop_tree(self, seq: _DraftSequence) -> None:
        if seq.parents:
            self._cache.roll_back(seq.id, len(seq.parents))
        seq.parents, seq.hidden = [], []

    def _catch_up(
        self,
        behind: list[_DraftSequence],
        children: int,
        allowance: float,
        roots: dict[DraftState, Candidates],
    ) -> float:
        """Computes what these sequences lack, and fills `roots`. Returns the rest of the token allowance."""
        while behind and allowance > 0:
            started, batch, room = time.perf_counter(), [], STEP_TOKENS
            while behind and room and allowance > 0:
                seq, missing = behind[0], _uncomputed(behind[0])
                count, start = int(min(missing, room, self._chunk, allowance)), seq.blocks.computed
                if self._allocate_slots(seq, count):
                    tokens = seq.blocks.hashes.tokens[start : start + count]
                    batch.append(_DraftRows(seq, tokens, samples=int(count == missing)))
                    room -= count
                    allowance -= count - (count == missing)
                    if count < missing:
                        break
                else:
                    self.forget(seq.draft)
                del behind[0]
            is_prefill = any(rows.seq.is_new for rows in batch)
            for (seq, _, _), found in zip(batch, self._run(batch, children), strict=True):
                self._cache.commit(seq.id, seq.blocks.length)
                if found:
                    roots[seq.draft], seq.is_new = found[0], False
            if is_prefill:
                self.prefill_seconds += time.perf_counter() - started
        return allowance

    def _follow(self, draft: DraftState) -> _DraftSequence | None:
        if seq := self._sequences.get(draft):
            tokens = seq.blocks.hashes.tokens
            tokens += draft.tokens[len(tokens) + self._shift :]
            return seq
        hashes = TokenHashes(
            draft.tokens[self._shift :],
            BLOCK_TOKENS,
            adapter=draft.adapter if self._features else None,
            salt=repr((draft.salt, draft.tokens[: self._shift])),
            # A draft sees only an image's placeholders, but a head's features come from its pixels.
            extra_ids=draft.extra_ids if self._features else (),
        )
        id, prompt_length = next(self._ids), len(hashes.tokens) - draft.generated
        try:
            blocks = self._cache.admit(id, hashes, prompt_length=prompt_length, boundaries=draft.boundaries)
        except OutOfBlocks:
            return None
        return self._sequences.setdefault(draft, _DraftSequence(draft, id, blocks))

    def _allocate_slots(self, seq: _DraftSequence, tokens: int) -> bool:
        try:
            self._cache.allocate_slots(seq.id, tokens)
        except OutOfBlocks:
            return False
        return True

    def _run(self, batch: list[_DraftRows], children: int) -> list[list[Candidates]]:
        if not batch:
            return []
        step = Step([], [0], [], [])
        is_unlisted = any(self._is_unlisted(rows.seq.draft) for rows in batch)
        sample = partial(SampleRequest, candidates=children, in_prompt=is_unlisted)
        for seq, tokens, samples in batch:
            step.token_ids += [token if token < self._vocab_size else 0 for token in tokens]
            end = len(step.token_ids)
            step.query_offsets.append(end)
            step.context_lengths.append(seq.blocks.length)
            step.trees.append(seq.parents)
            step.samples += map(sample, range(end - samples, end))
        self._cache.fill_step(step, [rows.seq.blocks for rows in batch])
        step.block_tables = [step.block_tables[table] for table in self._tables]
        if self._features:
            step.features = self._gather_features(batch, self._features)
        sampled = iter(self.runner.step(step).result())
        if self._features:
            hidden = iter(self.runner.taps(len(step.samples)))
            for rows in batch:
                rows.seq.hidden += itertools.islice(hidden, rows.samples)
        ids = self._token_ids
        return [
            [
                [(ids[index], logprob) for index, logprob, _ in row.candidates if index < len(ids)]
                for row in itertools.islice(sampled, rows.samples)
            ]
            for rows in batch
        ]

    def _is_unlisted(self, draft: DraftState) -> bool:
        """Whether the shortlist would miss much of this text, as with a language whose tokens come late."""
        recent = draft.tokens[-_RECENT_TOKENS:] if self._shortlist else []
        return sum(token >= self._shortlist for token in recent) > _MOST_UNLISTED * len(recent)

    def _gather_features(self, batch: list[_DraftRows], payload: PayloadStore) -> NDArray[np.float32]:
        """The payload goes in the first columns, and a head's own state in the last. They may be the same."""
        total = sum(len(rows.tokens) for rows in batch)
        features = np.zeros((total, self.runner.program.feature_width), np.float32)
        row = 0
        for seq, tokens, _ in batch:
            own, blocks = features[row : row + len(tokens)], seq.blocks
            row += len(tokens)
            if seq.parents:
                own[:, -len(seq.hidden[0]) :] = [seq.hidden[p - ROOT] for p in seq.parents[-len(tokens) :]]
            else:
                own[:, : payload.width] = payload.read(seq.draft.tables, blocks.computed, blocks.length)
        return features


def _uncomputed(seq: _DraftSequence) -> int:
    return len(seq.blocks.hashes.tokens) - seq.blocks.computed


def _with_ancestors(paths: list[TokenPath], most: int) -> tuple[DraftTree, int]:
    """A tree of at most `most` nodes that ends with the first few of these, of one depth, and how many."""
    tree, leaves = DraftTree(), list[tuple[int, int]]()
    for path in paths:
        size, parent = len(tree), ROOT
        for token in path[:-1]:
            parent = tree.add(token, parent, 0, None)
        if len(tree) + len(leaves) >= most:
            tree = tree.select(range(size))
            break
        leaves.append((path[-1], parent))
    for token, parent in leaves:
        tree.add(token, parent, 0, None)
    return tree, len(leaves)


class _Node(NamedTuple):
    """A node that the draft model could continue."""

    chance: float
    place: int  # in the tree
    path: TokenPath
    parent: int  # as the draft numbers the nodes that it has continued


@dataclass(slots=True)
class _Round:
    """One tree while it grows."""

    rates: AcceptanceRates
    offers: Offers = field(default_factory=dict)
    frontier: list[_Node] = field(default_factory=list)
    continued: int = 0


class ModelDrafter:
    """Drafts with a `DraftModel`, as deep as each level promises to repay its time."""

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._rates = rates_by_salt()
        self._rounds: dict[DraftState, _Round] = {}
        self._level_seconds = 0.0
        self._best_share = 0.5  # how likely a node's best child usually is, given the node

    @property
    def prefill_seconds(self) -> float:
        return self._model.prefill_seconds

    def runner_ups(self, budget: DraftBudget) -> int:
        return 0

    def propose(self, drafts: list[DraftState], budget: DraftBudget) -> None:
        drafts = [draft for draft in drafts if draft.room and self._can_repay_round(draft, budget)]
        self._rounds = {}
        roots = self._model.begin(drafts, budget.shape.children, budget.prefill_tokens)
        for draft, candidates in roots.items():
            self._rounds[draft] = _Round(self._rates(draft.salt, draft.is_greedy))
            self._add(draft, _Node(1.0, ROOT, (), ROOT), ROOT, candidates, budget)
        for _ in range(budget.shape.levels - 1):
            if not self._add_level(budget):
                break
        for draft in self._rounds:
            self._model.end(draft)

    def learn(self, verified: VerifiedDraft) -> None:
        if round := self._rounds.get(verified.draft):
            round.rates.learn(round.offers, verified.taken)

    def forget(self, draft: DraftState) -> None:
        self._model.forget(draft)

    def _can_repay_round(self, draft: DraftState, budget: DraftBudget) -> bool:
        if not budget.prices:
            return True
        to_come = min(draft.room, _USUAL_ANSWER + draft.generated)
        can_repay = to_come >= _LEAST_ROOM * self._model.backlog(draft)
        return can_repay and budget.price(0) < _DEAR and sum(draft.tree.chances) < _PLENTY

    def _add_level(self, budget: DraftBudget) -> bool:
        chosen: dict[DraftState, list[_Node]] = {}
        gain = 0.0
        for draft, round in self._rounds.items():
            best, round.frontier = sorted(round.frontier, reverse=True)[: budget.shape.children], []
            price = budget.price(sum(chance > self._best_share / 2 for chance in draft.tree.chances))
            if nodes := [node for node in best if node.chance * self._best_share >= price]:
                chosen[draft] = nodes
                gain += sum(node.chance * self._best_share - price for node in nodes)
        if not chosen or gain < self._level_seconds * budget.tokens_per_second:
            self._level_seconds *= 1 - _SMOOTHING / 10  # so that one slow reading is not final
            return False
        started = time.perf_counter()
        levels = [
            TreeLevel(draft, [node.path for node in nodes], [node.parent for node in nodes])
            for draft, nodes in chosen.items()
        ]
        for draft, found in self._model.extend(levels, budget.shape.children).items():
            round = self._rounds[draft]
            for node, candidates in zip(chosen[draft], found, strict=False):
                self._add(draft, node, round.continued, candidates, budget)
                round.continued += 1
        self._level_seconds += _SMOOTHING * (time.perf_counter() - started - self._level_seconds)
        return True

    def _add(
        self, draft: DraftState, node: _Node, number: int, candidates: Candidates, budget: DraftBudget
    ) -> None:
        """Adds a node's children. With prices their chances are acceptance rates, else the draft's own."""
        round, tree = self._rounds[draft], draft.tree
        offers: list[tuple[int, Hashable]] = []
        for rank, (token, logprob) in enumerate(candidates):
            share = min(math.exp(logprob), 1.0)
            if budget.prices:
                kind = rank == 0, int(10 * share), (node.place, token) in tree.children
                known = round.rates.chance(kind)
                share = round.rates.start(kind, share) if known is None else known
                offers.append((token, kind))
                if rank == 0:
                    self._best_share += _SMOOTHING * (share - self._best_share)
            chance, path = node.chance * share, (*node.path, token)
            place = tree.add(token, node.place, chance, self)
            if len(path) < draft.room:
                round.frontier.append(_Node(chance, place, path, number))
        round.offers[node.path] = offers


def within_window(program: Program, group: KVGroup) -> Program:
    """Narrows a draft's attention to the window of `group`, since it gets only as many blocks as that."""
    window, sinks = group.spec.window, group.spec.sink_tokens

    def narrowed(spec: CacheSpec) -> CacheSpec:
        fits = window is None or (spec.window and spec.window <= window - sinks)
        return spec if fits else attention_spec(window, sinks)

    return program.with_cache(narrowed)
