from contextlib import ExitStack

import pytest
from engine.history_runner import HistoryRunner, start_engine

from fleetwing.config import EngineConfig


@pytest.fixture
def start():
    """Starts an engine on a runner of its own, and closes it after the test."""
    with ExitStack() as cleanup:

        def start(windows=((None, 0),), trained_context=1024, model=HistoryRunner, **options):
            runner = model(windows)
            engine = start_engine(runner, EngineConfig(**options), trained_context, runner.clock)
            cleanup.callback(engine.close)
            return engine, runner

        yield start
