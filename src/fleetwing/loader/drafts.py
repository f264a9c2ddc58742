"""Finds the draft model, EAGLE head or MTP head that a config asks for, and opens it beside its base."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from fleetwing.backends.base import ModelRunner, widest_group
from fleetwing.config import EngineConfig
from fleetwing.errors import ConfigError, ModelError
from fleetwing.models import Model, trace_model
from fleetwing.models.eagle import EagleHead, is_eagle, load_eagle
from fleetwing.models.mtp import MTPHead, load_mtp, may_have_mtp
from fleetwing.sources import open_source
from fleetwing.sources.base import ModelSource
from fleetwing.speculation.drafters.model import STEP_TOKENS, DraftModel, within_window

Draft = Model | EagleHead | MTPHead


def find_draft(base: Model, config: EngineConfig, check: Callable[[ModelSource], object]) -> Draft | None:
    """The draft that the config asks for, if any. `check` is as in `load_draft`."""
    if config.speculation == "mtp":
        require_mtp_family(base)
        with _blaming_draft("the model's MTP head"):
            head = load_mtp(base)
        if head is None:
            raise ConfigError(
                f"speculation is 'mtp', but the weights in {base.source.path} have no MTP head. Tools that "
                "fine-tune or convert a model often leave it out"
            )
        return head
    name = draft_name(base, config)
    if name is None:
        return None
    draft = load_draft(name, base, check)
    kind = "eagle" if isinstance(draft, EagleHead) else "draft"
    if config.speculation not in (None, "auto", kind):
        what = "an EAGLE3 head" if kind == "eagle" else "a whole model"
        raise ConfigError(f"speculation is {config.speculation!r}, but {name} is {what}: use {kind!r}")
    return draft


def require_mtp_family(base: Model) -> None:
    if not may_have_mtp(base):
        raise ConfigError("speculation is 'mtp', but this model's family has no MTP head")


def load_draft(
    name: str | Path, base: Model, check: Callable[[ModelSource], object] | None = None
) -> Model | EagleHead:
    """Fetches and traces a draft for `base`. `check` may refuse it before its weights are downloaded."""
    source = open_draft_source(name, base, check)
    with _blaming_draft(name):
        if is_eagle(source):
            return load_eagle(source, base)
        if not source.shares_vocabulary(base.source):
            raise ModelError("Its tokenizer has another vocabulary than the base model's")
        draft = trace_model(source, max_model_len=base.trained_context)
        if kind := draft.sequence_format.kind:
            raise ModelError(f"It is {kind}")
        draft = replace(
            draft, program=replace(draft.program, head=draft.program.lm_head, taps=(), pooling=None)
        )
        return draft.without_tower("it is a draft")


def draft_name(base: Model, config: EngineConfig) -> str | Path | None:
    if config.draft_model is not None or config.speculation != "eagle":
        return config.draft_model
    if not (folder := base.source.sidecar("draft")).is_dir():  # the model's own head
        raise ConfigError(f"speculation is 'eagle', which needs a draft_model or the folder {folder}")
    return folder


def open_draft_source(
    name: str | Path, base: Model, check: Callable[[ModelSource], object] | None
) -> ModelSource:
    with _blaming_draft(name):
        if kind := base.sequence_format.kind:
            raise ModelError(f"{kind.capitalize()} takes no draft model")
        return open_source(name, check=check, is_draft=True)


@contextmanager
def _blaming_draft(name: str | Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot use {name} as the draft: {error}") from error


def open_runners(
    base: Model,
    draft: Draft | None,
    config: EngineConfig,
    open_base: Callable[[Model, EngineConfig], ModelRunner],
    cleanup: ExitStack,
) -> tuple[ModelRunner, DraftModel | None]:
    """The base model's runner, and the draft's on the same device. `cleanup` closes both."""
    runner = open_base(draft.base if isinstance(draft, EagleHead | MTPHead) else base, config)
    cleanup.callback(runner.close)
    if draft is None:
        return runner, None
    token_ids: Sequence[int] = range(base.vocab_size)
    open_draft, shortlist = runner.device.open, 0
    if isinstance(draft, EagleHead):
        model, token_ids = draft.model, draft.token_ids
    elif isinstance(draft, MTPHead):
        open_draft, shortlist = runner.open_beside, 0 if base.vocab_map else draft.shortlist
        model = replace(draft.model, vocab_map=tuple(range(shortlist)) or base.vocab_map)
    else:
        model = replace(draft, vocab_map=base.vocab_map) if draft.vocab_size >= base.vocab_size else draft
    program = within_window(model.program, runner.store.groups[widest_group(runner.store.groups)])
    own = open_draft(replace(model, program=program), replace(config, max_step_tokens=STEP_TOKENS))
    cleanup.callback(own.close)
    return runner, DraftModel(own, model.vocab_size, token_ids, runner.payload, shortlist)
