"""`GGUFSource`: a model in a GGUF file, with that file's other parts and its vision tower."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.sources.base import ModelSource, StoredTokenizer
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf import names
from fleetwing.sources.gguf.architectures import architecture_of, translate_tensors
from fleetwing.sources.gguf.header import GGUFHeader, read_header
from fleetwing.sources.gguf.ollama import as_llama_cpp
from fleetwing.sources.gguf.pooling import FilePooling
from fleetwing.sources.gguf.tensors import read_tensors
from fleetwing.sources.gguf.tokenizer import Vocabulary
from fleetwing.sources.gguf.towers import Tower, projector_name, projectors_for
from fleetwing.sources.pooling import ONLY_POOLS_KEY, PoolingConfig

logger = logging.getLogger("fleetwing")

# From the keys under `general.sampling` to those of `transformers`.
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}
# Unsloth takes the BOS out of a template, since llama.cpp adds one. The formats with these marks all had it.
_AFTER_BOS = ("<|start_header_id|>", "<start_of_turn>", "<|turn>", "[INST]", "<\uff5cUser\uff5c>")
# The converter gives some Mistrals no template, only the name of a format that llama.cpp has in C++.
_BUILT_IN_TEMPLATE = re.compile(r"mistral-v\d+(-tekken)?")
# InternVL's own code puts the images into the text, so most of its files have a template that takes no parts.
_PLACE_IMAGES = (
    "{% set joined = namespace(messages=[], text='') %}{% for message in messages %}"
    "{% if message.content and message.content is not string %}{% set joined.text = '' %}"
    "{% for part in message.content %}"
    "{% set joined.text = joined.text + ('<IMG_CONTEXT>\\n' if part.type == 'image' else part.text) %}"
    "{% endfor %}{% set message = dict(message, content=joined.text) %}{% endif %}"
    "{% set joined.messages = joined.messages + [message] %}{% endfor %}{% set messages = joined.messages %}"
)


class GGUFSource(ModelSource):
    """The model in the file `name`, among the `files` that `read` can parse. Those may still be on the hub.

    Making one refuses a damaged header, a missing part, and an architecture, type or tokenizer that we lack.
    """

    format_name = "gguf"
    least_bits = 2

    def __init__(
        self,
        place: Path,
        name: str,
        files: Collection[str],
        read: Callable[[str], GGUFHeader],
        is_draft: bool,
    ) -> None:
        first, *others = _read_parts(place, name, files, read)
        first.require_kind(["model"])
        self._header = header = as_llama_cpp(first)
        self._parts = [header, *others]
        self.path = self.tokenizer_file = header.path
        self._architecture, meta = architecture_of(header)
        self._tensors = read_tensors(self._parts)
        self._text_config = self._architecture.config(meta, self._tensors)
        self._vocabulary = Vocabulary(header)
        self._pooling = FilePooling(header, self._text_config, self._tensors)
        kinds = []
        if not is_draft and not self.pooling():
            kinds = projectors_for(header.metadata["general.architecture"], self._vocabulary.added_tokens)
        try:
            self._tower = self._find_tower(kinds, name, files, read) if kinds else None
        except ModelError as error:
            if not self._architecture.is_tower_optional:
                raise
            logger.warning("Images will be refused, as the model's vision tower cannot be read. %s", error)
            self._tower = None
        self.lacks_tower = bool(kinds) and not self._tower

    @cached_property
    def config(self) -> ModelConfig:
        config = self._text_config | ({ONLY_POOLS_KEY: True} if self.pooling() else {})
        if self._tower:
            config = self._tower.config | {"text_config": config}
            if (kind := self._text_config["model_type"]).endswith("_text"):  # Qwen3.5 has Qwen3-VL's tower.
                config["model_type"] = kind.removesuffix("_text")
            if (placeholder := self._tower.projector.placeholder) in self._vocabulary.added_tokens:
                config["image_token_id"] = self._vocabulary.tokens.index(placeholder)
        return ModelConfig(config, file=str(self.path))

    def is_quantized(self) -> bool:
        return True  # A 16-bit file counts: it too was made to be run as it is.

    def checkpoint(self) -> Checkpoint:
        while self._pooling.warnings:  # Here, since a model that is only listed has no checkpoint.
            logger.warning("%s", self._pooling.warnings.pop(0))
        tensors = self._pooling.with_modules(self._tensors)
        tensors = translate_tensors(self._architecture, self._text_config, tensors)
        if self._text_config.get("feed_forward_proj") == "relu":  # Without a gate, T5's wi_1 is called wi.
            tensors = {name.replace(".wi_1.", ".wi."): tensor for name, tensor in tensors.items()}
        if self._tower:
            prefix = self._tower.projector.text_prefix
            tensors = {
                _under(prefix, name): tensor for name, tensor in tensors.items()
            } | self._tower.tensors()
        checkpoint = Checkpoint(self, self.weight_files(), ())
        checkpoint.tensors, checkpoint.quant_method = tensors, "gguf"
        return checkpoint

    def tokenizer(self) -> StoredTokenizer:
        return self._vocabulary.build()

    def special_tokens(self) -> dict[str, str]:
        return self._vocabulary.named_tokens

    def chat_templates(self) -> dict[str, str]:
        if self.pooling() and (for_pairs := self._pooling.template()):
            return {"default": for_pairs}
        templates = {}
        for key, text in self._header.metadata.items():
            stem, _, name = key.partition("tokenizer.chat_template")
            if not stem and name[:1] in ("", ".") and text:
                if not isinstance(text, str):
                    self._header.settings().refuse(key, "it must be a string")
                if not _BUILT_IN_TEMPLATE.fullmatch(text):
                    templates[name[1:] or "default"] = self._mended(text)
        return templates

    def generation_settings(self) -> list[tuple[Path, dict[str, Any]]]:
        """The converter drops `do_sample`, but a model that states how to sample means to."""
        stored = self._header.settings("general.sampling.").as_dict()
        settings = {key: stored[own] for own, key in _SAMPLING.items() if own in stored}
        settings["do_sample"] = bool(settings.keys() - {"repetition_penalty"})
        if (window := stored.get("penalty_last_n", -1)) != -1:
            settings["repeat_last_n"] = window
        settings["suppress_tokens"] = self._header.metadata.get("tokenizer.ggml.suppress_tokens")
        return [(self.path, settings)]

    def image_processor_config(self) -> ModelConfig:
        assert self._tower is not None
        return self._tower.image_settings

    def pooling(self) -> PoolingConfig | None:
        return self._pooling.stored

    def sidecar(self, name: str) -> Path:
        return self.path.with_name(name)

    def weight_files(self) -> list[Path]:
        return [header.path for header in (*self._parts, *([self._tower.header] if self._tower else []))]

    def _mended(self, template: str) -> str:
        """A chat template that also does what llama.cpp does around it, where the model depends on that."""
        bos = self.special_tokens().get("bos_token", "")
        if self._vocabulary.adds("bos") and "bos_token" not in template and bos not in template:
            maker = str(self._header.metadata.get("general.quantized_by"))
            if "unsloth" in maker.lower() or any(mark in template for mark in _AFTER_BOS):
                template = "{{ bos_token }}" + template
        is_internvl = self.config.as_dict()["model_type"] == "internvl"
        return _PLACE_IMAGES + template if is_internvl and "<IMG_CONTEXT>" not in template else template

    def _find_tower(
        self, kinds: list[str], name: str, files: Collection[str], read: Callable[[str], GGUFHeader]
    ) -> Tower | None:
        """A folder may hold many models' towers, so one must fit this model and also be named for it."""
        title, named_after = self._header.metadata.get("general.name"), names.model_name(name)
        candidates = names.tower_names(files, name)
        unnamed = []
        for candidate in sorted(candidates, key=lambda each: names.model_name(each) != named_after):
            label = names.model_name(candidate)
            try:
                header = read(candidate)
            except ModelError:
                if label in ("", named_after):
                    raise
                continue  # such as another model's unfinished download
            width = header.metadata.get("clip.vision.projection_dim")
            if projector_name(header) not in kinds or width != self._text_config["hidden_size"]:
                continue
            if (title and title == header.metadata.get("general.name")) or label == named_after:
                logger.info("Images go through %s", header.path)
                return Tower(header)
            unnamed += [] if label else [header]
        if unnamed:
            other = unnamed[0].metadata.get("general.name")
            level = logging.WARNING if title and other else logging.INFO
            logger.log(
                level, "Images go through %s, which is named %a and not %a", unnamed[0].path, other, title
            )
            return Tower(unnamed[0])
        passed = f" Not for this model: {', '.join(map(ascii, candidates))}" if candidates else ""
        logger.info("%s takes no images without its mmproj file beside it.%s", self.path, passed)
        return None


def files_in(folder: Path) -> set[str]:
    """The names in a folder, and the GGUF files one level down, where large quants are published."""
    below = (path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf"))
    return {*(entry.name for entry in folder.iterdir()), *below}


def open_in(folder: Path, name: str, files: Collection[str], is_draft: bool) -> GGUFSource:
    return GGUFSource(folder, name, files, lambda own: read_header(folder / own), is_draft)


def open_file(file: Path, is_draft: bool) -> GGUFSource:
    """Opens a GGUF file, or any part of a split one. In its quant's own folder, it may have a tower above."""
    folder = (
        file.parent.parent if file.parent.name and names.named([file.name], file.parent.name) else file.parent
    )
    name = file.relative_to(folder).as_posix()
    try:
        files = {
            path.relative_to(folder).as_posix() for each in {folder, file.parent} for path in each.iterdir()
        }
    except PermissionError:  # A folder can give up a file that it will not list.
        files = set(names.part_names(name))
    return open_in(folder, name, files, is_draft)


def _read_parts(
    place: Path, name: str, files: Collection[str], read: Callable[[str], GGUFHeader]
) -> Sequence[GGUFHeader]:
    wanted = names.part_names(name)
    if missing := next((part for part in wanted if part not in files), None):
        raise ModelError(
            f"{place / missing} is missing. It is one of the {len(wanted)} parts of a split model"
        )
    parts = [read(part) for part in wanted]
    for number, part in enumerate(parts):
        split = part.settings("split.")
        own, count = split.index("no", 0), split.index("count", 1) or 1
        if (own, count) != (number, len(parts)):
            raise ModelError(
                f"{part.path} is part {own + 1} of {count} of a model, so its name must end in "
                f"-{own + 1:05}-of-{count:05}.gguf, with the other parts beside it"
                if count > 1
                else f"{part.path} is a whole model, but is named as a part of one"
            )
    total = sum(len(part.tensors) for part in parts)
    if any(part.settings("split.").index("tensors.count", total) != total for part in parts):
        raise ModelError(f"The parts of {place / name} are not all from the same split")
    return parts


def _under(prefix: str, name: str) -> str:
    return prefix + name.removeprefix("model") if name.startswith("model.") else name
