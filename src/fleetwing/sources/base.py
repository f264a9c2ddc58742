"""`ModelSource`: all that Fleetwing reads of a model, whatever format it is stored in.

A source speaks the language of `transformers`: its config has that library's keys, its tensors have that
library's names and layout, and its tokenizer is a `tokenizer.json`. Model families are written against
those alone. So another format is a subclass that translates, and a line in `open_source`.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.digest import file_digest, model_digest
from fleetwing.sources.pooling import PoolingConfig
from fleetwing.sources.token_encoder import TokenEncoder
from fleetwing.sources.tokenizer_spec import TokenizerSpec

EAGLE_TENSOR = "fc.weight"  # Only an EAGLE head has it.
ROPE_FACTORS = "rope_factors"  # What each rotary frequency is divided by, if a checkpoint lists that.
# A config has it if its value heads take turns among the key heads, as llama.cpp's converter leaves them.
TILED_KEY = "fleetwing_tiled_value_heads"


class StoredTokenizer(NamedTuple):
    """A model's tokenizer with all its added tokens, and what the model's files say about it."""

    spec: TokenizerSpec
    end_tokens: set[str]  # those that end a text or a turn
    forbids_first_space: bool  # no space goes before a text, even if the tokenizer itself would add one
    truncates_left: bool = False  # a text that must be cut loses its start


class ModelSource(ABC):
    """A stored model. Each part is read when asked for, and a fault is a ModelError that names the file."""

    path: Path  # for messages. Only the source knows what lies there.
    tokenizer_file: Path
    format_name = "safetensors"
    least_bits = 4  # that a quantized weight takes in this format

    @property
    @abstractmethod
    def config(self) -> ModelConfig: ...

    @abstractmethod
    def is_quantized(self) -> bool:
        """Whether it says that its weights are quantized. This works before they are downloaded."""

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """A new table of its tensors. No weight is read yet."""

    @abstractmethod
    def tokenizer(self) -> StoredTokenizer: ...

    @abstractmethod
    def special_tokens(self) -> dict[str, str]:
        """The variables of a chat template, such as `bos_token`."""

    @abstractmethod
    def chat_templates(self) -> dict[str, str]:
        """Jinja texts by name. The usual one is named "default"."""

    @abstractmethod
    def generation_settings(self) -> list[tuple[Path, dict[str, Any]]]:
        """Keys of `transformers`' GenerationConfig, with their file. Any may name EOS ids; the last rules."""

    @abstractmethod
    def image_processor_config(self) -> ModelConfig: ...

    def pooling(self) -> PoolingConfig | None:
        """How the model pools, or None unless its files say that it embeds or reranks."""
        return None

    @abstractmethod
    def sidecar(self, name: str) -> Path:
        """Where a file or folder of this name that accompanies the model would be."""

    @abstractmethod
    def weight_files(self) -> list[Path]: ...

    def config_files(self) -> list[Path]:
        """The files besides the weights that decide the logits of given tokens."""
        return []

    def processor_files(self) -> list[Path]:
        """The other files that can change an answer: tokenizer, templates, sampling and image settings."""
        return []

    def version_1_files(self) -> list[Path]:
        """The files by which stored answers of format version 1 know the model."""
        return []

    def digest(self) -> str:
        """The model's identity: a digest of every byte that can change an answer, wherever the model lies."""
        return model_digest([*self.config_files(), *self.processor_files()], self.weight_files())

    def shares_vocabulary(self, other: "ModelSource") -> bool:
        """Added tokens may differ, as between a model and its chat version."""
        if file_digest(self.tokenizer_file) == file_digest(other.tokenizer_file):
            return True
        both = TokenEncoder(self.tokenizer().spec), TokenEncoder(other.tokenizer().spec)
        added = {id for each in both for id in each.added_tokens}
        own, others = ({t: id for t, id in each.vocabulary().items() if id not in added} for each in both)
        return own == others
