"""Where models come from. Only this package knows how a model is stored; the rest sees a `ModelSource`."""

import os
from collections.abc import Callable

from fleetwing.errors import ConfigError, ModelError
from fleetwing.sources import hub, huggingface
from fleetwing.sources.base import ModelSource
from fleetwing.system import expand_home


def open_source(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    check: Callable[[ModelSource], object] | None = None,
    is_draft: bool = False,
) -> ModelSource:
    """Opens a model by its path or its hub id. An existing path wins, and a cached model needs no network.

    During a download, `check` sees the source before its weights are fetched, and may refuse it.
    A draft may lack a tokenizer, and may have only pickled weights.
    """
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ConfigError(f"model must be a hub id or a folder, not {model!r}")
    path = expand_home(model)
    try:
        if path.is_dir():
            if revision is not None:
                raise ModelError(f"revision={revision!r} applies to a hub id, but {path} is a folder")
            return huggingface.open_folder(path, is_draft)
        if path.exists():
            advice = huggingface.other_format([path.name])
            advice = advice or "not a model. Pass the folder that holds config.json."
            raise ModelError(f"The file {path} is {advice}")
        if not isinstance(model, str) or not hub.REPO_ID.fullmatch(model):
            raise ModelError(f"The model folder {model} does not exist. A hub id is written as OWNER/NAME.")
        return huggingface.open_repo(model, revision, check, is_draft)
    except OSError as error:
        raise ModelError(f"Cannot read the model {model}: {error}") from error
