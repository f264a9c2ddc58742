"""The Hugging Face hub: finds a repository's snapshot in the local cache, or downloads it there.

Which files a model needs is its format's business, which a `Selection` states.

Importing `huggingface_hub` takes longer than the rest of start-up, so a cached model is found from the
cache's documented layout: `models--<owner>--<name>/refs/<revision>` names a folder in `snapshots/`, and
`.no_exist/` marks the files that a commit does not have.
"""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from fleetwing.errors import ConfigError, FleetwingError, ModelError
from fleetwing.sources.config import read_json
from fleetwing.system import expand_home

logger = logging.getLogger("fleetwing")

REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30
_CHECK_TIMEOUT_SECONDS = 5  # when the model could run without an answer
_is_cached_only = ContextVar("is_cached_only", default=False)

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
_ADVICE_BY_STATUS = {
    "401": "Set HF_TOKEN to a valid token, or unset it if the model is public",
    "403": "If that is about your token, set HF_TOKEN to one that may read this model",
    "429": "Wait and try again; the limits are higher with HF_TOKEN set",
}


class DownloadError(ModelError):
    """The hub could not be reached, or did not give the model."""


class StaleError(ModelError):
    """The hub could not be asked about a model that is whole in the cache."""


class Repository:
    """One commit of a repository, as the hub lists it. Making one asks the hub."""

    def __init__(self, name: str, revision: str, storage: Path, timeout: float) -> None:
        from huggingface_hub import HfApi

        self.name, self._storage = name, storage
        self._api = HfApi(library_name="fleetwing")
        info = self._api.model_info(name, revision=revision, timeout=timeout)
        self.commit = str(info.sha)
        self.files = {sibling.rfilename for sibling in info.siblings or ()}
        self.snapshot = storage / "snapshots" / self.commit
        self._has_begun = False

    def begin_download(self, absent: Iterable[str]) -> None:
        """Records the optional files that the commit lacks, so that no later start asks for them."""
        self.mark_absent(absent)

    def mark_absent(self, names: Iterable[str]) -> None:
        for name in names:
            mark = self._storage / ".no_exist" / self.commit / name
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def open(self, name: str) -> Any:
        """One file as a stream with a `size`. Only what is read from it is downloaded."""
        from huggingface_hub import HfFileSystem

        files = HfFileSystem(skip_instance_cache=True)
        return files.open(f"{self.name}@{self.commit}/{name}", "rb", cache_type="none")

    def fetch(self, *names: str) -> None:
        """Downloads those that the snapshot lacks, with the hub client's progress bars."""
        for name in names:
            if not (self.snapshot / name).exists():
                if not self._has_begun:
                    logger.info("Fetching what is missing of %s into %s", self.name, self._storage)
                self._has_begun = True
                if name.endswith((".safetensors", ".gguf")):  # Only a terminal gets the bars.
                    logger.info("Downloading %s", ascii(name)[1:-1])
            self._api.hf_hub_download(self.name, name, revision=self.commit, cache_dir=self._storage.parent)


class Selection(Protocol):
    """The files of a repository that one model needs."""

    def can_run(self, snapshot: Path) -> bool:
        """Whether a cached snapshot has all that is required."""

    def optional_files(self, snapshot: Path) -> list[str]:
        """The files that a snapshot that can run should also have, if its repository has them."""

    def download(self, repo: Repository) -> None: ...


@contextmanager
def cached_only() -> Iterator[None]:
    """Within the block, this thread takes models as they lie in the cache, and never asks the hub."""
    token = _is_cached_only.set(True)
    try:
        yield
    finally:
        _is_cached_only.reset(token)


def find_snapshot(repo: str, revision: str | None, selection: Selection, *, refresh: bool = False) -> Path:
    """The folder with the selected files of this revision. A complete one needs no network, unless `refresh`
    asks where the revision points now.
    """
    revision = "main" if revision is None else revision
    if {"", ".", ".."} & set(re.split(r"[/\\]", revision)):
        raise ModelError(f"revision={revision!r} is not a branch, tag or commit")
    storage = storage_of(repo)
    ref = storage / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = storage / "snapshots" / commit
    is_whole = bool(_COMMIT.fullmatch(commit)) and selection.can_run(snapshot)
    if is_whole and not refresh:
        _fill_in(repo, commit, storage, selection)
        return snapshot
    if _is_cached_only.get():
        raise ModelError(f"Files of {repo} are missing from this machine. Download the model again")

    remote = None
    try:
        selection.download(remote := Repository(repo, revision, storage, _TIMEOUT_SECONDS))
    except FleetwingError:
        raise
    except Exception as error:  # Network errors belong to whichever HTTP library the hub client uses.
        if is_whole and remote is None:
            raise StaleError(_answer(error) or type(error).__name__) from error
        hint = "" if "/" in repo else f"A hub id is written as OWNER/NAME, and {repo} has no owner. "
        raise DownloadError(hint + _describe_failure(error, repo, revision, storage.parent)) from error
    if remote.commit != revision:
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(remote.commit)  # A torn write is no commit, and only costs another look at the hub.
    return remote.snapshot


def storage_of(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}"


def cache_folder() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    path = expand_home(os.path.expandvars(folder))
    if path.parts[:1] == ("~",):
        raise ConfigError("There is no home folder to download the model to. Set HF_HOME to a folder for it")
    return path


def is_unfetched(folder: Path, name: str) -> bool:
    """Whether the folder is a snapshot that lacks this file, which its repository may have."""
    storage, commit = folder.parent.parent, folder.name
    if folder.parent.name != "snapshots" or not _COMMIT.fullmatch(commit):
        return False
    if any((storage / part / commit / name).exists() for part in ("snapshots", ".no_exist")):
        return False
    with suppress(ModelError, KeyError, TypeError):  # Newer hub clients keep the commit's list of files.
        return name in read_json(storage / "trees" / f"{commit}.json")["files"]
    return True


def _fill_in(repo: str, commit: str, storage: Path, selection: Selection) -> None:
    """Another tool may have fetched only what it needed, and a skipped file can hold the EOS ids."""
    snapshot = storage / "snapshots" / commit
    missing = [name for name in selection.optional_files(snapshot) if is_unfetched(snapshot, name)]
    if not missing:
        return
    if _is_cached_only.get():
        logger.warning(
            "The cached %s has no %s. If the model has such a file, it may now stop or format chats wrongly; "
            "`fleetwing pull` fetches what it lacks",
            *(repo, " or ".join(missing)),
        )
        return
    try:
        selection.download(Repository(repo, commit, storage, _CHECK_TIMEOUT_SECONDS))
    except Exception as error:
        logger.warning(
            "The cached %s has no %s, and the hub could not be asked for any (%s). If the model has such a "
            "file, it may now stop or format chats wrongly; start it once online",
            *(repo, " or ".join(missing), _answer(error) or type(error).__name__),
        )


def _describe_failure(error: Exception, repo: str, revision: str, cache: Path) -> str:
    from huggingface_hub import errors

    answer = _answer(error)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN to a "
            f"token of that account. The hub answered {answer}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        advice = f"{repo} is neither a folder here nor a model on the hub. If it is private, set HF_TOKEN."
        return f"{advice} The hub answered {answer}" if answer else advice
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{repo} is neither a folder here nor fully in the cache, and HF_HUB_OFFLINE forbids "
            "downloading it. Check the name, or unset that."
        )
    if answer:
        advice = _ADVICE_BY_STATUS.get(answer[:3], "Finished files are kept, so try again later")
        return f"Cannot download {repo}. The hub answered {answer} {advice}."
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        return (
            f"Cannot download {repo} into {cache}: {error.strerror}. Set HF_HOME to a folder that you can "
            "write to and that has room, and try again."
        )
    return (
        f"{repo} is not fully in the cache, and downloading it failed. Check the network and the disk, then "
        f"try again: finished files are kept. {type(error).__name__}: {error}"
    )


def _answer(error: BaseException | None) -> str | None:
    """The hub's status and its own reason. The client hides some behind an error about the connection."""
    while error and (response := getattr(error, "response", None)) is None:
        error = error.__cause__
    if error is None or response is None:
        return None
    reason = getattr(error, "server_message", None) or response.headers.get("X-Error-Message") or ""
    # The text is a stranger's, and goes to a terminal.
    reason = " ".join("".join(char if char.isprintable() else " " for char in reason[:500]).split())
    return f"{response.status_code}: {reason.rstrip('.')}." if reason else f"{response.status_code}."
