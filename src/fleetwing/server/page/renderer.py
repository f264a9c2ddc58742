"""The child process that parses and highlights Markdown for the chat page.

A thread would not do. A regex holds the GIL until it returns, and every stream would stand still
meanwhile. One in Pygments' C lexer takes over a second on 8,000 blank lines, and grows with their square.
"""

import asyncio
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fleetwing.protocols.common.protocol import HttpError

# With -P, no file in the script's folder can stand in for a library.
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("markdown_tree.py")))
_MOST_WAITING = 32
_DEADLINE_SECONDS = 10.0  # The child limits its own CPU time, where the system lets it. This is the backstop.


class MarkdownRenderer:
    """Renders one text at a time. The child starts on first use, and again if it has ended."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fleetwing-markdown")
        self._child: _Child | None = None
        self._waiting = 0

    async def render(self, text: bytes) -> bytes:
        """The JSON of `markdown_tree.render`, which this process never has to parse."""
        if self._waiting >= _MOST_WAITING:
            raise HttpError(429, "Too many texts wait to be formatted", headers={"Retry-After": "1"})
        self._waiting += 1
        try:
            reply = await asyncio.wrap_future(self._thread.submit(self._ask, text))
        except OSError as error:
            raise HttpError(503, f"The process that formats text cannot run: {error.strerror}") from None
        finally:
            self._waiting -= 1
        if not reply:
            raise HttpError(422, "The text takes too much work to format")
        return reply

    def _ask(self, text: bytes) -> bytes:
        if not (self._child and self._child.is_running):
            self._child = _Child()
        return self._child.ask(text)


class _Child:
    """A run of `markdown_tree.py`. It ends with this object, or when its input closes."""

    def __init__(self) -> None:
        # In a session of its own, the terminal's Ctrl-C leaves it to serve the streams that drain.
        self._process = subprocess.Popen(
            _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._end = weakref.finalize(self, _end, self._process)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, text: bytes) -> bytes:
        """Its reply, which is empty if it gave up or had to be killed."""
        process, deadline = self._process, threading.Timer(_DEADLINE_SECONDS, self._process.kill)
        assert process.stdin and process.stdout
        deadline.start()
        try:
            process.stdin.write(b"%d\n%b" % (len(text), text))
            process.stdin.flush()
            line: bytes = process.stdout.readline()
        except BrokenPipeError:
            line = b""
        finally:
            deadline.cancel()
        if line.endswith(b"\n"):
            return line.strip()
        self._end()
        return b""


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # Leaving the block closes the pipes, and reaps it.
        process.kill()
