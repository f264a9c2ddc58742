"""Assembles an engine: a model's source, its Program, a device, a runner with its store, and drafters.

Weights are slow to download and to pack, so settings that cannot work are refused before either.
`fetch_if_usable` traces the model from its config alone, and `open_engine` checks once more with the real
tensors' types. For this machine's CPU the check is the real memory plan, made on runners whose weights are
blank. For a GPU or another machine it can only compare `memory` with the least that the weights could take.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from fleetwing import system
from fleetwing.backends import open_device
from fleetwing.backends.base import ModelRunner, widest_group
from fleetwing.backends.step import MOST_RECURRENT_NODES
from fleetwing.config import EngineConfig, Need
from fleetwing.engine.engine import Engine
from fleetwing.engine.media import with_room_for_spans
from fleetwing.engine.memory import MemoryPlan, plan_memory, wanted_length
from fleetwing.engine.pooling import Pooler
from fleetwing.errors import ConfigError, ModelError, format_size
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.vision import load_processor
from fleetwing.models import Model, trace_model
from fleetwing.models.eagle import EagleHead, is_eagle, load_eagle
from fleetwing.models.layers.rope import short_context
from fleetwing.models.mtp import MTPHead, load_mtp, may_have_mtp
from fleetwing.models.vision.tower import has_tower
from fleetwing.quantization import RECIPES, cpu_quantization
from fleetwing.sources import open_source
from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import AssumedCheckpoint
from fleetwing.sources.gguf.source import GGUFSource
from fleetwing.sources.vocab_map import find_vocab_map
from fleetwing.speculation.drafters.base import Drafter
from fleetwing.speculation.drafters.lookup import LookupDrafter
from fleetwing.speculation.drafters.model import STEP_TOKENS, DraftModel, ModelDrafter, within_window

if TYPE_CHECKING:
    from fleetwing.backends.split.connection import CloudConnection
    from fleetwing.backends.split.runner import SplitRunner

logger = logging.getLogger("fleetwing")

Draft = Model | EagleHead | MTPHead
_AMPLE_CONTEXT = 8192  # An optional vision tower may shrink the context to this, and no further.
_AMPLE_BESIDE_MTP = 32768  # The same for an MTP head, which only saves time.
_LEAST_TEXT = 512  # tokens, to which an encoder-only model's context may shrink
_USUAL_SPAN = 280  # the most tokens of an image under the settings that such towers are published with


def fetch_if_usable(
    model: str | os.PathLike[str], config: EngineConfig, *, is_here: bool = True
) -> ModelSource:
    """Opens the model's source, and downloads no weights that cannot run. `is_here` if the engine will."""
    for path in (config.adapters or {}).values():
        if not os.path.exists(path):  # noqa: PTH110 - it never raises
            raise ModelError(f"There is no adapter at {path}")

    def check(source: ModelSource, config: EngineConfig = config) -> None:
        config = applicable_config(source, config)
        base = trace_for(source, config, from_config=True)
        if may_drop_tower(base, config):
            base = base.without_tower("only what must fit is checked")
        if config.speculation == "mtp":
            _require_mtp_family(base)
        if config.chat_template is not None:
            ChatTemplate(source, config.chat_template)
        if config.vocab_map is not None:
            find_vocab_map(source, config.vocab_map, base.vocab_size)
        if is_here and config.device == "cuda":
            open_device(replace(config, threads=None), base)
        base = _shortened_to_fit(base, config, is_here)
        check_fit(base, None, sized_config(base, config, 0), is_here=is_here)
        if is_here and (name := _draft_name(base, config)):
            check_draft = partial(_check_draft_config, base, config)
            check_draft(_open_draft_source(name, base, check_draft))

    return open_source(model, config.revision, check=check)


def applicable_config(source: ModelSource, config: EngineConfig, *, logs: bool = False) -> EngineConfig:
    """Refuses options that mean nothing to an embedder. A server's cover all its models, so it drops them."""
    if not config.needing(get_args(Need)):
        return config
    try:
        program = trace_model(source, from_config=True).program
    except ModelError:  # The real trace will report it.
        return config
    if program.head and program.pooling:  # Only its weights, once they are here, show whether it has a head.
        with suppress(ModelError):
            program = trace_model(source).program
    if program.head:
        return config
    names = config.needing(["head", "cache"] if program.is_encoder_only else ["head"])
    if config.chat_template is not None and (files := source.pooling()) and not files.takes_chat_template:
        names = list(dict.fromkeys(["chat_template", *names]))
    if not names:
        return config
    why = "generates no text" + " and computes each text whole, with no cache" * program.is_encoder_only
    if not config.is_served:
        raise ConfigError(f"{', '.join(names)} would change nothing, as this model {why}")
    if logs:
        logger.info("Going without %s for %s, which %s", ", ".join(names), source.path, why)
    return config.without(names)


def trace_for(source: ModelSource, config: EngineConfig, *, from_config: bool = False) -> Model:
    """Traces a model with the settings that change its Program."""
    windows, sinks, length = config.attention_window, config.sink_tokens, config.max_model_len
    model = trace_model(source, windows, sinks, max_model_len=length, from_config=from_config)
    return model.without_tower("max_image_tokens is 0") if config.max_image_tokens == 0 else model


def may_drop_tower(model: Model, config: EngineConfig) -> bool:
    """Whether it has a vision tower that is optional, and that the settings do not ask for."""
    return model.is_tower_optional and has_tower(model.program) and not config.max_image_tokens


def trace_to_fit(source: ModelSource, config: EngineConfig, *, is_here: bool, logs: bool = False) -> Model:
    """As `trace_for`, and without an optional vision tower that the memory budget cannot afford."""
    whole = trace_for(source, config)
    model = _shortened_to_fit(whole, config, is_here)
    if logs and model is not whole:
        lengths = whole.trained_context, model.trained_context
        logger.warning("The memory budget lacks room for texts of %d tokens. Trying %d", *lengths)
    if not may_drop_tower(model, config):
        return model
    text = model.without_tower(
        "the memory budget has too little room for the vision tower. Give it more memory, or set "
        "max_image_tokens to load the tower anyway"
    )
    length = _context_that_fits(model, config, is_here)
    is_ample = length >= min(_AMPLE_CONTEXT, config.max_model_len or model.trained_context)
    return model if is_ample or length >= _context_that_fits(text, config, is_here) else text


def _shortened_to_fit(model: Model, config: EngineConfig, is_here: bool) -> Model:
    """An encoder-only model's scratch holds a whole text, so its context is halved while more then fits."""
    if not model.program.is_encoder_only or config.max_model_len or model.trained_context <= _LEAST_TEXT:
        return model
    length = _context_that_fits(model, config, is_here)
    while (half := model.trained_context // 2) > length and model.trained_context > _LEAST_TEXT:
        model = replace(model, trained_context=half)
        length = _context_that_fits(model, config, is_here)
    return model


def sized_config(model: Model, config: EngineConfig, largest_span: int) -> EngineConfig:
    """The config by which the model's runner and cache are sized."""
    if model.program.is_encoder_only:
        largest_span = min(config.max_model_len or model.trained_context, model.trained_context)
    return with_room_for_spans(config, model.program, largest_span)


def _context_that_fits(model: Model, config: EngineConfig, is_here: bool) -> int:
    """0 if the model does not fit. Where no plan can be made yet, its trained context."""
    sized = sized_config(model, config, _USUAL_SPAN if model.program.encoder else 0)
    try:
        plan = check_fit(model, None, sized, is_here=is_here)
    except ConfigError:
        return 0
    return plan.max_model_len if plan else model.trained_context


def plan_share(source: ModelSource, config: EngineConfig, *, is_on_gpu: bool) -> tuple[Model, MemoryPlan]:
    """The model as it would load within a server's share, and its plan. For a GPU that is an estimate."""
    if is_on_gpu:
        is_widened = source.is_quantized() and isinstance(source, GGUFSource)  # to int8, on a GPU
        formats = {"quantization": "int8" if is_widened else "none", "kv_dtype": "fp16"}
        chosen: dict[str, Any] = {
            name: auto for name, auto in formats.items() if getattr(config, name) == "auto"
        }
        config = replace(
            config, device="cpu", kv_host_memory=0, kv_cache_dir=None, kv_disk_size=None, **chosen
        )
    config = replace(config, device="cpu")
    model = trace_to_fit(source, config, is_here=True)
    images = load_processor(model, config.max_image_tokens)
    span = images.largest_part if images else model.trained_context * bool(model.program.encoder)
    return model, _plan_on_cpu(model, _find_draft(model, config), sized_config(model, config, span), span)


def open_engine(
    name: str, model: Model, config: EngineConfig, largest_span: int
) -> "tuple[Engine, CloudConnection | None]":
    """Loads the weights and starts an engine. `name` is the model as the user gave it."""
    draft = _find_draft(model, config)
    if draft and not isinstance(draft, MTPHead):
        logger.info("Drafting with %s", _draft_name(model, config))
    sized = sized_config(model, config, largest_span)
    plan = check_fit(model, draft, sized)
    if config.max_model_len is None and short_context(model.config.text()) == model.trained_context:
        logger.info(
            "Using the rotary factors for up to %d tokens. A larger max_model_len takes the long ones",
            model.trained_context,
        )
    start = partial(_start_engine, name, model, config, largest_span)
    # Only an unsplit model on a CPU has a plan yet. Elsewhere steps overlap, which a head's payload prevents.
    if draft or not plan or model.program.pooling or config.speculation not in (None, "auto"):
        return start(draft)
    problem = None
    try:
        if head := _affordable_mtp(model, sized, plan.max_model_len):
            return start(head)
    except (ModelError, ConfigError) as error:  # If the head is not at fault, it comes again.
        problem = str(error)
    started = start(None)
    if problem:
        logger.warning("Going without the model's MTP head. %s", problem)
    return started


def _affordable_mtp(base: Model, config: EngineConfig, length: int) -> MTPHead | None:
    """The model's own head, if the budget has room for it. `length` is the context that fits without it."""
    if (head := load_mtp(base)) is None:
        return None
    with suppress(ConfigError):
        plan = check_fit(base, head, config)
        if plan and plan.max_model_len >= min(length, _AMPLE_BESIDE_MTP):
            return head
    logger.info("Going without the model's MTP head, for which the memory budget has too little room")
    return None


def _start_engine(
    name: str, model: Model, config: EngineConfig, largest_span: int, draft: Draft | None
) -> "tuple[Engine, CloudConnection | None]":
    sized = sized_config(model, config, largest_span)
    if config.edge_layers:
        from fleetwing.backends.split.runner import open_split
    models = [model] if draft is None else [model, draft if isinstance(draft, Model) else draft.model]
    open_base = partial(open_split, name) if config.edge_layers else open_device(config, *models).open
    looks_up = model.program.head and config.speculation in (None, "auto", "lookup")
    drafters: list[Drafter] = [LookupDrafter()] if looks_up else []
    pooling = None if isinstance(draft, EagleHead) else model.program.pooling
    pooler = Pooler(model, pooling) if pooling else None
    with ExitStack() as cleanup:
        runner, draft_model = _open_runners(model, draft, sized, open_base, cleanup)
        cloud = cast("SplitRunner", runner).cloud if config.edge_layers else None
        drafters += [ModelDrafter(draft_model)] if draft_model else []
        own, encoder = draft_model.runner if draft_model else None, model.program.encoder
        plan = plan_memory(
            runner,
            sized,
            model.trained_context,
            own,
            encoder,
            largest_span,
            vocab_size=model.vocab_size,
            adapter_bytes=model.vision_lora_bytes,
        )
        round_trip = cloud.round_trip_seconds if cloud else None
        engine = Engine(
            runner,
            config,
            plan,
            drafters=drafters,
            draft=draft_model,
            encoder=encoder,
            pooler=pooler,
            round_trip=round_trip,
        )
        cleanup.pop_all()
    if isinstance(draft, MTPHead):
        logger.info("Drafting with the model's MTP head")
    return engine, cloud


def _open_runners(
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


def _find_draft(base: Model, config: EngineConfig) -> Draft | None:
    """The draft that the config asks for, if any."""
    if config.speculation == "mtp":
        _require_mtp_family(base)
        with _blaming_draft("the model's MTP head"):
            head = load_mtp(base)
        if head is None:
            raise ConfigError(
                f"speculation is 'mtp', but the weights in {base.source.path} have no MTP head. Tools that "
                "fine-tune or convert a model often leave it out"
            )
        return head
    name = _draft_name(base, config)
    if name is None:
        return None
    draft = load_draft(name, base, partial(_check_draft_config, base, config))
    kind = "eagle" if isinstance(draft, EagleHead) else "draft"
    if config.speculation not in (None, "auto", kind):
        what = "an EAGLE3 head" if kind == "eagle" else "a whole model"
        raise ConfigError(f"speculation is {config.speculation!r}, but {name} is {what}: use {kind!r}")
    return draft


def _require_mtp_family(base: Model) -> None:
    if not may_have_mtp(base):
        raise ConfigError("speculation is 'mtp', but this model's family has no MTP head")


def load_draft(
    name: str | Path, base: Model, check: Callable[[ModelSource], object] | None = None
) -> Model | EagleHead:
    """Fetches and traces a draft for `base`. `check` may refuse it before its weights are downloaded."""
    source = _open_draft_source(name, base, check)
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


def _draft_name(base: Model, config: EngineConfig) -> str | Path | None:
    if config.draft_model is not None or config.speculation != "eagle":
        return config.draft_model
    if not (folder := base.source.sidecar("draft")).is_dir():  # the model's own head
        raise ConfigError(f"speculation is 'eagle', which needs a draft_model or the folder {folder}")
    return folder


def _open_draft_source(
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


def _check_draft_config(base: Model, config: EngineConfig, source: ModelSource) -> None:
    """Checks that a draft model fits too. An EAGLE head, with one layer or none, is passed over."""
    with suppress(ModelError):
        draft = trace_model(source, from_config=True).without_tower("it is a draft")
        if len(draft.program.layers) > 1:
            check_fit(base, draft, config)


def check_fit(
    base: Model, draft: Draft | None, config: EngineConfig, *, is_here: bool = True
) -> MemoryPlan | None:
    """Raises the ConfigError that loading these would end in, if that can be told yet. Gives its plan."""
    program = base.program
    wanted_length(list(program.cache_groups), config, base.trained_context)
    if program.recurrent_ops and (config.draft_tree_size or 0) > MOST_RECURRENT_NODES + 1:
        raise ConfigError(
            f"draft_tree_size must be at most {MOST_RECURRENT_NODES + 1} for a model with recurrent layers, "
            f"not {config.draft_tree_size}"
        )
    if config.edge_layers:
        from fleetwing.backends.split.slicing import cut

        cut(program, *config.edge_layers)
        return None
    base = replace(base, vocab_map=None)
    models = [base]
    if isinstance(draft, Model | EagleHead):  # An MTP head has few weights of its own.
        models.append(draft.model if isinstance(draft, EagleHead) else draft)
    is_cpu = config.device == "cpu" or (config.device == "auto" and not system.has_nvidia_gpu())
    if is_here and is_cpu and not any(_has_unknown_format(model, config) for model in models):
        return _plan_on_cpu(base, draft, config)
    if config.memory and config.memory < (
        least := sum(least_weight_bytes(model, config, is_cpu) for model in models)
    ):
        raise ConfigError(
            f"memory is {format_size(config.memory)}, but the weights alone take at least "
            f"{format_size(least)}. Give it more memory, or use a smaller model or quantization."
        )
    return None


def _plan_on_cpu(base: Model, draft: Draft | None, config: EngineConfig, span: int = 0) -> MemoryPlan:
    from fleetwing.backends.cpu.runner import CPUDevice

    open_blank = CPUDevice(config.threads, is_blank=True).open
    with ExitStack() as cleanup:
        runner, draft_model = _open_runners(base, draft, config, open_blank, cleanup)
        own = draft_model.runner if draft_model else None
        context, encoder = base.trained_context, base.program.encoder
        return plan_memory(
            runner,
            config,
            context,
            own,
            encoder,
            span,
            vocab_size=base.vocab_size,
            adapter_bytes=base.vision_lora_bytes,
            is_trial=True,
        )


def _has_unknown_format(model: Model, config: EngineConfig) -> bool:
    """Only its tensors tell which layers of a quantized checkpoint are quantized."""
    checkpoint = model.checkpoint
    if not isinstance(checkpoint, AssumedCheckpoint) or config.quantization not in ("auto", "none"):
        return False
    return model.source.is_quantized()


def least_weight_bytes(model: Model, config: EngineConfig, pages_experts: bool) -> int:
    tensors = model.program.all_tensors("matrix", "table")
    names = {name for tensor in tensors if tensor.experts == 1 or not pages_experts for name in tensor.names}
    is_stored = model.checkpoint.quant_method or _has_unknown_format(model, config)
    rounded = RECIPES[cpu_quantization(config.quantization, None)]
    bits = model.source.least_bits if is_stored else rounded.bits
    return model.checkpoint.size(names) * bits // 8
