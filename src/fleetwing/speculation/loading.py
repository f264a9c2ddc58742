"""From the settings to a back end and its speculator."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fleetwing.backends import open_backend
from fleetwing.backends.base import Backend, BackendOptions, widest
from fleetwing.errors import ConfigError, ModelError
from fleetwing.models import Model, load_model
from fleetwing.models.eagle import EagleHead, is_eagle, load_eagle
from fleetwing.sources.hub import DRAFT, locate_model
from fleetwing.sources.json_files import read_json
from fleetwing.sources.pickles import as_safetensors
from fleetwing.speculation.draft_model import STEP_TOKENS, DraftModel
from fleetwing.speculation.drafter import Drafter
from fleetwing.speculation.growth import ModelDrafter
from fleetwing.speculation.lookup import LookupDrafter
from fleetwing.speculation.merged_groups import within_window
from fleetwing.speculation.options import SpeculationOptions
from fleetwing.speculation.sizing import FixedSize, PayingSize, Size
from fleetwing.speculation.speculator import Speculator

logger = logging.getLogger("fleetwing")

_OWN_DRAFT = "draft"  # in a model's folder


class Split(Protocol):
    """Opens the base model across two machines. A draft stays whole on this one."""

    def open(self, model: Model, options: BackendOptions) -> Backend: ...

    def round_trip_seconds(self) -> float: ...


def find_draft(
    base: Model, options: SpeculationOptions, check: Callable[[Path], object] | None = None
) -> Model | EagleHead | None:
    """The draft that the settings ask for. `check` may refuse it before its weights are downloaded."""
    name = draft_name(base, options)
    if name is None:
        return None
    draft = load_draft(name, base, check)
    kind = "eagle" if isinstance(draft, EagleHead) else "draft"
    if options.speculation not in ("auto", kind):
        what = "an EAGLE3 head" if kind == "eagle" else "a whole model"
        raise ConfigError(f"speculation is {options.speculation!r}, but {name} is {what}: use {kind!r}")
    logger.info("Drafting with %s", name)
    return draft


def open_with_speculator(
    base: Model,
    draft: Model | EagleHead | None,
    backend_options: BackendOptions,
    options: SpeculationOptions,
    tpot_target: float | None,
    split: Split | None = None,
) -> tuple[Backend, Speculator | None]:
    open_base = split.open if split else open_backend
    if options.speculation == "off":
        return open_base(base, backend_options), None
    shape, round_trip = options.shape, split.round_trip_seconds if split else None
    size: Size = FixedSize(shape) if shape else PayingSize(tpot_target, round_trip)
    drafters: list[Drafter] = [LookupDrafter()] if options.speculation in ("auto", "lookup") else []
    if draft is None:
        return open_base(base, backend_options), Speculator(drafters, size)
    backend, model = open_both(base, draft, backend_options, open_base, open_backend)
    return backend, Speculator([*drafters, ModelDrafter(model)], size, model)


def load_draft(
    name: str | Path, base: Model, check: Callable[[Path], object] | None = None
) -> Model | EagleHead:
    folder = locate_draft(name, base, check)
    with _blaming_draft(name):
        readable = as_safetensors(folder)
        if is_eagle(readable):
            return load_eagle(readable, base)
        _require_same_tokenizer(folder, base.checkpoint.folder)
        draft = load_model(readable)
        if draft.program.source:
            raise ModelError("It is an encoder-decoder model")
        return draft


def locate_draft(name: str | Path, base: Model, check: Callable[[Path], object] | None) -> Path:
    with _blaming_draft(name):
        if base.program.source:
            raise ModelError("An encoder-decoder model takes no draft model")
        return locate_model(name, None, DRAFT._replace(check=check))


@contextmanager
def _blaming_draft(name: str | Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot use {name} as the draft: {error}") from error


def draft_name(base: Model, options: SpeculationOptions) -> str | Path | None:
    if options.draft_model is not None or options.speculation != "eagle":
        return options.draft_model
    if not (folder := base.checkpoint.folder / _OWN_DRAFT).is_dir():
        raise ConfigError(f"speculation is 'eagle', which needs a draft_model or the folder {folder}")
    return folder


def open_both(
    base: Model,
    draft: Model | EagleHead,
    options: BackendOptions,
    open_base: Callable[[Model, BackendOptions], Backend],
    open_beside: Callable[[Model, BackendOptions, Backend], Backend],
) -> tuple[Backend, DraftModel]:
    with ExitStack() as cleanup:
        backend = open_base(draft.base if isinstance(draft, EagleHead) else base, options)
        cleanup.callback(backend.close)
        group = backend.kv_groups[widest(backend.kv_groups)]
        model = draft.model if isinstance(draft, EagleHead) else draft
        model = replace(model, program=within_window(model.program, group))
        fits_map = not isinstance(draft, EagleHead) and model.vocab_size >= base.vocab_size
        options = replace(
            options, max_step_tokens=STEP_TOKENS, vocab_map=options.vocab_map if fits_map else None
        )
        own = open_beside(model, options, backend)
        cleanup.pop_all()
    if not isinstance(draft, EagleHead):
        return backend, DraftModel(own, model.vocab_size, range(base.vocab_size))
    from fleetwing.speculation.features import FeatureKeeper

    keeper = FeatureKeeper(backend, sum(tap.width for tap in draft.base.program.taps))
    return keeper, DraftModel(own, model.vocab_size, draft.token_ids, keeper)


def _require_same_tokenizer(folder: Path, base_folder: Path) -> None:
    """Added tokens may differ, as between a model and its chat version. They only cost a few guesses."""
    own, base = folder / "tokenizer.json", base_folder / "tokenizer.json"
    if own.is_file() and own.read_bytes() == base.read_bytes():
        return
    models = [read_json(path).get("model") for path in (own, base)]
    ours, theirs = (model.get("vocab") if isinstance(model, dict) else None for model in models)
    if ours != theirs:
        raise ModelError("Its tokenizer has another vocabulary than the base model's")
