"""A file that is checked before the work begins, and appears whole or not at all."""

import logging
import os
import secrets
import stat
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from fleetwing.batch.errors import FileError, explained
from fleetwing.system import open_private, set_access

log = logging.getLogger("fleetwing")

# These may lead to a regular file, but that file is the shell's to open.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")


class Destination:
    """A file to write. It keeps the link, owner and mode of the one that it replaces, as far as it may:
    nobody can read it who cannot read every one of its sources, the files that its content comes from.
    """

    def __init__(self, name: str, sources: Iterable[Path] = ()) -> None:
        """Raises `FileError` now if writing would fail later."""
        self.name = name
        self._sources: set[tuple[int, int]] = set()  # the mode and the group of each
        self.add_sources(sources)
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
                self._as_created = probe.stat()  # The umask and the folder decide its mode and group.
                probe.unlink()

    def add_sources(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with suppress(OSError, ValueError):  # Nothing comes from a file that is not there.
                status = path.stat()
                self._sources.add((status.st_mode, status.st_gid))

    def beside(self, suffix: str) -> "Destination":
        """A file whose name is this one's and `suffix`, and which is no more readable than this one."""
        other = Destination(f"{self.path}{suffix}", [self.path])
        other._sources |= self._sources
        return other

    @property
    def has_content(self) -> bool:
        """Whether writing would destroy anything. An empty file, as `mktemp` makes, holds nothing."""
        with self._explained():
            return not self.is_stream and self.path.exists() and self.path.stat().st_size > 0

    def refuse_unless(self, is_replaceable: Callable[[Path], bool], kind: str) -> None:
        """Lets the file replace only an earlier one of its kind."""
        with self._explained():
            if self.has_content and not is_replaceable(self.path):
                raise self.in_the_way(kind)

    def in_the_way(self, kind: str) -> FileError:
        return FileError(
            f"{self.name} is in the way, and is not {kind} that this release can read; "
            "choose another path, or pass --overwrite to replace it"
        )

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
                with open(scratch, "xb", opener=open_private) as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                self._set_access(scratch)
                scratch.replace(self.path)
            finally:
                scratch.unlink(missing_ok=True)

    def append(self, data: bytes, *, sync: bool) -> None:
        """Adds to a file that `write` has begun."""
        with self._explained(), open(self.path, "ab", opener=open_private) as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def remove(self) -> None:
        with self._explained():
            self.path.unlink(missing_ok=True)

    def _set_access(self, scratch: Path) -> None:
        wanted = self.path.stat() if self.path.exists() else self._as_created
        mode = stat.S_IMODE(wanted.st_mode)
        for source_mode, source_group in self._sources:
            if not (source_mode & stat.S_IRGRP and source_mode & stat.S_IROTH):
                mode &= ~stat.S_IRWXO
                if not (source_mode & stat.S_IRGRP and source_group == wanted.st_gid):
                    mode &= ~stat.S_IRWXG
        set_access(scratch, wanted.st_uid, wanted.st_gid, mode)

    def _scratch_path(self) -> Path:
        """Beside the target, because a rename is atomic only within one file system."""
        return self.path.with_name(f".fleetwing-{secrets.token_hex(6)}.tmp")

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"cannot write {self.name}", "fix that or choose another path")
