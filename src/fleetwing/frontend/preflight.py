"""Refuses settings that cannot work, before any weights are downloaded or packed.

For this machine's CPU it makes the real memory plan, on back ends whose weights are blank. For a GPU or
another machine it can only compare `memory` with the least that the weights could take.
"""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from fleetwing import system
from fleetwing.backends import card_for
from fleetwing.backends.base import Backend, BackendOptions, KVGroup
from fleetwing.engine.memory import plan_memory, wanted_length
from fleetwing.engine.options import EngineOptions
from fleetwing.errors import ConfigError, ModelError, format_size
from fleetwing.frontend.options import is_split
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.ir.program import Embed, Linear
from fleetwing.models import Model, fetch_model, load_model
from fleetwing.models.eagle import EagleHead
from fleetwing.sources.checkpoint import AssumedCheckpoint
from fleetwing.sources.schemes import scheme_in_config, scheme_in_own_file
from fleetwing.sources.vocab_map import find_vocab_map
from fleetwing.speculation.loading import draft_name, locate_draft, open_both
from fleetwing.speculation.options import SpeculationOptions

_Options = TypeVar("_Options", BackendOptions, EngineOptions, SpeculationOptions)
_LEAST_BITS = {"int4": 4, "int8": 8, "auto": 8, "none": 16}


def pick_options(kind: type[_Options], values: Mapping[str, Any]) -> _Options:
    """One layer's settings, out of all. Making them finds those that contradict each other."""
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})


def fetch_if_usable(
    model: str | os.PathLike[str], values: Mapping[str, Any], *, is_here: bool = True
) -> Path:
    """The model's folder. `values` has every keyword of `LLM`, and `is_here` if its engine will run here."""
    pick_options(EngineOptions, values)
    speculation = pick_options(SpeculationOptions, {**values, "speculation": values["speculation"] or "auto"})
    for path in (values["adapters"] or {}).values():
        if not os.path.exists(path):  # noqa: PTH110 - it never raises
            raise ModelError(f"There is no adapter at {path}")

    def check(folder: Path) -> None:
        base = load_model(folder, values["attention_window"], values["sink_tokens"], from_config=True)
        if values["chat_template"] is not None:
            ChatTemplate(folder, values["chat_template"])
        if values["vocab_map"] is not None:
            find_vocab_map(folder, values["vocab_map"], base.vocab_size)
        if is_here and values["device"] == "cuda":
            card_for(BackendOptions("cuda"))
        check_fit(base, None, values, is_here=is_here)
        if is_here and (name := draft_name(base, speculation)):
            draft = locate_draft(name, base, lambda folder: check_draft_config(base, folder, values))
            check_draft_config(base, draft, values)

    return fetch_model(model, values["revision"], check)


def check_draft_config(base: Model, folder: Path, values: Mapping[str, Any]) -> None:
    """An EAGLE head is not counted yet. Its config can be that of a model of one layer, or of none."""
    with suppress(ModelError):
        draft = load_model(folder, from_config=True)
        if len(draft.program.layer_inputs) > 1:
            check_fit(base, draft, values)


def check_fit(
    base: Model, draft: Model | EagleHead | None, values: Mapping[str, Any], *, is_here: bool = True
) -> None:
    """Raises the ConfigError that loading these would end in, if that can be told yet."""
    engine, program = pick_options(EngineOptions, values), base.program
    groups = [KVGroup(ops[0].window, ops[0].sink_tokens, len(ops), 0) for ops in program.attention_groups]
    wanted_length(groups, engine, base.trained_context)
    if is_split(values):
        from fleetwing.backends.split.slicing import cut

        cut(program, values["edge_first_layers"] or 1, values["edge_last_layers"] or 1)
        return
    options = replace(pick_options(BackendOptions, values), vocab_map=None)
    models = [base, *([draft.model if isinstance(draft, EagleHead) else draft] if draft else [])]
    is_cpu = options.device == "cpu" or (options.device == "auto" and not system.has_nvidia_gpu())
    if is_here and is_cpu and not any(_has_unknown_format(model, options) for model in models):
        _plan_on_cpu(base, draft, options, engine)
    elif engine.memory and engine.memory < (least := sum(_least_bytes(model, options) for model in models)):
        raise ConfigError(
            f"memory is {format_size(engine.memory)}, but the weights alone take at least "
            f"{format_size(least)}. Give it more memory, or use a smaller model or quantization."
        )


def _plan_on_cpu(
    base: Model, draft: Model | EagleHead | None, options: BackendOptions, engine: EngineOptions
) -> None:
    from fleetwing.backends.cpu.backend import CPUBackend

    with ExitStack() as cleanup:

        def open_blank(model: Model, options: BackendOptions, beside: Backend | None = None) -> Backend:
            backend = CPUBackend(model, options, getattr(beside, "machine", None), is_blank=True)
            cleanup.callback(backend.close)
            return backend

        if draft:
            backend, drafting = open_both(base, draft, options, open_blank, open_blank)
        else:
            backend, drafting = open_blank(base, options), None
        own = drafting.backend if drafting else None
        context, encoder = base.trained_context, base.program.encoder
        plan_memory(backend, engine, context, own, encoder, vocab_size=base.vocab_size, is_trial=True)


def _has_unknown_format(model: Model, options: BackendOptions) -> bool:
    """Only its tensors tell which layers of a quantized checkpoint are quantized."""
    checkpoint = model.checkpoint
    if not isinstance(checkpoint, AssumedCheckpoint) or options.quantization not in ("auto", "none"):
        return False
    return bool(scheme_in_config(checkpoint.folder) or scheme_in_own_file(checkpoint.folder))


def _least_bytes(model: Model, options: BackendOptions) -> int:
    ops = [op for graph in model.program.graphs for op in graph.ops]
    names = {name for op in ops if isinstance(op, Linear) for name in op.weights}
    names |= {op.table for op in ops if isinstance(op, Embed)}
    is_stored = model.checkpoint.quant_method or _has_unknown_format(model, options)
    bits = 4 if is_stored else _LEAST_BITS[options.quantization]
    return sum(math.prod(model.checkpoint.tensors[name].shape) for name in names) * bits // 8
