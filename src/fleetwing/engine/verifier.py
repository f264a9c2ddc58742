"""Speculation inside a step: guesses get slots and draws, and those that the model confirms are kept.

Each guess is given the very draw that plain decoding would make if the answer came to it, random number
included. A guess is kept only if it equals what its parent drew, so nothing here can change an answer.
"""

from contextlib import suppress

from fleetwing.backends.step import LogitEdits, ModelRunner, SampleRequest, SampleResult
from fleetwing.cache.blocks import OutOfBlocks, SequenceBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.sequence import RequestFailure, Sequence
from fleetwing.engine.strategies.rules import DecodeRules
from fleetwing.engine.strategies.sampling import SamplingStrategy
from fleetwing.speculation.drafters.base import ROOT, DraftState, DraftTree, VerifiedDraft
from fleetwing.speculation.speculator import Speculator

# A guess needs the last token, so the device idles while a round is planned. Where steps could overlap
# instead, rounds that gain less than this many tokens a sequence are followed by a rest of some steps.
_LEAST_GAIN = 0.1
_REST_STEPS = 8
_SMOOTHING = 0.2


class Verifier:
    def __init__(
        self,
        speculator: Speculator,
        cache: KVCacheCoordinator,
        runner: ModelRunner,
        step_tokens: int,
        *,
        rests: bool,
    ) -> None:
        self.speculator = speculator
        self._cache = cache
        self._runner = runner
        self._step_tokens = step_tokens
        self._tracks: dict[int, tuple[SequenceBlocks, DraftState]] = {}
        self._rest_steps = _REST_STEPS if rests else 0
        self._resting = 0
        self._gain = 1.0

    def waits_for(self, sequence: Sequence) -> bool:
        """Whether the next step is to guess at what follows the token that it is drawing."""
        return not self._resting and sequence.task.request.speculate

    def draft(self, batch: list[Sequence]) -> dict[int, DraftState]:
        """The tracks of this step's round, by the ids of their sequences."""
        for id, (blocks, track) in list(self._tracks.items()):
            if self._cache.live.get(id) is not blocks:  # It has ended, or been preempted.
                del self._tracks[id]
                self.speculator.forget(track)
        if self._resting:
            self._resting -= 1
            return {}
        tracks, rows = {}, 0
        for sequence in batch:
            blocks, choice = sequence.blocks, sequence.strategy
            rows += blocks.length - blocks.computed
            if (
                isinstance(choice, SamplingStrategy)
                and choice.takes_guesses
                and blocks.length == len(sequence.tokens)
            ):
                track = tracks[sequence.id] = self._track(sequence)
                track.computed, track.tree = blocks.computed, DraftTree()
                track.generated = choice.rules.generated
                track.room = sequence.task.request.max_tokens - track.generated - 1
        spare_rows = self._step_tokens - rows
        if tracks and spare_rows and self.speculator.propose(list(tracks.values()), rows, spare_rows):
            return tracks
        if tracks:
            self._resting = self._rest_steps
        return {}

    def settle(self, gain: float, step_seconds: float) -> None:
        """Ends a round in which each sequence kept `gain` guesses, on average."""
        if step_seconds > 0:
            self.speculator.settle(step_seconds)
        self._gain += _SMOOTHING * (gain - self._gain)
        if self._gain < _LEAST_GAIN:
            self._resting = self._rest_steps

    def attach(self, sequence: Sequence, track: DraftState, samples: list[SampleRequest]) -> None:
        """Settles the tree, and adds its draws after the sequence's own, which is the last of `samples`."""
        if self.speculator.runner_ups:
            samples[-1] = samples[-1]._replace(candidates=self.speculator.runner_ups)
        if not track.tree:
            return
        choice, root = sequence.strategy, samples[-1]
        assert isinstance(choice, SamplingStrategy)
        edits: list[LogitEdits | None] = [None] * len(track.tree)
        if choice.rules.edit_logits:
            track.tree, edits = _follow_rules(track.tree, choice.rules, root.edits)
        granted = self._grant(sequence, len(track.tree))
        if granted < len(track.tree):
            track.tree = track.tree.select(range(granted))
        positions = [len(sequence.tokens)]  # of the token that the root draws, and then of each node's
        for node, parent in enumerate(track.tree.parents):
            positions.append(positions[parent + 1] + 1)
            samples.append(choice.draw_at(root.row + 1 + node, positions[-1], edits[node], root.candidates))

    def accept(
        self, sequence: Sequence, track: DraftState, results: list[SampleResult]
    ) -> tuple[list[SampleResult], list[SampleResult]]:
        """Leaves the confirmed guesses in line after the known tokens, and gives back the others' slots.

        Gives the results of the sequence's own draws, and what each confirmed guess drew.
        """
        tree = track.tree
        own = len(results) - len(tree)
        sampled = results[own - 1 :]  # after the root, which is node -1, and then after each node
        path, node = [], ROOT
        while (child := tree.children.get((node, sampled[node + 1].token))) is not None:
            path.append(child)
            node = child
        self.speculator.learn(VerifiedDraft(track, sampled, path))
        start = len(sequence.tokens)
        if moves := [(start + node, start + depth) for depth, node in enumerate(path) if node != depth]:
            for table in sequence.blocks.tables:
                self._runner.move_slots(table.pool.group, table.slots, moves)
        if len(path) < len(tree):
            self._cache.roll_back(sequence.id, len(tree) - len(path))
        return results[:own], [sampled[node + 1] for node in path]

    def _track(self, sequence: Sequence) -> DraftState:
        if sequence.id not in self._tracks:
            blocks, request = sequence.blocks, sequence.task.request
            tables = [table.slots for table in blocks.tables]
            salt = request.salt_at(len(request.prompt))
            track = DraftState(
                sequence.tokens, tables, salt, sequence.hashes.adapter, not request.temperature
            )
            if sequence.task.layout:
                track.extra_ids = sequence.task.layout.extra_ids
            self._tracks[sequence.id] = blocks, track
        return self._tracks[sequence.id][1]

    def _grant(self, sequence: Sequence, nodes: int) -> int:
        """A guess preempts no one. With no block free, the tree gets the rest of the sequence's last."""
        try:
            self._cache.allocate_slots(sequence.id, nodes)
        except OutOfBlocks:
            nodes = -sequence.blocks.length % self._cache.block_tokens
            self._cache.allocate_slots(sequence.id, nodes)
        return nodes


def _follow_rules(
    tree: DraftTree, rules: DecodeRules, edits: LogitEdits | None
) -> tuple[DraftTree, list[LogitEdits | None]]:
    """Drops the guesses after which no token would be drawn, and works out the edits after each other one."""
    states = {ROOT: (rules, edits)}
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        if parent in states and rules.effort.has_time_to_spare and _allows(states[parent][1], token):
            with suppress(RequestFailure):  # It fails again if the answer really comes this way.
                after = states[parent][0].fork()
                if not after.accept(token) and after.forced() < 0:
                    states[node] = after, after.edits()
    del states[ROOT]
    return tree.select(states), [edits for _, edits in states.values()]


def _allows(edits: LogitEdits | None, token: int) -> bool:
    if edits is None or edits.allowed is None:
        return True
    word, bit = divmod(token, 32)
    return word < len(edits.allowed) and bool((int(edits.allowed[word]) >> bit) & 1)
