"""Assembles an engine: a model's source, its Program, a device, a runner with its store, and drafters.

Weights are slow to download and to pack, so settings that cannot work are refused before either.
`fetch_if_usable` traces the model from its config alone, and `open_engine` checks once more with the real
tensors' types. `sizing.py` has the check of memory, and `drafts.py` finds and opens a draft.
"""

import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast, get_args

from fleetwing.backends import open_device
from fleetwing.config import EngineConfig, Need
from fleetwing.engine.engine import Engine
from fleetwing.engine.memory import plan_memory
from fleetwing.engine.pooling import Pooler
from fleetwing.errors import ConfigError, ModelError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.loader.drafts import (
    Draft,
    draft_name,
    find_draft,
    load_draft,
    open_draft_source,
    open_runners,
    require_mtp_family,
)
from fleetwing.loader.sizing import (
    affordable_mtp,
    check_draft_config,
    check_fit,
    least_weight_bytes,
    may_drop_tower,
    plan_share,
    shortened_to_fit,
    sized_config,
    trace_for,
    trace_to_fit,
)
from fleetwing.models import Model, trace_model
from fleetwing.models.eagle import EagleHead
from fleetwing.models.layers.rope import short_context
from fleetwing.models.mtp import MTPHead
from fleetwing.sources import open_source
from fleetwing.sources.base import ModelSource
from fleetwing.sources.vocab_map import find_vocab_map
from fleetwing.speculation.drafters.base import Drafter
from fleetwing.speculation.drafters.lookup import LookupDrafter
from fleetwing.speculation.drafters.model import ModelDrafter

if TYPE_CHECKING:
    from fleetwing.backends.split.connection import CloudConnection
    from fleetwing.backends.split.runner import SplitRunner

__all__ = [
    "applicable_config",
    "check_fit",
    "fetch_if_usable",
    "least_weight_bytes",
    "load_draft",
    "may_drop_tower",
    "open_engine",
    "plan_share",
    "sized_config",
    "trace_for",
    "trace_to_fit",
]

logger = logging.getLogger("fleetwing")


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
            require_mtp_family(base)
        if config.chat_template is not None:
            ChatTemplate(source, config.chat_template)
        if config.vocab_map is not None:
            find_vocab_map(source, config.vocab_map, base.vocab_size)
        if is_here and config.device == "cuda":
            open_device(replace(config, threads=None), base)
        base = shortened_to_fit(base, config, is_here)
        check_fit(base, None, sized_config(base, config, 0), is_here=is_here)
        if is_here and (name := draft_name(base, config)):
            check_draft = partial(check_draft_config, base, config)
            check_draft(open_draft_source(name, base, check_draft))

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


def open_engine(
    name: str, model: Model, config: EngineConfig, largest_span: int
) -> "tuple[Engine, CloudConnection | None]":
    """Loads the weights and starts an engine. `name` is the model as the user gave it."""
    draft = find_draft(model, config, partial(check_draft_config, model, config))
    if draft and not isinstance(draft, MTPHead):
        logger.info("Drafting with %s", draft_name(model, config))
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
        if head := affordable_mtp(model, sized, plan.max_model_len):
            return start(head)
    except (ModelError, ConfigError) as error:  # If the head is not at fault, it comes again.
        problem = str(error)
    started = start(None)
    if problem:
        logger.warning("Going without the model's MTP head. %s", problem)
    return started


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
        runner, draft_model = open_runners(model, draft, sized, open_base, cleanup)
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
