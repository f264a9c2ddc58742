"""An EAGLE3 checkpoint run by `transformers`' own modules, with no cache and no tree."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama


class EagleOracle(torch.nn.Module):
    def __init__(self, base_folder, head_folder, layers):
        super().__init__()
        base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
        self._states = lambda ids: base(torch.tensor([ids]), output_hidden_states=True).hidden_states
        self._layers = layers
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
        self.load_state_dict(tensors)

    @torch.no_grad()
    def logprobs(self, known, guessed=()):
        """By id, for the token after the known ones and a path of guesses."""
        states = self._states(known[:-1])
        features = self.fc(torch.cat([states[layer] for layer in self._layers], dim=-1))
        tokens = [*known[1:], *guessed]
        for _ in range(len(guessed) + 1):
            hidden = self._layer(features, tokens[: features.shape[1]])[:, -1:]
            features = torch.cat([features, hidden], dim=1)
        return dict(
            zip(self.token_ids, self.lm_head(self.norm(hidden))[0, 0].log_softmax(0).tolist(), strict=True)
        )

    def _layer(self, features, tokens):
        layer, count = self.midlayer, len(tokens)
        embedded = layer.input_layernorm(self.embed_tokens(torch.tensor([tokens])))
        x = (
            features
            + layer.self_attn(
                torch.cat([embedded, layer.hidden_norm(features)], dim=-1),
                position_embeddings=self.rotary(features, torch.arange(count)[None]),
                attention_mask=torch.full((1, 1, count, count), -torch.inf).triu(1),
            )[0]
        )
        return x + layer.mlp(layer.post_attention_layernorm(x))
