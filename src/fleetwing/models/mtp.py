"""A checkpoint's own multi-token-prediction (MTP) head: a decoder layer that looks one token further.

It joins the normalized embedding of a token and the normalized hidden state before that token, in this order,
and projects them to the layer's input. The hidden state is the base model's after its final norm or, after a
draft token, the head's own after its own. The embedding and the output head are the base model's.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from fleetwing.errors import ModelError
from fleetwing.ir.cache_spec import PayloadSpec
from fleetwing.ir.ops import Embed, SelectRows, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import FAMILIES, Model, nemotron_h, qwen_hybrid
from fleetwing.sources.config import ModelConfig

# Tokenizers give common tokens low ids. The logits of all 248,000 can take a third of a small model's step.
SHORTLIST = 49152


@dataclass(frozen=True)
class MTPHead:
    """An MTP head, with the base model that it drafts for.

    A row's features are one hidden state. The head's Program has its own next one as its tap.
    """

    model: Model
    base: Model  # with its last hidden state as its payload

    @property
    def shortlist(self) -> int:
        """How many of the first ids are worth a logit in most texts, or 0 if leaving any out saves little."""
        return SHORTLIST if self.base.vocab_size >= 2 * SHORTLIST else 0


def _qwen(config: ModelConfig, tracer: Tracer, path: str, token: Value, hidden: Value) -> Value:
    layers, first = qwen_hybrid.HybridLayers(config, tracer), f"{path}.layers.0"
    token = layers.norm(f"{path}.pre_fc_norm_embedding", token)
    hidden = layers.norm(f"{path}.pre_fc_norm_hidden", hidden)
    x = tracer.linear(tracer.join(token, hidden), {f"{path}.fc": hidden.width})
    tracer.begin_layer(x)
    has_experts = f"{first}.mlp.gate.weight" in tracer.checkpoint.tensors
    return layers.norm(f"{path}.norm", layers(first, x, is_recurrent=False, has_experts=has_experts))


def _nemotron(config: ModelConfig, tracer: Tracer, path: str, token: Value, hidden: Value) -> Value:
    kinds, first = nemotron_h.read_kinds(config, "mtp_"), f"{path}.layers.0"
    if "full_attention" not in kinds or "linear_attention" in kinds:
        raise ModelError("Its layers must have attention, and no Mamba-2")
    norm, blocks = nemotron_h.read_norm(config, tracer), nemotron_h.read_blocks(config, tracer, kinds)
    both = tracer.join(norm(f"{first}.enorm", token), norm(f"{first}.hnorm", hidden))
    x = tracer.linear(both, {f"{first}.eh_proj": hidden.width})
    for index, kind in enumerate(kinds):
        tracer.begin_layer(x)
        x = blocks[kind](f"{path}.layers.{index}.mixer", norm(f"{path}.layers.{index}.norm", x), x)
    return norm(f"{path}.layers.{len(kinds) - 1}.final_layernorm", x)


# By `model_type`. Each takes the text config, the head's path, a token's embedding and a hidden state.
_HEADS: dict[str, Callable[[ModelConfig, Tracer, str, Value, Value], Value]] = {
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _qwen),
    "nemotron_h": _nemotron,
}


def may_have_mtp(base: Model) -> bool:
    """Whether its family is published with a head. Only the weights tell if it has one."""
    return base.config.choice("model_type", FAMILIES) in _HEADS


def load_mtp(base: Model) -> MTPHead | None:
    """Traces the head, if the weights have one, whatever the config says."""
    if not may_have_mtp(base):
        return None
    checkpoint = copy.copy(base.checkpoint)
    checkpoint.tensors = dict(checkpoint.tensors)
    checkpoint.variant += "mtp"  # so that its packed weights get a file of their own
    tracer = Tracer(checkpoint, [None], 0, base.trained_context)
    path = tracer.saved_as(*qwen_hybrid.MTP_PATHS)
    if not any(name.startswith(f"{path}.") for name in checkpoint.tensors):
        return None
    if base.program.pooling:
        raise ModelError("A model that embeds or reranks takes no MTP head, as both need its hidden states")

    def spare(name: str) -> bool:
        """A head may have more layers for later draft tokens. The first, run again, drafts those too."""
        layer = re.match(rf"{path}\.layers\.(\d+)\.", name)
        return int(layer[1]) >= len(tracer.graph().layers) if layer else not name.startswith(f"{path}.")

    family, head = base.config.choice("model_type", FAMILIES), base.program.lm_head
    config, embed = base.config.text(FAMILIES[family].defaults), base.program.ops_of(Embed)[0]
    [hidden] = tracer.inputs(head.input.width)
    token = tracer.add(replace(embed, output=tracer.value(hidden.width)))
    x = _HEADS[family](config, tracer, path, token, hidden)
    output = head.weights[0].removesuffix(".weight")
    program = tracer.finish(x, output, base.vocab_size, tied_to=None, spare=spare)
    program = replace(program, taps=(program.lm_head.input,))
    model = Model(program, checkpoint, base.vocab_size, base.trained_context, config)
    return MTPHead(model, replace(base, program=_keeping_last_hidden(base.program)))


def _keeping_last_hidden(program: Program) -> Program:
    """The same model, with the input of its head for every row as its payload.

    The ops that ran only on sampled rows then run on all. Each row is computed alone, so no bit changes.
    """
    whole = {op.output: op.input for op in program.ops_of(SelectRows)}

    def all_rows(value: Value) -> Value:
        return whole.get(value) or value._replace(selected=False)

    body = [op.rewired(all_rows(op.output), all_rows) for op in program.body if op.output not in whole]
    hidden = all_rows(program.lm_head.input)
    body.append(SelectRows(program.lm_head.input, hidden))
    return replace(program, body=tuple(body), taps=(hidden,), payload=PayloadSpec(hidden.width))
