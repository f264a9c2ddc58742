"""Runs the steps of one Graph: one copy to the card, one recorded graph of launches, and one copy back."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fleetwing.backends.cuda.checks import Limits
from fleetwing.backends.cuda.device import Event, Recording
from fleetwing.backends.cuda.kv_layout import KVLayout
from fleetwing.backends.cuda.lowering import LoweredGraph, Shared
from fleetwing.backends.cuda.mailbox import Letter, Mailbox
from fleetwing.backends.cuda.sizes import bucket, power_of_two
from fleetwing.backends.cuda.staging import Shape, Staged, Stager, sections
from fleetwing.ir.program import Embed, Graph, Input, Overlay, Program

logger = logging.getLogger("fleetwing")

_OUTSTANDING_STEPS = 2
_MOST_RECORDINGS = 128


class Sent(NamedTuple):
    letter: Letter
    done: Event


class Runner:
    """A Shape is launched kernel by kernel the first time, which compiles them, and recorded the second."""

    def __init__(
        self,
        shared: Shared,
        graph: Graph,
        layout: KVLayout,
        rows: int,
        vocab_map: Sequence[int] | None = None,
    ) -> None:
        self._shared, self._device, self._graph, self._layout = shared, shared.device, graph, layout
        self._rows = bucket(rows)
        self.lowered = LoweredGraph(shared, graph, layout, self._rows, self._rows)
        matrices = shared.weights.matrices
        tables = (matrices[(op.table,)].height for op in graph.body if isinstance(op, Embed))
        limits = Limits(
            rows=rows,
            tokens=min(tables, default=2**31),
            logits=graph.head.output.width if isinstance(graph, Program) else 0,
            groups=len(layout.groups),
            feature_width=_columns_read(graph, Input),
            overlay_width=_columns_read(graph, Overlay),
        )
        self.stager = Stager(limits, self.lowered.attending.tiling, layout.groups, vocab_map)
        self._mailbox = Mailbox(self._device, _OUTSTANDING_STEPS)
        self._recordings: OrderedDict[Shape, Recording] = OrderedDict()
        self._launched: set[Shape] = set()
        self._can_record = True

    @property
    def nbytes(self) -> int:
        """Without any pool, and with room for its features to arrive."""
        return self.lowered.nbytes + 4 * self._rows * self.stager.limits.feature_width

    def bind(self, pools: Sequence[torch.Tensor]) -> None:
        self._forget()
        self.lowered.attending.pools = pools

    def adapt(self) -> None:
        """Call it after the adapters change."""
        self._forget([shape for shape in self._recordings if shape.adapted])
        self.lowered.adapt()

    def run(self, staged: Staged) -> Sent:
        shape, mailbox, answer_at = staged.shape, self._mailbox, staged.draws.answer_at
        words = mailbox.words
        letter = mailbox.blank(answer_at.stop)
        if mailbox.words is not words:
            self._forget()
        if shape.draws > self.lowered.draws:  # Many choices can share a row.
            pools = self.lowered.attending.pools
            draws = power_of_two(shape.draws)
            self.lowered = LoweredGraph(self._shared, self._graph, self._layout, self._rows, draws)
            self.bind(pools)
        staged.write(letter.words, sections(shape, self.stager.limits))
        mailbox.send(letter, answer_at.start)
        if recording := self._recordings.get(shape) or self._record(shape):
            self._recordings.move_to_end(shape)
            recording.replay()
        else:
            self._launch(shape)
            self._launched.add(shape)
        return Sent(letter, mailbox.seal(letter, answer_at))

    def taps(self, rows: int) -> list[NDArray[np.float32]]:
        """Of a folded tap, the rows that so many tokens fill."""
        buffers = self.lowered.buffers
        return [self._device.download(buffers[tap][: rows // tap.fold]) for tap in self._graph.taps]

    def _launch(self, shape: Shape) -> None:
        words = self._mailbox.words
        views = {name: words[place] for name, place in sections(shape, self.stager.limits).items()}
        self.lowered.launch(shape, views | {"words": words})

    def _record(self, shape: Shape) -> Recording | None:
        if not (self._can_record and shape in self._launched):
            return None
        try:
            recording = self._device.capture(lambda: self._launch(shape))
        except RuntimeError as error:
            logger.warning("Cannot capture a CUDA graph, so steps will be slower: %s", error)
            self._can_record = False
            return None
        if len(self._recordings) == _MOST_RECORDINGS:
            self._forget([next(iter(self._recordings))])
        self._recordings[shape] = recording
        return recording

    def _forget(self, shapes: list[Shape] | None = None) -> None:
        """A recording holds addresses, so it must go when any of them changes. It may still be running."""
        self._device.finish()
        for shape in list(self._recordings) if shapes is None else shapes:
            del self._recordings[shape]
        # Other adapters or buffers can mean other kernels, which cannot be loaded during a capture.
        self._launched = set(self._recordings)


def _columns_read(graph: Graph, kind: type[Input | Overlay]) -> int:
    return max((op.start + op.output.width for op in graph.body if isinstance(op, kind)), default=0)
