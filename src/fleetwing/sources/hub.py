"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it there.

Importing `huggingface_hub` takes longer than the rest of start-up, so a cached model is found from the
cache's documented layout: `models--<owner>--<name>/refs/<revision>` names a folder in `snapshots/`, and
`.no_exist/` marks the files that a commit does not have.
"""

import errno
import logging
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fleetwing.errors import ConfigError, FleetwingError, ModelError
from fleetwing.sources.json_files import is_superseded, read_json, shard_names
from fleetwing.sources.quantized.schemes import SCHEME_FILES
from fleetwing.sources.vocab_map import vocab_map_file
from fleetwing.system import expand_home

logger = logging.getLogger("fleetwing")

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"
_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_FOR_IMAGES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30
_CHECK_TIMEOUT_SECONDS = 5  # when the model could run without an answer

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
_ADVICE_BY_STATUS = {
    "401": "Set HF_TOKEN to a valid token, or unset it if the model is public",
    "403": "If that is about your token, set HF_TOKEN to one that may read this model",
    "429": "Wait and try again; the limits are higher with HF_TOKEN set",
}

_USE_ORIGINAL = "Pass the Hugging Face model that it was made from, as a hub id or a folder of safetensors."
_OTHER_FORMATS = {
    (".engine", ".plan"): f"a TensorRT engine, which Fleetwing does not run. {_USE_ORIGINAL}",
    (".gguf",): f"GGUF weights, which Fleetwing does not read. {_USE_ORIGINAL}",
    (".bin", ".pt", ".pth"): (
        "pickled PyTorch weights, which are not safe to load. Convert them to safetensors: load the model "
        "in transformers and call save_pretrained."
    ),
}


class Contents(NamedTuple):
    """What a folder must or may hold."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    weights: tuple[str, ...]  # any one of them, the first if there are several
    check: Callable[[Path], object] | None = None  # may refuse a folder before its weights are downloaded


MODEL = Contents(("config.json", "tokenizer.json"), _OPTIONAL, (_WEIGHTS, _INDEX))
# An EAGLE head has no tokenizer, and some are published only as pickles.
DRAFT = Contents(("config.json",), ("tokenizer.json",), (_WEIGHTS, _INDEX, PICKLED_WEIGHTS))


def locate_model(
    model: str | os.PathLike[str], revision: str | None = None, contents: Contents = MODEL
) -> Path:
    """An existing folder wins over a hub id of the same name. A cached model needs no network."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ConfigError(f"model must be a hub id or a folder, not {model!r}")
    path = expand_home(model)
    try:
        if path.is_dir():
            if revision is not None:
                raise ModelError(f"revision={revision!r} applies to a hub id, but {path} is a folder")
            _check_contents(str(path), {entry.name for entry in path.iterdir()}, contents)
            return path
        if path.exists():
            advice = _other_format([path.name]) or "not a model. Pass the folder that holds config.json."
            raise ModelError(f"The file {path} is {advice}")
        if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
            raise ModelError(f"The model folder {model} does not exist. A hub id is written as OWNER/NAME.")
        return _locate_on_hub(model, "main" if revision is None else revision, contents)
    except OSError as error:
        raise ModelError(f"Cannot read the model {model}: {error}") from error


def _locate_on_hub(repo: str, revision: str, contents: Contents) -> Path:
    if {"", ".", ".."} & set(re.split(r"[/\\]", revision)):
        raise ModelError(f"revision={revision!r} is not a branch, tag or commit")
    storage = _cache_folder() / f"models--{repo.replace('/', '--')}"
    ref = storage / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = storage / "snapshots" / commit
    if _COMMIT.fullmatch(commit) and _can_run(snapshot, contents):
        _fill_in(repo, commit, storage, contents)
        return snapshot

    try:
        commit = _download(repo, revision, storage, contents, _TIMEOUT_SECONDS)
    except FleetwingError:
        raise
    except Exception as error:  # Network errors belong to whichever HTTP library the hub client uses.
        hint = "" if "/" in repo else f"A hub id is written as OWNER/NAME, and {repo} has no owner. "
        raise ModelError(hint + _describe_failure(error, repo, revision, storage.parent)) from error
    if commit != revision:
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)  # A torn write is no commit, and only costs another look at the hub.
    return storage / "snapshots" / commit


def _cache_folder() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    path = expand_home(os.path.expandvars(folder))
    if path.parts[:1] == ("~",):
        raise ConfigError("There is no home folder to download the model to. Set HF_HOME to a folder for it")
    return path


def _fill_in(repo: str, commit: str, storage: Path, contents: Contents) -> None:
    """Another tool may have fetched only what it needed, and a skipped file can hold the EOS ids."""
    snapshot = storage / "snapshots" / commit
    sees = "vision_config" in read_json(snapshot / "config.json")
    missing = [
        name
        for name in (*contents.optional, *(_FOR_IMAGES if sees else ()), *_asked_for(snapshot))
        if not any((storage / part / commit / name).exists() for part in ("snapshots", ".no_exist"))
    ]
    if missing:
        with suppress(ModelError, KeyError, TypeError):  # Newer hub clients keep the commit's list of files.
            listed = read_json(storage / "trees" / f"{commit}.json")["files"]
            missing = [name for name in missing if name in listed]
    missing = [name for name in missing if not is_superseded(snapshot / name)]
    if not missing:
        return
    try:
        _download(repo, commit, storage, contents._replace(check=None), _CHECK_TIMEOUT_SECONDS)
    except Exception as error:
        logger.warning(
            "The cached %s has no %s, and the hub could not be asked for any (%s). If the model has such a "
            "file, it may now stop or format chats wrongly; start it once online",
            *(repo, " or ".join(missing), _answer(error) or type(error).__name__),
        )


def _asked_for(snapshot: Path) -> list[str]:
    """The files that only the config calls for."""
    return [file.name] if (file := vocab_map_file(snapshot, None)) else []


def _can_run(snapshot: Path, contents: Contents) -> bool:
    def has(name: str) -> bool:
        return (snapshot / name).is_file()

    return all(map(has, (*contents.required, *_weight_files(snapshot, has, contents))))


def _weight_files(snapshot: Path, has: Callable[[str], bool], contents: Contents) -> list[str]:
    name = next(filter(has, contents.weights), _WEIGHTS)
    return shard_names(snapshot / _INDEX) if name == _INDEX else [name]


def _download(repo: str, revision: str, storage: Path, contents: Contents, timeout: float) -> str:
    """Fetches what is missing, with the hub client's progress bars, and gives the commit."""
    from huggingface_hub import HfApi

    api = HfApi(library_name="fleetwing")
    info = api.model_info(repo, revision=revision, timeout=timeout)
    commit = str(info.sha)
    listed = {sibling.rfilename for sibling in info.siblings or ()}
    _check_contents(repo, listed, contents)
    if lacking := sorted(set(contents.required) - listed):
        raise ModelError(f"{repo} has no {lacking[0]}")
    logger.info("Fetching what is missing of %s into %s", repo, storage)

    def fetch(name: str) -> None:
        if name not in listed:
            raise ModelError(f"{_INDEX} of {repo} names the file {name}, which is not in the repository")
        api.hf_hub_download(repo, name, revision=commit, cache_dir=storage.parent)

    wanted = {*contents.optional, *_FOR_IMAGES}
    for name in wanted - listed:
        (storage / ".no_exist" / commit).mkdir(parents=True, exist_ok=True)
        (storage / ".no_exist" / commit / name).touch()
    # Optional files go first, so that a download that breaks off leaves nothing that could run without them.
    optional = (
        name for name in listed if name in (*wanted, *SCHEME_FILES) or _NAMED_TEMPLATE.fullmatch(name)
    )
    for name in (*sorted(optional), *contents.required):
        fetch(name)
    snapshot = storage / "snapshots" / commit
    for name in listed.intersection(_asked_for(snapshot)):
        fetch(name)
    if contents.check:
        contents.check(snapshot)
    if _WEIGHTS not in listed and _INDEX in listed:
        fetch(_INDEX)
    for name in _weight_files(snapshot, listed.__contains__, contents):
        fetch(name)
    return commit


def _check_contents(model: str, names: Collection[str], contents: Contents) -> None:
    if not any(name in names for name in contents.weights):
        advice = _other_format(names)
        raise ModelError(
            f"{model} holds only {advice}" if advice else f"{model} has no {_WEIGHTS} or {_INDEX}"
        )
    if "config.json" not in names:
        raise ModelError(f"{model} has no config.json")


def _other_format(names: Collection[str]) -> str | None:
    for suffixes, advice in _OTHER_FORMATS.items():
        if any(name.endswith(suffixes) and name != "training_args.bin" for name in names):
            return advice
    return None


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
