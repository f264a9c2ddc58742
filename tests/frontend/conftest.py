import threading

import pytest

from fleetwing import LLM
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.runtime import Runtime


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, threads=1) as llm:
        yield llm


@pytest.fixture
def submitted(monkeypatch):
    """Every request that is handed to an engine, so that a test can see how an abandoned one ended."""
    processors = []
    submit = Runtime.submit

    def record(runtime, batch):
        submit(runtime, batch)
        processors.extend(batch)

    monkeypatch.setattr(Runtime, "submit", record)
    return processors


class Brake:
    def __init__(self):
        self.reached = threading.Event()
        self.released = threading.Event()


@pytest.fixture
def brake(monkeypatch):
    """Holds the engine just after the first token, so that what a test does next cannot come too late."""
    brake = Brake()
    on_token = OutputProcessor.on_token

    def hold(processor, choice, sampled):
        stop = on_token(processor, choice, sampled)
        brake.reached.set()
        brake.released.wait(60)
        return stop

    monkeypatch.setattr(OutputProcessor, "on_token", hold)
    yield brake
    brake.released.set()
