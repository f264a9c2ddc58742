"""Random models with recurrent layers that write only a few tokens, and MTP heads for them."""

import shutil

import torch
from models import mamba_hybrids, qwen_hybrids
from models.checkpoints import edit_config
from safetensors.torch import load_file, save_file
from support.chat_models import THINKER, VOCAB_SIZE, small_tokenizer

ALPHABET = range(40, 50)  # from ":" to "C"
_COMMON = {"vocab_size": VOCAB_SIZE, "tie_word_embeddings": False, "eos_token_id": 2}


def save_family(folder, variant, **changes):
    family = qwen_hybrids if variant in qwen_hybrids.VARIANTS else mamba_hybrids
    return family.save(folder, variant, **_COMMON | changes)


def save_hybrid(folder, variant="Qwen3.5", **changes):
    """Returns the model of `transformers`."""
    model = save_family(folder, variant, **changes)
    gains = torch.full((model.config.vocab_size, 1), 0.01)
    gains[ALPHABET] = 2
    model.lm_head.weight.data *= gains
    model.save_pretrained(folder)
    small_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(THINKER)
    return model


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


class MTPOracle:
    """A base model with a random head, as `transformers` runs them with no cache and no tree.

    The head's layers and last norm are a model of their own, which is given the projection as its embeddings.
    """

    def __init__(self, folder, variant="Qwen3.5", **changes):
        self.folder, self._base = folder, save_hybrid(folder, variant, **changes)
        is_qwen, scratch = "Qwen" in variant, folder / "head"
        layers = {"layer_types": ["full_attention"]} if is_qwen else {"hybrid_override_pattern": "*E"}
        head = save_family(scratch, variant, num_hidden_layers=1 if is_qwen else 2, **layers)
        self._layers, saved = head.model, load_file(scratch / "model.safetensors")
        shutil.rmtree(scratch)
        last_norm = self._layers.norm if is_qwen else self._layers.norm_f
        self._norms = [type(last_norm)(64, eps=1e-6 if is_qwen else 1e-5) for _ in range(2)]
        for norm in self._norms:
            norm.weight.data += torch.rand(64) - 0.5
        self._projection = torch.randn(64, 128) / 128**0.5

        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
        if not is_qwen:
            names = ["layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm"]
        weights = [*(norm.weight.data for norm in self._norms), self._projection, last_norm.weight.data]
        tensors = {f"mtp.{name}.weight": weight for name, weight in zip(names, weights, strict=True)}
        tensors |= {f"mtp.{name.partition('.')[2]}": v for name, v in saved.items() if ".layers." in name}
        edit_weights(folder, lambda own: own.update(tensors))
        if not is_qwen:
            edit_config(folder, ["mtp_layers_block_type"], mtp_hybrid_override_pattern="*E")

    @torch.no_grad()
    def logprobs(self, known, drafted=()):
        """By id, for the token after the known ones and a path of draft tokens."""
        hidden = self._base.model(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state
        hidden = hidden.bfloat16().float()  # as the cache keeps it
        embedded = self._base.get_input_embeddings()(torch.tensor([[*known[1:], *drafted]]))
        for _ in range(len(drafted) + 1):
            both = torch.cat([self._norms[0](embedded[:, : hidden.shape[1]]), self._norms[1](hidden)], dim=2)
            own = self._layers(inputs_embeds=both @ self._projection.T, use_cache=False).last_hidden_state
            hidden = torch.cat([hidden, own[:, -1:]], dim=1)
        return self._base.lm_head(hidden[0, -1]).log_softmax(0)
