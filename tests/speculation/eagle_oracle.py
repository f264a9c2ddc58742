"""An EAGLE3 checkpoint run by `transformers`' own modules, with no cache and no tree."""

from functools import partial

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3


class EagleOracle(torch.nn.Module):
    def __init__(self, base_folder, head_folder, layers, variants=()):
        super().__init__()
        base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
        self._states = lambda ids: base.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        self._layers, self._variants = layers, variants
        config = LlamaConfig.from_pretrained(head_folder, attn_implementation="eager")
        tensors, width = load_file(head_folder / "model.safetensors"), config.hidden_size
        self.token_ids = (torch.arange(len(tensors["t2d"].nonzero())) + tensors.pop("d2t")).tolist()
        del tensors["t2d"]
        tensors.setdefault("embed_tokens.weight", base.model.embed_tokens.weight)

        self.embed_tokens = torch.nn.Embedding(config.vocab_size, width)
        self.fc = torch.nn.Linear(3 * base.config.hidden_size, width, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm, self.norm = (llama.LlamaRMSNorm(width, config.rms_norm_eps) for _ in "ab")
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=False))
        self.lm_head = torch.nn.Linear(width, len(self.token_ids), bias=False)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self._window = config.sliding_window if "window" in variants else 1 << 20
        norm = partial(llama.LlamaRMSNorm, eps=config.rms_norm_eps)
        self.input_norm = norm(self.fc.in_features) if "norm_before_fc" in variants else torch.nn.Identity()
        self.fc_norm = torch.nn.ModuleList(
            norm(base.config.hidden_size) if "fc_norm" in variants else torch.nn.Identity() for _ in layers
        )
        if "qwen3" in variants:
            attention = self.midlayer.self_attn
            own = qwen3.Qwen3Attention(
                Qwen3Config.from_dict(config.to_dict(), attn_implementation="eager"), 0
            )
            own.q_proj, own.k_proj, own.v_proj = attention.q_proj, attention.k_proj, attention.v_proj
            self.midlayer.self_attn = own
        self.load_state_dict(tensors)

    @torch.no_grad()
    def logprobs(self, known, drafted=()):
        """By id, for the token after the known ones and a path of draft tokens."""
        states = self._states(known[:-1])
        taps = [norm(states[layer]) for norm, layer in zip(self.fc_norm, self._layers, strict=True)]
        features = self.fc(self.input_norm(torch.cat(taps, dim=-1)))
        tokens = [*known[1:], *drafted]
        for _ in range(len(drafted) + 1):
            hidden = self._layer(features, tokens[: features.shape[1]])[:, -1:]
            features = torch.cat(
                [features, self.norm(hidden) if "norm_output" in self._variants else hidden], dim=1
            )
        return dict(
            zip(self.token_ids, self.lm_head(self.norm(hidden))[0, 0].log_softmax(0).tolist(), strict=True)
        )

    def _layer(self, features, tokens):
        layer, count = self.midlayer, len(tokens)
        embedded = layer.input_layernorm(self.embed_tokens(torch.tensor([tokens])))
        age = torch.arange(count)[:, None] - torch.arange(count)
        x = (
            layer.hidden_norm(features) if "norm_before_residual" in self._variants else features
        ) + layer.self_attn(
            torch.cat([embedded, layer.hidden_norm(features)], dim=-1),
            position_embeddings=self.rotary(features, torch.arange(count)[None]),
            attention_mask=torch.where((age >= 0) & (age < self._window), 0, -torch.inf)[None, None],
        )[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))
