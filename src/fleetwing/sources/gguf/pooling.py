"""How the embedding model or the reranker in a GGUF file pools, and what the converter has left out of that.

A file has none of sentence-transformers' settings. So results are what llama.cpp's server gives: vectors of
length 1, an encoder's scores as logits, and a decoder's as probabilities.
"""

import json
import re
from collections.abc import Mapping

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.gguf.configs import Json, Tensors
from fleetwing.sources.gguf.encoders import TOKEN_TYPES
from fleetwing.sources.gguf.header import GGUFHeader
from fleetwing.sources.gguf.tensors import computed
from fleetwing.sources.pooling import (
    MODULE_TENSORS,
    DenseModule,
    ModuleActivation,
    PoolingConfig,
    PoolingMode,
)

# By `pooling_type`, where 0 is none.
_MODES: Mapping[int, PoolingMode] = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
_DENSE = ("dense_2", "dense_3")
_SCORE = "cls.output"
_BERTS = ("bert", "nomic_bert", "modernbert")
_ROLE = re.compile(r"\{(query|document)\}")


class FilePooling:
    """The pooling of a file's model. `warnings` say how its results may differ from the model's own."""

    def __init__(self, header: GGUFHeader, config: Json, tensors: Tensors) -> None:
        self._header, self._kind, self._tensors = header, config["model_type"], tensors
        self._meta = meta = header.settings(f"{header.metadata['general.architecture']}.")
        self._is_embedding_gemma = config.get("use_bidirectional_attention") is True
        self.warnings: list[str] = []
        self.stored: PoolingConfig | None = None
        if (kind := meta.index("pooling_type", 0)) > _RANK:
            meta.refuse("pooling_type", "supported: 1 (mean), 2 (cls), 3 (last) and 4 (rank)")
        has_classifier = f"{_SCORE}.weight" in tensors or (self._kind == "bert" and "cls.weight" in tensors)
        if kind == _RANK or has_classifier:
            self.stored = self._reranker()
        elif kind or self._kind in _BERTS or self._is_embedding_gemma:
            self.stored = self._embedder(kind)
        elif config.get("is_causal") is False:
            meta.refuse("attention.causal", "such a model writes no text, and the file has no pooling_type")

    def with_modules(self, tensors: Tensors) -> dict[str, TensorInfo]:
        """The file's tensors, with those that follow the pooling under their modules' names."""
        own, modules = dict(tensors), self.stored.modules if self.stored else ()
        paths = [module.path for module in modules if isinstance(module, DenseModule)]
        for name in (f"{path}.{part}" for path in paths for part in ("weight", "bias")):
            if tensor := own.pop(stored_name := name.removeprefix(MODULE_TENSORS), None):
                if stored_name.startswith(_SCORE) and self._is_yes_or_no:
                    tensor = computed([tensor], (1, *tensor.shape[1:]), lambda rows: rows[0] - rows[1])
                own[name] = tensor
        return own

    def template(self) -> str | None:
        """A reranker's prompt, which the file has as text with two gaps, as a chat template for a pair."""
        text = self._header.metadata.get(key := "tokenizer.chat_template.rerank")
        if text is None:
            return None
        if not isinstance(text, str) or {*_ROLE.findall(text)} != {"query", "document"}:
            self._header.settings().refuse(key, "it must be a string with {query} and {document}")
        parts = [json.dumps(part, ensure_ascii=False) for part in _ROLE.split(text)]
        parts[1::2] = [
            f'(messages | selectattr("role", "eq", {role}) | first).content' for role in parts[1::2]
        ]
        return "".join(f"{{{{ {part} }}}}" for part in parts)

    def _embedder(self, kind: int) -> PoolingConfig:
        modules = tuple(self._dense(name) for name in _DENSE if f"{name}.weight" in self._tensors)
        if not kind:
            self._warn("does not say how to pool. It takes the mean, which is wrong for models such as BGE")
        if self._is_embedding_gemma and not modules:
            self._warn(
                "lacks EmbeddingGemma's dense layers, so its vectors are not the model's own and cannot be "
                "compared with those. Use a file converted with --sentence-transformers-dense-modules"
            )
        mode = _MODES.get(kind, "mean")
        adds_eos = self._header.metadata.get("tokenizer.ggml.add_eos_token")
        if (self._kind, mode) == ("qwen3", "lasttoken") and not adds_eos:
            self._warn(
                "adds no end token to a text, but Qwen3-Embedding pools one. If it is that model, its "
                "vectors will be wrong: use a newer file"
            )
        return PoolingConfig(task="embed", modes=(mode,), modules=modules, normalizes=True)

    def _reranker(self) -> PoolingConfig:
        path, is_encoder = self._header.path, self._kind in _BERTS
        if is_encoder and ("cls.weight" in self._tensors) != (f"{_SCORE}.weight" in self._tensors):
            raise ModelError(
                f"{path} cannot give this reranker's scores, as llama.cpp's converter left out the pooler "
                "that comes before its classifier. Use the model's safetensors files"
            )
        if f"{_SCORE}.weight" not in self._tensors:
            raise ModelError(f"{path} says that it is a reranker, but has no tensor {_SCORE}.weight")
        score = self._dense(_SCORE)
        if score.width != 1 and not self._is_yes_or_no:
            raise ModelError(
                f"{path} is a classifier with {score.width} labels, which is not supported; "
                "a reranker has one"
            )
        modules = [score._replace(width=1)]
        if self._kind == "modernbert":  # Its family has this classifier.
            modules = []
            if "classifier.pooling_type" not in self._meta:
                self._warn("does not say how its classifier pools. It takes the mean, as gte-reranker does")
        elif is_encoder:  # Only DistilBERT has no token types.
            modules.insert(0, self._dense("cls", "tanh" if TOKEN_TYPES in self._tensors else "relu"))
        return PoolingConfig(
            task="rerank",
            modes=("cls" if is_encoder else "lasttoken",),
            modules=tuple(modules),
            score_activation="none" if is_encoder else "sigmoid",
            uses_chat_template=self.template() is not None or not is_encoder,
        )

    @property
    def _is_yes_or_no(self) -> bool:
        """Whether the classifier is two rows of a language model's head."""
        return (
            self._meta.names("classifier.output_labels") == ["yes", "no"] and self._dense(_SCORE).width == 2
        )

    def _dense(self, name: str, activation: ModuleActivation = "none") -> DenseModule:
        width = self._tensors[f"{name}.weight"].shape[0]
        return DenseModule(MODULE_TENSORS + name, width, f"{name}.bias" in self._tensors, activation)

    def _warn(self, problem: str) -> None:
        self.warnings.append(f"{self._header.path} {problem}")
