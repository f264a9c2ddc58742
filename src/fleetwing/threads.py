"""Threads for work that must not hold up the engine or a caller."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Returned = TypeVar("_Returned")


class WorkerPool:
    """A thread pool whose threads exist only while there is work.

    `ThreadPoolExecutor` refuses work once the main thread has ended, though a script's other threads go on.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        self._unstarted = max_threads
        self._name = name
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[*_Arguments], _Returned], *arguments: *_Arguments) -> Future[_Returned]:
        future: Future[_Returned] = Future()
        with self._lock:
            if self._unstarted:
                threading.Thread(target=self._serve, name=self._name).start()
                self._unstarted -= 1
            self._queue.append((future, lambda: work(*arguments)))
        return future

    def _serve(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        with self._lock:
            if not self._queue:
                self._unstarted += 1
                return False
            future, work = self._queue.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                del future, work  # The error's traceback holds this frame, which would make a cycle.
        return True
