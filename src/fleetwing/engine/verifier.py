"""Speculation inside a step: draft tokens get slots and samples, and those that prove right are kept.

Each draft token gets the very sample request that plain decoding would make if the answer came to it, random
number included. It is kept only if it equals what its parent sampled, so nothing here can change an answer.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from fleetwing.backends.step import LogitEdits, SampleRequest, SampleResult
from fleetwing.cache.blocks import OutOfBlocks, SequenceBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.sequence import RequestFailure, SchedulerOutput, Sequence
from fleetwing.engine.strategies.rules import DecodeRules
from fleetwing.engine.strategies.sampling import SamplingStrategy
from fleetwing.speculation.drafters.base import ROOT, DraftState, DraftTree, VerifiedDraft
from fleetwing.speculation.speculator import Speculator

# A draft needs the last token, so the device idles while a round is planned. Where steps could overlap
# instead, rounds that gain less than this many tokens a sequence are followed by a rest of some steps.
_LEAST_GAIN = 0.1
_REST_STEPS = 8
_SMOOTHING = 0.2


@dataclass(eq=False)
class Verifier:
    """The engine's side of speculation. A round is `propose`, `attach`, a step, `accept`, `end_round`."""

    speculator: Speculator
    cost_model: CostModel
    cache: KVCacheCoordinator
    max_step_tokens: int
    most_nodes: int  # in all of a step's trees
    rests: bool  # whether steps without drafts could overlap
    _drafts: dict[int, tuple[SequenceBlocks, DraftState]] = field(default_factory=dict)  # by sequence
    _resting: int = 0  # steps until the next round
    _gain: float = 1.0  # the draft tokens that a sequence has kept, in recent rounds

    def waits_for(self, sequence: Sequence) -> bool:
        """Whether the next step is to draft after the token that this one is sampling."""
        return not self._resting and sequence.group.request.speculate

    def propose(self, output: SchedulerOutput) -> bool:
        """Gives a draft to each scheduled sequence that can take one. False if this step has no round."""
        for id, (blocks, draft) in list(self._drafts.items()):
            if self.cache.live.get(id) is not blocks:  # It has finished, or been preempted.
                del self._drafts[id]
                self.speculator.forget(draft)
        if self._resting:
            self._resting -= 1
            return False
        drafts = []
        for scheduled in output.scheduled:
            sequence, strategy = scheduled.sequence, scheduled.sequence.strategy
            is_last_chunk = scheduled.end == len(sequence.tokens)
            if is_last_chunk and isinstance(strategy, SamplingStrategy) and strategy.takes_drafts:
                scheduled.draft = draft = self._draft_state(sequence)
                draft.computed, draft.generated = scheduled.start, strategy.rules.generated
                draft.room = sequence.group.request.max_tokens - draft.generated - 1
                drafts.append(draft)
        if not drafts:
            return False
        seconds = self._plain_seconds(output)
        spare_rows = min(self.max_step_tokens - output.num_tokens, self.most_nodes)
        for draft in drafts:
            draft.tree = DraftTree()
        if spare_rows > 0 and self.speculator.propose(drafts, output.num_tokens, seconds, spare_rows):
            output.num_speculating = len(drafts)
        else:
            self._resting = _REST_STEPS if self.rests else 0
            for scheduled in output.scheduled:
                scheduled.draft = None
        return output.num_speculating > 0

    def attach(self, sequence: Sequence, draft: DraftState, samples: list[SampleRequest]) -> list[int]:
        """Gives the tree its slots, and adds its samples after the sequence's own. Returns its tokens."""
        if self.speculator.runner_ups > samples[-1].candidates:
            samples[-1] = samples[-1]._replace(candidates=self.speculator.runner_ups)
        if not draft.tree:
            return []
        strategy, root = sequence.strategy, samples[-1]
        assert isinstance(strategy, SamplingStrategy)
        edits: list[LogitEdits | None] = [None] * len(draft.tree)
        if strategy.rules.edits_logits:
            draft.tree, edits = _follow_rules(draft.tree, strategy.rules, root.edits)
        granted = self._allocate_slots(sequence, len(draft.tree))
        if granted < len(draft.tree):
            draft.tree = draft.tree.select(range(granted))
        positions = [len(sequence.tokens)]  # of the token that the root samples, and then of each node's
        for node, parent in enumerate(draft.tree.parents):
            positions.append(positions[parent + 1] + 1)
            samples.append(
                strategy.sample_at(root.row + 1 + node, positions[-1], edits[node], root.candidates)
            )
        return draft.tree.tokens

    def accept(
        self, sequence: Sequence, draft: DraftState, results: list[SampleResult]
    ) -> tuple[list[SampleResult], list[SampleResult]]:
        """Moves the accepted path into line after the known tokens, and frees the other nodes' slots.

        Returns the results of the sequence's own samples, and what was sampled after each accepted token.
        """
        tree = draft.tree
        own = len(results) - len(tree)
        sampled = results[own - 1 :]  # after the root, which is node -1, and then after each node
        path, node = [], ROOT
        while (child := tree.children.get((node, sampled[node + 1].token))) is not None:
            path.append(child)
            node = child
        self.speculator.learn(VerifiedDraft(draft, sampled, path))
        self.cache.keep_path(sequence.id, len(tree), path)
        return results[:own], [sampled[node + 1] for node in path]

    def end_round(self, gain: float, step_seconds: float) -> None:
        """Ends a round in which each sequence kept `gain` draft tokens, on average."""
        if step_seconds > 0:
            self.speculator.end_round(step_seconds)
        self._gain += _SMOOTHING * (gain - self._gain)
        if self._gain < _LEAST_GAIN:
            self._resting = _REST_STEPS if self.rests else 0

    def _plain_seconds(self, output: SchedulerOutput) -> float:
        """The step's time without drafts. The model fits recent steps best, so it starts from their trees."""
        model, seconds, total = self.cost_model, self.cost_model.overhead, 0
        for each in output.scheduled:
            nodes = len(each.draft.tree) if each.draft else 0
            seconds += model.span(each.start, each.end + nodes, each.sequence.hashes, 1 + nodes)
            total += nodes
        return model.without_drafts(seconds, output.num_tokens, total)

    def _draft_state(self, sequence: Sequence) -> DraftState:
        if sequence.id not in self._drafts:
            blocks, request = sequence.blocks, sequence.group.request
            tables = [table.block_ids for table in blocks.tables]
            salt = request.salt_at(len(request.prompt))
            is_greedy = not request.temperature
            draft = DraftState(sequence.tokens, tables, salt, sequence.hashes.adapter, is_greedy)
            draft.boundaries = request.boundaries
            if sequence.group.layout:
                draft.extra_ids = sequence.group.layout.extra_ids
            self._drafts[sequence.id] = blocks, draft
        return self._drafts[sequence.id][1]

    def _allocate_slots(self, sequence: Sequence, nodes: int) -> int:
        """Allocates slots without preempting. With no block free, the tree gets the rest of the last one."""
        try:
            self.cache.allocate_slots(sequence.id, nodes)
        except OutOfBlocks:
            nodes = -sequence.blocks.length % self.cache.block_tokens
            self.cache.allocate_slots(sequence.id, nodes)
        return nodes


def _follow_rules(
    tree: DraftTree, rules: DecodeRules, edits: LogitEdits | None
) -> tuple[DraftTree, list[LogitEdits | None]]:
    """Drops the nodes after which no token would be sampled, and works out the edits after the others."""
    states = {ROOT: (rules, edits)}
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        if parent in states and rules.timer.has_time_to_spare and _allows(states[parent][1], token):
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
