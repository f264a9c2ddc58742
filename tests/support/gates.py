"""Ways for a test to keep step with a server's threads."""

import threading
import time

PATIENCE = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Gate:
    """Stands before the back end's steps, so that what a test does next cannot come too late."""

    def __init__(self, runner):
        self.steps = 0
        self.holding = threading.Event()
        self.failure = None
        self._hold_at = None
        self._opened = threading.Event()
        self._step = runner.step
        runner.step = self._pass

    def hold_after(self, steps):
        self._opened.clear()
        self._hold_at = self.steps + steps

    def open(self):
        self._hold_at = None
        self._opened.set()

    def _pass(self, step):
        if self.steps == self._hold_at:
            self.holding.set()
            self._opened.wait(PATIENCE)
            self.holding.clear()
        if self.failure:
            raise self.failure
        self.steps += 1
        return self._step(step)
