"""The names by which requests choose a LoRA adapter."""

import os
import reprlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetwing.checks import check_name
from fleetwing.engine.request import AdapterHandle, EngineClient
from fleetwing.errors import RequestError
from fleetwing.frontend.handle import RequestHandle
from fleetwing.models import Model


class AdapterRegistry:
    """The loaded LoRA adapters, by name. Any thread may use it; loading waits for the step under way."""

    def __init__(self, engine: EngineClient, model: Model) -> None:
        self._engine = engine
        self._model = model
        self._handles: dict[str, AdapterHandle] = {}
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        with self._lock:
            return list(self._handles)

    def find(self, name: str | None) -> AdapterHandle | None:
        check_name("adapter", name)
        with self._lock:
            return None if name is None else self._handle(name)

    @contextmanager
    def rebinding(self, processors: Iterable[RequestHandle[Any]]) -> Iterator[None]:
        """Gives requests the weights that their adapters' names now have, and keeps those until submitted."""
        with self._lock:
            for processor in processors:
                if (name := processor.adapter_name) in self._handles:
                    processor.request = replace(processor.request, adapter=self._handles[name])
            yield

    def load(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads an adapter. A name that is taken moves to the new weights, but not for requests under way."""
        from fleetwing.models.adapters import read_adapter

        check_name("name", "" if name is None else name)
        if not isinstance(path, str | os.PathLike):
            raise RequestError(f"path must be a string or a path, not {reprlib.repr(path)}")
        handle = self._engine.load_adapter(read_adapter(Path(path), self._model))
        with self._lock:
            replaced = self._handles.get(name)
            self._handles[name] = handle
        if replaced is not None:
            self._engine.unload_adapter(replaced)

    def unload(self, name: str) -> None:
        check_name("name", name)
        with self._lock:
            handle = self._handle(name)
            del self._handles[name]
        self._engine.unload_adapter(handle)

    def _handle(self, name: str) -> AdapterHandle:
        if name not in self._handles:
            loaded = ", ".join(map(repr, self._handles)) or "none"
            raise RequestError(f"No adapter is named {reprlib.repr(name)}. Loaded: {loaded}")
        return self._handles[name]
