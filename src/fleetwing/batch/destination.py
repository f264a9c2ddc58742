"""A file that is checked before the work begins, and appears whole or not at all."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from fleetwing.batch.errors import FileError, explained

log = logging.getLogger("fleetwing")

# These may lead to a regular file, but that file is the shell's to open.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")


class Destination:
    def __init__(self, name: str) -> None:
        """Raises `FileError` now if writing would fail later."""
        self.name = name
        if name == "-":
            log.warning("The output goes to a file named -. For standard output, write /dev/stdout")
        with self._explained():
            given = Path(name)
            if given.is_dir() or name.endswith(("/", os.sep)):
                raise FileError(f"cannot write {name!r}: it is a folder; name a file")
            # A device or a pipe, such as /dev/null, must be written to and never replaced.
            self.is_stream = name.startswith(_DESCRIPTORS) or (given.exists() and not given.is_file())
            self.path = given if self.is_stream else Path(os.path.realpath(given))
            if given.exists() and not os.access(given, os.W_OK):
                raise FileError(f"cannot write {name}: it is read-only; choose another path")
            if not self.path.parent.is_dir():
                raise FileError(
                    f"cannot write {name}: there is no folder {self.path.parent}; create it first"
                )
            if not self.is_stream:
                probe = self._scratch_path()
                probe.touch(exist_ok=False)
                probe.unlink()

    def refuse_if_same(self, other: Path, role: str) -> None:
        if self.is_stream:
            return
        with self._explained():
            both_exist = self.path.exists() and other.exists()
            if self.path.samefile(other) if both_exist else self.path == Path(os.path.realpath(other)):
                raise FileError(f"cannot write {self.name}: it is also the {role}; choose another path")

    def write(self, pieces: Iterable[str]) -> None:
        # A request may hold half of a surrogate pair. UTF-8 cannot, but its backslash form is valid JSON.
        self.write_bytes(piece.encode(errors="backslashreplace") for piece in pieces)

    def write_bytes(self, pieces: Iterable[bytes]) -> None:
        with self._explained():
            if self.is_stream:
                with self.path.open("ab") as stream:
                    stream.writelines(pieces)
                return
            scratch = self._scratch_path()
            try:
                with scratch.open("xb") as file:
                    if self.path.exists():
                        shutil.copymode(self.path, scratch)
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                scratch.replace(self.path)
            finally:
                scratch.unlink(missing_ok=True)

    def _scratch_path(self) -> Path:
        """Beside the target, because a rename is atomic only within one file system."""
        return self.path.with_name(f".fleetwing-{secrets.token_hex(6)}.tmp")

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"cannot write {self.name}", "fix that or choose another path")
