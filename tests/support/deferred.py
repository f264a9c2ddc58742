"""Makes any runner overlap as lazily as the contract allows, and holds its caller to that contract."""

import copy
from collections import deque

from fleetwing.backends.base import BlocksLost


class _Handle:
    device_seconds = None

    def __init__(self, owner, step):
        self.owner, self.step, self.sampled = owner, step, None

    def result(self):
        return self.owner.collect(self)


class _DeferredStore:
    def __init__(self, owner):
        self.owner = owner

    def __getattr__(self, name):
        return self.owner.in_order(self.owner.inner.store, name)

    def allocate(self, blocks):
        self.owner.forget_steps()
        self.owner.inner.store.allocate(blocks)


class Deferred:
    """A step runs only when its result is asked for, or when a later call must see its effects."""

    overlaps = True

    def __init__(self, inner):
        self.inner, self.store = inner, _DeferredStore(self)
        self.launched = []  # each step, and whether another was outstanding
        self.loses = lambda: None  # asked wherever a loss can show; may give a BlocksLost
        self.losses = 0
        self._outstanding = deque()
        self._last = []
        self._loss = None

    @property
    def overlapped(self):
        return sum(is_ahead for _, is_ahead in self.launched)

    @property
    def placeholders(self):
        return sum(token < 0 for step, _ in self.launched for token in step.token_ids)

    def __getattr__(self, name):
        return self.in_order(self.inner, name)

    def in_order(self, target, name):
        member = getattr(target, name)
        if not callable(member) or name == "clock":
            return member

        def call(*arguments):
            if name in ("taps", "export_blocks"):
                self._check()
            self._run(self._outstanding)
            return member(*arguments)

        return call

    def forget_steps(self):
        self._outstanding.clear()
        self._loss = None

    def step(self, step):
        self._check()
        assert len(self._outstanding) < 2
        assert self._outstanding or min(step.token_ids) >= 0
        self.launched.append((copy.deepcopy(step), bool(self._outstanding)))
        self._outstanding.append(_Handle(self, self.launched[-1][0]))
        return self._outstanding[-1]

    def collect(self, handle):
        self._check()
        assert handle is self._outstanding.popleft()
        self._run([handle])
        return handle.sampled

    def _run(self, handles):
        for handle in handles:
            if handle.sampled is None:
                handle.sampled = self._last = self.inner.step(handle.step.resolved(self._last)).result()

    def _check(self):
        if not self._loss and (loss := self.loses()):
            self._loss, self.losses = loss, self.losses + 1
        if self._loss:
            raise BlocksLost(str(self._loss), is_final=self._loss.is_final)
