"""Files from Ollama's own converter. They have llama.cpp's names for architectures, but not all its keys.

Read as llama.cpp's, some would run with wrong settings. So Gemma 3's are translated, and the others refused.
"""

from typing import Any

from fleetwing.errors import ModelError
from fleetwing.sources.gguf.header import GGUFHeader

_TOWERS = ("v.", "a.", "mm.", "model.vision_tower.")  # which it keeps in the model's own file
# Under the architecture's name. llama.cpp's converter writes none of them.
_OWN_KEYS = (
    *("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count"),
    *("rope.scaling_beta", "rope.scaling.beta_fast", "rope.scaling.mscale_all_dim"),
    *("rope.mrope_interleaved", "ssm.v_head_reordered"),
)
# Gemma 3 from 4B up scales its positions by 8, and does not say so. Either of these marks it.
_GEMMA_3_SCALED_CONTEXT, _GEMMA_3_SCALED_LAYERS = 131072, (34, 48, 62)
_GEMMA_3_PERIOD = 6  # Every so many layers, one has no window.
_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
_EMBEDDING_GEMMA_NAMES = {
    "dense.0.weight": "dense_2.weight",
    "dense.1.weight": "dense_3.weight",
    "norm.weight": "output_norm.weight",
}
# Gemma 3 has no system role: such a message opens the user's next turn.
_GEMMA_3_TEMPLATE = (
    "{{ bos_token }}{% set held = namespace(system='') %}{% for message in messages %}"
    "{% if message.role == 'system' %}{% set held.system = held.system + message.content + '\\n\\n' %}"
    "{% elif message.role == 'assistant' %}<start_of_turn>model\n{{ message.content | trim }}<end_of_turn>\n"
    "{% elif message.role == 'user' %}<start_of_turn>user\n{{ held.system }}{{ message.content | trim }}"
    "<end_of_turn>\n{% set held.system = '' %}"
    "{% else %}{{ raise_exception('Gemma 3 has no role ' + message.role) }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def as_llama_cpp(header: GGUFHeader) -> GGUFHeader:
    """The header as llama.cpp's converter would have written it. Most are that already."""
    metadata, architecture = header.metadata, header.metadata.get("general.architecture")
    tokenizer = metadata.get("tokenizer.ggml.model")
    is_own = (
        any(f"{architecture}.{key}" in metadata for key in _OWN_KEYS)
        or any(name.startswith(_TOWERS) for name in header.tensors)
        or (architecture, tokenizer) == ("gemma4", "llama")
        # This also finds the copies that Ollama makes for llama.cpp, which keep Gemma 2's soft cap.
        or ((architecture, tokenizer) == ("gemma3", "llama") and _SPACE_PREFIX not in metadata)
        or (architecture == "gemma3" and "dense.0.weight" in header.tensors)
    )
    if not is_own:
        return header
    if architecture != "gemma3" or "gemma3.rope.scaling.beta_fast" in metadata:  # Gemma has no YaRN.
        raise ModelError(
            f"{header.path} is in Ollama's own layout for {architecture!a}, which is not supported. Use a "
            "GGUF file of the model from the hub, as OWNER/NAME:QUANT"
        )
    return _embedding_gemma(_gemma3(header)) if "dense.0.weight" in header.tensors else _gemma3(header)


def _embedding_gemma(header: GGUFHeader) -> GGUFHeader:
    """It is stored as a Gemma 3 with dense layers."""
    implied = {"add_bos_token": True, "add_eos_token": True}
    metadata: dict[str, Any] = {f"tokenizer.ggml.{key}": value for key, value in implied.items()}
    metadata |= {key.replace("gemma3.", "gemma-embedding."): value for key, value in header.metadata.items()}
    metadata["general.architecture"] = "gemma-embedding"
    tensors = {_EMBEDDING_GEMMA_NAMES.get(name, name): entry for name, entry in header.tensors.items()}
    return header._replace(metadata=metadata, tensors=tensors)


def _gemma3(header: GGUFHeader) -> GGUFHeader:
    """The text model alone."""
    meta = header.settings("gemma3.")
    implied: dict[str, Any] = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": meta.number("rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": meta.number("rope.local.freq_base", 1e4),
    }
    layers = meta.count("block_count")
    if meta.count("context_length") >= _GEMMA_3_SCALED_CONTEXT or layers in _GEMMA_3_SCALED_LAYERS:
        implied |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    metadata = implied | header.metadata
    metadata.pop("gemma3.final_logit_softcapping", None)  # Gemma 2's, which the converter writes for all
    template = metadata.get(key := "tokenizer.chat_template")
    if template is None or "System role not supported" in str(template):  # Those copies get Gemma 2's.
        metadata[key] = _GEMMA_3_TEMPLATE
    slides = metadata.get(key := "gemma3.attention.sliding_window_pattern")
    if isinstance(slides, list) and slides == [(n + 1) % _GEMMA_3_PERIOD > 0 for n in range(len(slides))]:
        metadata[key] = _GEMMA_3_PERIOD
    if table := header.tensors.get("token_embd.weight"):  # The image's placeholder may have no row.
        for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
            if isinstance(metadata.get(key), list):
                metadata[key] = metadata[key][: table.shape[0]]
    tensors = {name: entry for name, entry in header.tensors.items() if not name.startswith(_TOWERS)}
    return header._replace(metadata=metadata, tensors=tensors)
