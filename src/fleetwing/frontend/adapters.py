"""The names by which requests choose a LoRA adapter."""

import logging
import os
import reprlib
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.checks import check_name
from fleetwing.engine.request import AdapterHandle, EngineClient
from fleetwing.errors import RequestError
from fleetwing.frontend.handle import RequestHandle
from fleetwing.models import Model

logger = logging.getLogger("fleetwing")


class _Handles(NamedTuple):
    """What a name stands for. The two differ only for a model with a vision LoRA."""

    for_text: AdapterHandle | None
    for_images: AdapterHandle | None


class AdapterRegistry:
    """The loaded LoRA adapters, by name. Any thread may use it; loading waits for the step under way."""

    def __init__(self, engine: EngineClient, model: Model) -> None:
        self._engine = engine
        self._model = model
        self._handles: dict[str, _Handles] = {}
        self._unnamed = _Handles(None, None)
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        with self._lock:
            return list(self._handles)

    def find(self, name: str | None, has_images: bool = False) -> AdapterHandle | None:
        check_name("adapter", name)
        with self._lock:
            return (self._unnamed if name is None else self._named(name))[has_images]

    @contextmanager
    def rebinding(self, processors: Iterable[RequestHandle[Any]]) -> Iterator[None]:
        """Gives requests the weights that their adapters' names now have, and keeps those until submitted."""
        with self._lock:
            for processor in processors:
                if (name := processor.adapter_name) in self._handles:
                    handle = self._handles[name][bool(processor.request.media)]
                    processor.request = replace(processor.request, adapter=handle)
            yield

    def load_vision_lora(self) -> None:
        """Loads the model's own adapter, which has no name. Every request with an image then gets it."""
        from fleetwing.models.adapters import read_vision_lora

        self._unnamed = _Handles(None, self._engine.load_adapter(read_vision_lora(self._model)))

    def load(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads an adapter. A name that is taken moves to the new weights, but not for requests under way."""
        check_name("name", "" if name is None else name)
        if not isinstance(path, str | os.PathLike):
            raise RequestError(f"path must be a string or a path, not {reprlib.repr(path)}")
        handles = self._load(name, Path(path))
        with self._lock:
            replaced = self._handles.get(name)
            self._handles[name] = handles
        if replaced is not None:
            self._unload(replaced)

    def unload(self, name: str) -> None:
        check_name("name", name)
        with self._lock:
            handles = self._named(name)
            del self._handles[name]
        self._unload(handles)

    def _load(self, name: str, path: Path) -> _Handles:
        from fleetwing.models.adapters import descends_from, read_adapter, read_vision_lora, stacked

        adapter = for_images = read_adapter(path, self._model)
        if self._unnamed.for_images:
            own = read_vision_lora(self._model)  # It is too large to keep for this.
            for_images = adapter if descends_from(adapter, own) else stacked(own, adapter)
            how = "takes the place of" if for_images is adapter else "adds to"
            logger.info("In requests with images, the adapter %s %s the model's vision LoRA", name, how)
        handle = self._engine.load_adapter(adapter)
        try:
            return _Handles(
                handle, handle if for_images is adapter else self._engine.load_adapter(for_images)
            )
        except BaseException:
            self._engine.unload_adapter(handle)
            raise

    def _unload(self, handles: _Handles) -> None:
        for handle in filter(None, dict.fromkeys(handles)):
            self._engine.unload_adapter(handle)

    def _named(self, name: str) -> _Handles:
        if name not in self._handles:
            loaded = ", ".join(map(repr, self._handles)) or "none"
            raise RequestError(f"No adapter is named {reprlib.repr(name)}. Loaded: {loaded}")
        return self._handles[name]
