"""Whether a model fits the memory budget, told before its weights are read, and what to drop if not.

For this machine's CPU the check is the real memory plan, made on runners whose weights are blank. For a GPU
or another machine it can only compare `memory` with the least that the weights could take.
"""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fleetwing import system
from fleetwing.backends.step import MOST_RECURRENT_NODES
from fleetwing.config import EngineConfig
from fleetwing.engine.media import with_room_for_spans
from fleetwing.engine.memory import MemoryPlan, plan_memory, wanted_length
from fleetwing.errors import ConfigError, ModelError, format_size
from fleetwing.frontend.vision import load_processor
from fleetwing.loader.drafts import Draft, find_draft, open_runners
from fleetwing.models import Model, trace_model
from fleetwing.models.eagle import EagleHead
from fleetwing.models.mtp import MTPHead, load_mtp
from fleetwing.models.vision.tower import has_tower
from fleetwing.quantization import RECIPES, cpu_quantization
from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import AssumedCheckpoint
from fleetwing.sources.gguf.source import GGUFSource
from fleetwing.sources.vocab_map import find_vocab_map

logger = logging.getLogger("fleetwing")

_AMPLE_CONTEXT = 8192  # An optional vision tower may shrink the context to this, and no further.
_AMPLE_BESIDE_MTP = 32768  # The same for an MTP head, which only saves time.
_LEAST_TEXT = 512  # tokens, to which an encoder-only model's context may shrink
_USUAL_SPAN = 280  # the most tokens of an image under the settings that such towers are published with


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
    model = shortened_to_fit(whole, config, is_here)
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


def shortened_to_fit(model: Model, config: EngineConfig, is_here: bool) -> Model:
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
    if model.program.head:  # A reduced head is a copy of its rows, and a share has no room to spare.
        model = replace(model, vocab_map=find_vocab_map(source, config.vocab_map, model.vocab_size))
    images = load_processor(model, config.max_image_tokens)
    span = images.largest_part if images else model.trained_context * bool(model.program.encoder)
    draft = find_draft(model, config, partial(check_draft_config, model, config))
    return model, _plan_on_cpu(model, draft, sized_config(model, config, span), span)


def affordable_mtp(base: Model, config: EngineConfig, length: int) -> MTPHead | None:
    """The model's own head, if the budget has room for it. `length` is the context that fits without it."""
    if (head := load_mtp(base)) is None:
        return None
    with suppress(ConfigError):
        plan = check_fit(base, head, config)
        if plan and plan.max_model_len >= min(length, _AMPLE_BESIDE_MTP):
            return head
    logger.info("Going without the model's MTP head, for which the memory budget has too little room")
    return None


def check_draft_config(base: Model, config: EngineConfig, source: ModelSource) -> None:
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
        runner, draft_model = open_runners(base, draft, config, open_blank, cleanup)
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
