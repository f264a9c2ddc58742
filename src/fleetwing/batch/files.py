"""Reading and writing a user's files, with errors that say what to do.

Input is text of a bounded size. An output is checked before the work begins, appears whole or not at all, and
has one writer at a time.
"""

import errno
import json
import logging
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

from fleetwing.errors import FleetwingError
from fleetwing.system import open_private, set_access, write_then_rename
from fleetwing.unicode import EncodingError, decode_text, position

log = logging.getLogger("fleetwing")

MAX_FILE_BYTES = 256 * 2**20

# How files begin that people take for text. Some of them would even decode.
_NOT_TEXT = {
    b"PK\3\4": "a spreadsheet, a document or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document",
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet table",
    b"\x1f\x8b": "compressed with gzip",
}
# These may lead to a regular file, but that file is the shell's to open.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


class FileError(FleetwingError):
    """A fault of a whole file, which stops the run. A `RequestError` fails only one request in it."""


@contextmanager
def explained(failure: str, advice: str) -> Iterator[None]:
    """Turns the system's error into one that says what failed, why, and what to do."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{failure}: {error.strerror}; {advice}") from None


def read_text(path: Path, *, escape_bad_bytes: bool = False) -> str:
    """Reads a text file in any encoding that `decode_text` knows."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _too_large(str(path))
        with path.open("rb") as file:
            return read_stream(file, str(path), escape_bad_bytes=escape_bad_bytes)
    except OSError as error:
        advice = "for standard input, write /dev/stdin" if path == Path("-") else "check the path"
        raise FileError(f"cannot read {path}: {error.strerror}; {advice}") from None


def read_plain_text(path: Path) -> str:
    """Reads a file of prose, which may be neither binary nor empty."""
    text = refuse_binary(read_text(path), str(path))
    if not text or text.isspace():
        raise FileError(f"{path} is empty")
    return text


def read_stream(stream: BinaryIO, name: str, *, escape_bad_bytes: bool = False) -> str:
    """Like `read_text`, for an open file or a pipe, whose size is not known beforehand."""
    data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise _too_large(name)
    refuse_other_kinds(data, name)
    try:
        return decode_text(data, escape_bad_bytes=escape_bad_bytes)
    except EncodingError as error:
        raise FileError(f"{name}: {error}") from None


def refuse_other_kinds(start: bytes, name: str) -> None:
    """Refuses a file that begins as one of the kinds do which people take for text."""
    if kind := next((kind for mark, kind in _NOT_TEXT.items() if start.startswith(mark)), None):
        raise FileError(f"{name} is not a text file, but {kind}; save what it holds as text")


def refuse_binary(text: str, name: str) -> str:
    """Returns the text unless it holds a NUL. It is for formats with no syntax to expose a binary file."""
    if (offset := text.find("\0")) >= 0:
        raise FileError(f"{name} is not a text file: {position(text, offset)} holds a NUL")
    return text


def _too_large(name: str) -> FileError:
    return FileError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it into smaller files")


class OutputFile:
    """A file to write. It keeps the link, owner and mode of the one that it replaces, as far as it may.

    Its *sources* are the files that its content comes from. Only those who can read all of them can read it.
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

    def keep_private(self) -> None:
        """For content whose sources are unknown."""
        self._sources.add((stat.S_IRUSR, -1))

    def beside(self, suffix: str) -> "OutputFile":
        """A file whose name is this one's and `suffix`, and which is no more readable than this one."""
        other = OutputFile(f"{self.path}{suffix}", [self.path])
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
        # A shell may have sent a descriptor to that very file. Two outputs may share the one descriptor.
        if self.is_stream and (not self.path.is_file() or other in (self.path, *map(Path, _DESCRIPTORS))):
            return
        with self._explained():
            both_exist = self.path.exists() and other.exists()
            if self.path.samefile(other) if both_exist else self.path == Path(os.path.realpath(other)):
                raise FileError(f"cannot write {self.name}: it is also the {role}; choose another path")

    def write(self, pieces: Iterable[str]) -> None:
        # A request may hold half of a surrogate pair. UTF-8 cannot, but its backslash form is valid JSON.
        self.write_bytes(piece.encode(errors="backslashreplace") for piece in pieces)

    def write_json(self, document: object) -> None:
        self.write([json.dumps(document, indent=2), "\n"])

    def write_bytes(self, pieces: Iterable[bytes]) -> None:
        with self._explained():
            if self.is_stream:
                with self.path.open("ab") as stream:
                    stream.writelines(pieces)
                return
            scratch = self._scratch_path()
            with write_then_rename(scratch, self.path), open(scratch, "xb", opener=open_private) as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
                self._set_access(scratch)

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


@contextmanager
def sole_writer(output: OutputFile) -> Iterator[None]:
    """Keeps other runs off an output. The operating system holds the lock, so a killed run leaves none."""
    if output.is_stream:
        yield
        return
    from filelock import FileLock, Timeout

    # The output and its journal are both replaced in the course of a run, so neither can carry the lock.
    name = blake2b(os.fsencode(output.path.name), digest_size=6).hexdigest()
    path = output.path.with_name(f".fleetwing-{name}.lock")
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise FileError(
            f"another run is writing {output.name}; wait for it to end, or choose another path"
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:  # On a file system without locks, the run goes on unguarded.
            raise FileError(f"cannot lock {output.name} through {path}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # `filelock` leaves its file, and refuses a lock on one that was removed.
            path.unlink()
        lock.release()
