"""An EAGLE3 head in PyTorch, and its training on the base model's probabilities.

It runs as when it drafts: on its own hidden states after the first draft token. A resumed run ends as an
unbroken one would.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fleetwing.ir.ops import Embed, Experts, Gate, Linear, Norm
from fleetwing.models import Model
from fleetwing.models.eagle import layer_settings
from fleetwing.models.layers.rope import is_plain, read_rope, rope_settings
from fleetwing.sources.config import ModelConfig
from fleetwing.training.examples import Example
from fleetwing.training.workspace import Tensors

_INHERITED = (
    *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_SCALE_SAMPLE = 16  # examples
_LEARNING_RATE = 1.2e-3  # at a width of 576; wider layers take smaller steps
_WARMUP = 0.03
_UPDATE_TOKENS = 384
_LEVEL_DECAY = 0.8  # A deeper draft token counts only if those before it were right.
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Head(nn.Module):
    """A trainable EAGLE3 head. Its embedding and output rows are the base model's and stay fixed."""

    def __init__(self, base: Model, examples: Sequence[Example], vocab_size: int) -> None:
        super().__init__()
        program, read = base.program, base.checkpoint.read
        last_norm = program.ops_of(Norm)[-1]
        self._config = _layer_config(base, last_norm)
        width, inner = self._config["hidden_size"], self._config["intermediate_size"]
        self._heads = heads = base.program.cached_attention[0].heads
        rope = read_rope(ModelConfig(self._config), heads.size)
        self._frequencies, self._score_scale = torch.tensor(rope.frequencies), rope.gain * heads.size**-0.5
        self._embedding = torch.tensor(read(program.ops_of(Embed)[0].table))
        self.token_ids = _likeliest_tokens(examples, base.vocab_size, vocab_size)
        self._output = torch.tensor(read(base.program.lm_head.weights[0])[self.token_ids.numpy()])
        # Channels of a residual stream differ in size a thousandfold. `fc` learns on evened ones.
        sample = torch.cat([example.features for example in examples[:_SCALE_SAMPLE]])
        self._scales = 1 / sample.float().abs().median(dim=0).values.clamp(min=1e-6)
        self._stream_scale = program.stream_scale

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False)

        self.fc = linear(len(self._scales), width)
        self.qkv = linear(2 * width, (heads.query + 2 * heads.kv) * heads.size)
        self.o_proj = linear(heads.query * heads.size, width)
        self.gate_proj, self.up_proj, self.down_proj = (
            linear(width, inner),
            linear(width, inner),
            linear(inner, width),
        )
        self.token_norm, self.hidden_norm, self.mlp_norm, self.norm = (
            nn.RMSNorm(width, last_norm.epsilon) for _ in range(4)
        )
        self.norm.weight.data = torch.tensor(read(last_norm.weight))

    def draft_logits(self, example: Example, depth: int) -> Iterator[Tensor]:
        """For each level d from 0: logits for the answer's tokens from d + 1 on, drafted d + 1 ahead."""
        tokens, answer = example.tokens, len(example.best_ids)
        end = len(tokens) - 2  # The last position that has a token to draft, plus one.
        first = end - (answer - 1)
        x = self.fc(example.features[:end].float() * self._scales)
        queries, keys, values = self._project(x, tokens[1 : end + 1], 0)
        x, queries = x[first:], queries[:, first:]
        seen = torch.arange(end) <= torch.arange(first, end)[:, None]
        for level in range(min(depth, answer - 1)):
            if level:  # Each row sees the real past of its root, and its own earlier draft tokens.
                x, seen = x[:-1], seen[:-1]
                queries, own_keys, own_values = self._project(
                    x, tokens[first + level + 1 : -1], first + level
                )
                keys, values = torch.cat([keys, own_keys], dim=1), torch.cat([values, own_values], dim=1)
                seen = torch.cat([seen, torch.eye(len(x), dtype=torch.bool)], dim=1)
            mixed = functional.scaled_dot_product_attention(
                queries[None], keys[None], values[None], seen, scale=self._score_scale, enable_gqa=True
            )
            x = x + self.o_proj(mixed[0].transpose(0, 1).flatten(1))
            normed = self.mlp_norm(x)
            x = x + self.down_proj(functional.silu(self.gate_proj(normed)) * self.up_proj(normed))
            yield self.norm(x) @ self._output.T

    def public_tensors(self) -> Tensors:
        query, kv, size = self._heads
        q, k, v = torch.split(self.qkv.weight, [query * size, kv * size, kv * size])
        layer = {
            "input_layernorm": self.token_norm.weight,
            "hidden_norm": self.hidden_norm.weight,
            "post_attention_layernorm": self.mlp_norm.weight,
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": self.o_proj.weight,
            "mlp.gate_proj": self.gate_proj.weight,
            "mlp.up_proj": self.up_proj.weight,
            "mlp.down_proj": self.down_proj.weight,
        }
        weights = {f"midlayer.{name}": weight for name, weight in layer.items()}
        fc = self.fc.weight * self._scales / self._stream_scale
        weights |= {"fc": fc, "norm": self.norm.weight, "lm_head": self._output}
        return {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()} | {
            "d2t": self.token_ids - torch.arange(len(self.token_ids)),
            "t2d": torch.isin(torch.arange(len(self._embedding)), self.token_ids),
        }

    def public_config(self, layers: list[int]) -> dict[str, Any]:
        return self._config | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": len(self.token_ids),
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            **layer_settings(layers),
        }

    def _project(self, x: Tensor, tokens: Tensor, position: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values by head, for rows from `position` on."""
        both = torch.cat([self.token_norm(self._embedding[tokens]), self.hidden_norm(x)], dim=1)
        query, kv, size = self._heads
        turning, values = self.qkv(both).unflatten(1, (-1, size)).transpose(0, 1).split([query + kv, kv])
        angles = torch.arange(position, position + len(x))[:, None] * self._frequencies
        (first, second), cos, sin = turning.chunk(2, dim=2), angles.cos(), angles.sin()
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)
        return turned[:query], turned[query:], values


def _layer_config(base: Model, last_norm: Norm) -> dict[str, Any]:
    """A head is a plain Llama layer whatever the base model's family, but has its sizes and positions."""
    text, heads = base.config.text(), base.program.cached_attention[0].heads
    stated = base.config.as_dict() | text.as_dict()
    # Of experts it has as much as a token uses.
    widths = [op.chosen * op.inner for op in base.program.ops_of(Experts)]
    widths += [op.output.width for op in base.program.ops_of(Linear) if op.gated]
    widths += [op.output.width for op in base.program.ops_of(Linear) if op.activation == "relu2"]
    widths = widths or [op.output.width for op in base.program.ops_of(Gate)]
    config = {key: stated[key] for key in _INHERITED if key in stated}
    if "full_attention" in config.get("rope_parameters", ()):
        config["rope_parameters"] = config["rope_parameters"]["full_attention"]
    if not is_plain(rope := rope_settings(ModelConfig(config))):
        config["rope_theta"] = rope.number("rope_theta", config.get("rope_theta", 1e4))
        config = {
            key: value for key, value in config.items() if key not in ("rope_scaling", "rope_parameters")
        }
    return config | {
        "hidden_size": last_norm.input.width,
        "intermediate_size": widths[0],
        "num_attention_heads": heads.query,
        "num_key_value_heads": heads.kv,
        "head_dim": heads.size,
        "hidden_act": "silu",
        "rms_norm_eps": last_norm.epsilon,
        "max_position_embeddings": text.count("max_position_embeddings", base.trained_context),
        "vocab_size": base.vocab_size,
    }


def _likeliest_tokens(examples: Sequence[Example], vocab_size: int, count: int) -> Tensor:
    """Ascending. Ties go to the lowest id, which is a tokenizer's own order of frequency."""
    mass = torch.zeros(vocab_size)
    for example in examples:
        mass.index_add_(0, example.best_ids.flatten(), example.best_logprobs.exp().flatten())
    return mass.argsort(descending=True, stable=True)[:count].sort().values


class Trainer:
    """The optimizer of a head, and its schedule of updates."""

    def __init__(
        self, head: Head, examples: Sequence[Example], epochs: int, depth: int, vocab_size: int
    ) -> None:
        self.done = 0  # updates
        self.updates = [batch for epoch in range(epochs) for batch in _batches(examples, epoch)]
        self._head = head
        self._depth = depth
        self._rate = _LEARNING_RATE * min(576 / head.fc.out_features, 3)
        self._optimizer = torch.optim.AdamW(
            head.parameters(), betas=(0.9, 0.98), weight_decay=0.02, fused=True
        )
        self._places = torch.full((vocab_size,), -1)  # of each token among the head's logits
        self._places[head.token_ids] = torch.arange(len(head.token_ids))

    def update(self) -> None:
        batch, progress = self.updates[self.done], (self.done + 0.5) / len(self.updates)
        factor = min(progress / _WARMUP, 0.02 + 0.98 * math.cos(progress * math.pi / 2))
        self._optimizer.param_groups[0]["lr"] = self._rate * factor
        self._optimizer.zero_grad()
        tokens = sum(len(example.best_ids) for example in batch)
        for example in batch:
            torch.autograd.backward(self._loss(example) / tokens)
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0)
        self._optimizer.step()
        self.done += 1

    def agreement(self, examples: Sequence[Example]) -> float:
        """How often the head's first draft token is the model's likeliest token."""
        hits = total = 0
        with torch.no_grad():
            for example in examples:
                [logits] = self._head.draft_logits(example, 1)
                hits += int((self._head.token_ids[logits.argmax(dim=1)] == example.best_ids[1:, 0]).sum())
                total += len(logits)
        return hits / total

    def state(self) -> Tensors:
        tensors = {"done": torch.tensor(self.done)}
        for name, parameter in self._head.named_parameters():
            tensors[name] = parameter
            tensors |= {f"{name}.{key}": self._optimizer.state[parameter][key] for key in _MOMENTS}
        return tensors

    def restore(self, tensors: Tensors) -> None:
        self.done = int(tensors["done"])
        for name, parameter in self._head.named_parameters():
            parameter.data.copy_(tensors[name])
            self._optimizer.state[parameter] = {key: tensors[f"{name}.{key}"].clone() for key in _MOMENTS}

    def _loss(self, example: Example) -> torch.Tensor:
        places = self._places[example.best_ids]
        targets = example.best_logprobs.exp() * (places >= 0)
        loss = torch.zeros(())
        for level, logits in enumerate(self._head.draft_logits(example, self._depth)):
            logprobs = logits.log_softmax(dim=1).gather(1, places[level + 1 :].clamp(min=0))
            loss = loss - _LEVEL_DECAY**level * (logprobs * targets[level + 1 :]).sum()
        return loss


def _batches(examples: Sequence[Example], epoch: int) -> list[list[Example]]:
    batches: list[list[Example]] = []
    for example in random.Random(epoch).sample(examples, len(examples)):
        if not batches or sum(len(other.best_ids) for other in batches[-1]) >= _UPDATE_TOKENS:
            batches.append([])
        batches[-1].append(example)
    return batches
