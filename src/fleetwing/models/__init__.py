"""Model families, and how a source becomes a traced `Model`.

A family is one function of a config and a `Tracer`. It computes nothing: it names the checkpoint's tensors
and records ops, as a Program that any back end can run. `FAMILIES` finds it by `model_type`.
"""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, Self

from fleetwing.errors import ConfigError, ModelError
from fleetwing.ir.ops import Embed
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral3,
    modernbert,
    nemotron_h,
    nomic_bert,
    phi3,
    qwen,
    qwen_hybrid,
    smollm3,
    t5,
)
from fleetwing.models.layers.rope import short_context, trained_context
from fleetwing.models.media import SequenceFormat
from fleetwing.models.vision import internvl, phi4, qwen_vl, smolvlm
from fleetwing.models.vision.tower import has_tower
from fleetwing.sources import open_source
from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import AssumedCheckpoint, Checkpoint
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.pooling import PoolingConfig
from fleetwing.sources.sentence_transformers import only_pools
from fleetwing.sources.vision_lora import VisionLoRA, find_vision_lora

logger = logging.getLogger("fleetwing")


class Family(NamedTuple):
    """The models that one function traces."""

    architecture: str  # the class that `transformers` saves it from
    forward: Callable[[ModelConfig, Tracer], Program]
    defaults: Mapping[str, Any] = {}  # for the text model's keys that config.json leaves out
    sequence_format: type[SequenceFormat] = SequenceFormat
    # For a family that many run for text alone: it traces a checkpoint whose tower is missing or unusable.
    without_tower: Callable[[ModelConfig, Tracer], Program] | None = None
    context: Callable[[ModelConfig], int] = trained_context  # from the text model's config
    has_vision_lora: bool = False

    @property
    def architectures(self) -> list[str]:
        """Also the classes of an embedding model or a reranker, and of an encoder with its training head."""
        stem = re.sub(r"(For[A-Z]\w+|Model)$", "", self.architecture)
        ends = ("Model", "ForSequenceClassification")
        if self.architecture.endswith("Model"):
            return [stem + end for end in (*ends, "ForMaskedLM", "ForPreTraining")]
        return [self.architecture, *(stem + text + end for text in ("", "Text") for end in ends)]


# By `model_type`.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.llama),
    "mistral": Family("MistralForCausalLM", llama.mistral, llama.MISTRAL_DEFAULTS),
    "mixtral": Family("MixtralForCausalLM", llama.mixtral, llama.MIXTRAL_DEFAULTS),
    "ministral3": Family("Ministral3ForCausalLM", mistral3.ministral3, mistral3.DEFAULTS),
    "mistral3": Family("Mistral3ForConditionalGeneration", mistral3.mistral3, llama.MISTRAL_DEFAULTS),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2, qwen.DEFAULTS),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3, qwen.DEFAULTS),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe, qwen.DEFAULTS),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen_hybrid.qwen3_next, qwen_hybrid.NEXT_DEFAULTS),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen_hybrid.qwen3_5_text, qwen_hybrid.DEFAULTS),
    "qwen3_5": Family(
        "Qwen3_5ForConditionalGeneration",
        qwen_vl.qwen3_5,
        qwen_hybrid.DEFAULTS,
        without_tower=qwen_hybrid.qwen3_5_text,
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM", qwen_hybrid.qwen3_5_moe_text, qwen_hybrid.MOE_DEFAULTS
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        qwen_vl.qwen3_5_moe,
        qwen_hybrid.MOE_DEFAULTS,
        without_tower=qwen_hybrid.qwen3_5_moe_text,
    ),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.gemma3_text, gemma3.DEFAULTS),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        gemma3.gemma3,
        gemma3.DEFAULTS,
        without_tower=gemma3.gemma3_without_tower,
    ),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.gemma4_text, gemma4.DEFAULTS),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration",
        gemma4.gemma4,
        gemma4.DEFAULTS,
        without_tower=gemma4.gemma4_without_tower,
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", gemma4.gemma4_unified_text, gemma4.UNIFIED_DEFAULTS
    ),
    "gemma4_unified": Family(
        "Gemma4UnifiedForConditionalGeneration",
        gemma4.gemma4_unified,
        gemma4.UNIFIED_DEFAULTS,
        without_tower=gemma4.gemma4_unified_without_tower,
    ),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss, gpt_oss.DEFAULTS),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3, phi3.DEFAULTS),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3, smollm3.DEFAULTS),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.granitemoe),
    "granitemoeshared": Family("GraniteMoeSharedForCausalLM", granite.granitemoe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite.granitemoehybrid),
    "lfm2": Family("Lfm2ForCausalLM", lfm2.lfm2, lfm2.DEFAULTS),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", lfm2.lfm2_moe, lfm2.DEFAULTS),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h.nemotron_h, nemotron_h.DEFAULTS),
    "idefics3": Family("Idefics3ForConditionalGeneration", smolvlm.smolvlm),
    "smolvlm": Family("SmolVLMForConditionalGeneration", smolvlm.smolvlm),
    "qwen2_vl": Family("Qwen2VLForConditionalGeneration", qwen_vl.qwen2_vl, qwen_vl.DEFAULTS),
    "qwen2_5_vl": Family("Qwen2_5_VLForConditionalGeneration", qwen_vl.qwen2_5_vl, qwen_vl.DEFAULTS),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", qwen_vl.qwen3_vl, qwen_vl.DEFAULTS_3),
    "internvl": Family("InternVLForConditionalGeneration", internvl.internvl, qwen.DEFAULTS),
    **{
        model_type: Family(
            architecture,
            phi4.phi4_multimodal,
            phi4.DEFAULTS,
            without_tower=phi4.phi4_without_tower,
            has_vision_lora=True,
        )
        for model_type, architecture in phi4.ARCHITECTURES.items()
    },
    "bert": Family("BertModel", bert.bert, bert.DEFAULTS),
    "roberta": Family("RobertaModel", bert.roberta, context=bert.roberta_context),
    "xlm-roberta": Family("XLMRobertaModel", bert.roberta, context=bert.roberta_context),
    "camembert": Family("CamembertModel", bert.roberta, context=bert.roberta_context),
    "mpnet": Family("MPNetModel", bert.mpnet, context=bert.mpnet_context),
    "distilbert": Family("DistilBertModel", bert.distilbert, bert.DEFAULTS),
    "nomic_bert": Family("NomicBertModel", nomic_bert.nomic_bert, context=nomic_bert.context),
    "modernbert": Family("ModernBertModel", modernbert.modernbert, modernbert.DEFAULTS),
    "t5": Family("T5ForConditionalGeneration", t5.t5, t5.DEFAULTS, t5.EncoderDecoderFormat),
}


@dataclass(frozen=True)
class Model:
    """A traced model: its Program, and the checkpoint that holds the tensors it names."""

    program: Program
    checkpoint: Checkpoint
    vocab_size: int
    trained_context: int  # with LongRoPE, as far as the factors that it was traced with reach
    config: ModelConfig = field(default_factory=lambda: ModelConfig({}))
    sequence_format: SequenceFormat = field(default_factory=lambda: SequenceFormat(ModelConfig({})))
    vocab_map: tuple[int, ...] | None = None  # the only ids that can be sampled, ascending
    is_tower_optional: bool = False  # whether it should rather refuse images than fail to start
    why_no_images: str = "this model reads only text"  # if it has no tower
    vision_lora: VisionLoRA | None = None  # the adapter of every request that has an image

    @property
    def source(self) -> ModelSource:
        return self.checkpoint.source

    def without_tower(self, why: str) -> Self:
        """The model with any vision tower left unread. Its other ops stay as they are."""
        if not has_tower(self.program):
            return self
        return replace(self, program=replace(self.program, encoder=None), why_no_images=why, vision_lora=None)

    @property
    def vision_lora_bytes(self) -> int:
        return self.vision_lora.nbytes if self.vision_lora else 0


def load_model(
    model: str | os.PathLike[str],
    attention_window: Sequence[int | None] | None = None,
    sink_tokens: int = 0,
    *,
    max_model_len: int | None = None,
    revision: str | None = None,
) -> Model:
    """Fetches and traces a model, by its path or its hub id."""
    return trace_model(
        fetch_model(model, revision), attention_window, sink_tokens, max_model_len=max_model_len
    )


def fetch_model(model: str | os.PathLike[str], revision: str | None = None) -> ModelSource:
    """Opens a model's source. One that no family can run is refused before its weights are downloaded."""
    return open_source(model, revision, check=partial(trace_model, from_config=True))


def trace_model(
    source: ModelSource,
    attention_window: Sequence[int | None] | None = None,
    sink_tokens: int = 0,
    *,
    max_model_len: int | None = None,
    from_config: bool = False,
) -> Model:
    """Checks a source and traces its model. No weight is read yet, and `from_config` needs none there."""
    family = _family_of(source.config)
    trace = partial(_trace, source, family, attention_window, sink_tokens, max_model_len, from_config)
    try:
        if pooling := source.pooling():
            return trace(pooling)
    except ModelError as error:
        if only_pools(source.config) or family.architecture.endswith("Model"):
            raise
        try:
            model = trace(None)
        except ModelError:
            raise error from None
        if not from_config:
            logger.warning("The model generates, but cannot embed or rerank. %s", error)
        return model
    return trace(None)


def _trace(
    source: ModelSource,
    family: Family,
    attention_window: Sequence[int | None] | None,
    sink_tokens: int,
    max_model_len: int | None,
    from_config: bool,
    pooling: PoolingConfig | None,
) -> Model:
    config = source.config
    _, forward, defaults, sequence_format, without_tower, stated_context, has_vision_lora = family
    context = stated_context(config.text(defaults))
    is_long = takes_long_factors(config, max_model_len, attention_window)
    context = context if is_long else min(context, short_context(config.text(defaults)) or context)
    windows = [window or None for window in attention_window or [None]]
    _check_windows(windows, sink_tokens, context)

    def trace(forward: Callable[[ModelConfig, Tracer], Program]) -> Model:
        checkpoint = AssumedCheckpoint(source) if from_config else source.checkpoint()
        checkpoint.variant = "long_factor" if is_long else ""
        program = forward(config, Tracer(checkpoint, windows, sink_tokens, context, pooling))
        if pooling and not program.pooling:
            config.refuse("model_type", "this family neither embeds nor reranks")
        _check_windows_fit(program, windows)
        vocab_size = checkpoint.tensors[program.ops_of(Embed)[0].table].shape[0]
        vocab_size = program.head.output.width if program.head else vocab_size
        length = context
        if pooling and pooling.max_tokens and not program.head:
            length = min(context, max(pooling.max_tokens, max_model_len or 0))
        return Model(program, checkpoint, vocab_size, length, config, sequence_format(config))

    if without_tower is None:
        return trace(forward)
    try:
        model = replace(trace(forward), is_tower_optional=True)
        if has_vision_lora:
            model = replace(model, vision_lora=find_vision_lora(model.checkpoint))
    except (ModelError, ConfigError) as error:  # If the text model is at fault, this raises again.
        why = f"the model's vision tower cannot run. {error}"
        return replace(trace(without_tower), is_tower_optional=True, why_no_images=why)
    try:
        source.image_processor_config()
    except ModelError as error:
        return model.without_tower(f"the model's image settings cannot be read. {error}")
    return model


def takes_long_factors(
    config: ModelConfig, max_model_len: int | None, attention_window: Sequence[int | None] | None
) -> bool:
    """Whether the model has LongRoPE, and these settings ask for more than its short factors serve."""
    short = short_context(config.text())
    asked = max(length or 0 for length in (max_model_len, *(attention_window or ())))
    return short is not None and short < min(asked, trained_context(config.text()))


def _family_of(config: ModelConfig) -> Family:
    if config.as_dict().get("model_type") == "internvl_chat":
        config.refuse("model_type", internvl.USE_CONVERTED)
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    if set(family.architectures).isdisjoint(config.names("architectures") or [family.architecture]):
        shown = (name for name in family.architectures if name == family.architecture or "Text" not in name)
        config.refuse("architectures", f"supported: {', '.join(shown)}")
    return family


def _check_windows(windows: list[int | None], sink_tokens: int, context: int) -> None:
    sizes = [window for window in windows if window is not None]
    if sink_tokens and not sizes:
        raise ConfigError("sink_tokens needs an attention_window")
    if sizes and min(sizes) <= sink_tokens:
        raise ConfigError(f"attention_window ({min(sizes)}) must be larger than sink_tokens ({sink_tokens})")
    if sizes and max(sizes) > context:
        raise ConfigError(
            f"attention_window ({max(sizes)}) exceeds the {context} tokens the model was trained on"
        )


def _check_windows_fit(program: Program, windows: list[int | None]) -> None:
    """The tracer has narrowed the model's own windows to those asked for."""
    layers = program.cached_attention
    if not layers:
        raise ModelError("The model has no attention layer. Recurrent layers are supported only beside some")
    if program.is_encoder_only and any(windows):
        raise ConfigError("attention_window cannot be used with this model, which attends in both directions")
    if len(windows) > len(layers):
        raise ConfigError(
            f"attention_window lists {len(windows)} windows, but the model has {len(layers)} layers "
            "with keys and values of their own"
        )
    if not any(windows):
        return
    # Sinks are scored as if they were just behind the window, which one position can say but not three.
    if any(op.sink_tokens and op.axes for op in layers):
        raise ConfigError(
            "sink_tokens cannot be used with this model, whose positions have three axes. "
            "attention_window alone can."
        )
    if not any(asked and op.window == asked for op, asked in zip(layers, cycle(windows))):
        own = max(op.window or 0 for op in layers)
        raise ConfigError(f"attention_window changes nothing, as the model's own window ({own}) is narrower")
