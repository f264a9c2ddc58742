"""The Hugging Face folder, as `save_pretrained` writes it: which of its files says what.

`HuggingFaceSource` reads such a folder as `transformers` does, with `_TokenizerConfig` for the tokens
outside `tokenizer.json`. `RepoFiles` names the files that a download of one needs.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.errors import ModelError
from fleetwing.sources import hub, sentence_transformers, vision_lora
from fleetwing.sources.base import EAGLE_TENSOR, ModelSource, StoredTokenizer
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.config import ModelConfig, read_json, read_optional_json, read_template
from fleetwing.sources.pooling import PoolingConfig
from fleetwing.sources.quantized.layers import merge_quantized_layers
from fleetwing.sources.quantized.schemes import SCHEME_FILES, scheme_in_config, scheme_in_own_file
from fleetwing.sources.safetensors import converted_pickle, read_safetensors
from fleetwing.sources.tokenizer_classes import follow_tokenizer_class
from fleetwing.sources.tokenizer_spec import AddedToken, TokenizerSpec
from fleetwing.sources.vocab_map import vocab_map_file
from fleetwing.unicode import decode_text

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"  # Some EAGLE heads are published only so.
_TEXT_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")
# Stored fingerprints depend on the order within each of the next two.
_PROCESSOR_FILES = ("generation_config.json", "tokenizer.json", *_TEXT_FILES, *reversed(_IMAGE_FILES))
_VERSION_1_FILES = (
    *("config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "*processor_config.json", _NAMED_TEMPLATES),
    *("model*.safetensors", "quantize_config.json", "quant_config.json", "hf_quant_config.json"),
)

# Tokens that are in no vocabulary get their ids in this order.
_STANDARD_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_END_NAMES = ("eos_token", "eot_token", "eom_token")

_USE_ORIGINAL = "Pass the Hugging Face model that it was made from, as a hub id or a folder of safetensors."
_ONLY_TEKKEN = (
    "has no tokenizer.json, only Mistral's tekken.json, which Fleetwing does not read. Use a GGUF file of "
    "the model, or a copy that has a tokenizer.json and a chat template."
)
_OTHER_FORMATS = {
    (".engine", ".plan"): f"a TensorRT engine, which Fleetwing does not run. {_USE_ORIGINAL}",
    (".bin", ".pt", ".pth"): (
        "pickled PyTorch weights, which are not safe to load. Convert them to safetensors: load the model "
        "in transformers and call save_pretrained."
    ),
    (".onnx",): f"an ONNX export, which Fleetwing does not run. {_USE_ORIGINAL}",
}


class HuggingFaceSource(ModelSource):
    """A folder with `config.json`, `tokenizer.json` and safetensors weights. A draft's may be pickled."""

    def __init__(self, folder: Path, is_draft: bool = False) -> None:
        self.path = folder
        self.tokenizer_file = folder / "tokenizer.json"
        self._is_draft = is_draft

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig(read_json(self.path / "config.json"))

    def is_quantized(self) -> bool:
        return bool(scheme_in_config(self.config) or scheme_in_own_file(self.path))

    def checkpoint(self) -> Checkpoint:
        files = self.weight_files()
        tensors = (tensor for file in files for tensor in read_safetensors(file).tensors.values())
        checkpoint = Checkpoint(self, files, [*tensors, *sentence_transformers.module_tensors(self.path)])
        merge_quantized_layers(checkpoint, may_be_plain=EAGLE_TENSOR in checkpoint.tensors)
        return checkpoint

    def tokenizer(self) -> StoredTokenizer:
        if not self.tokenizer_file.is_file():
            if (self.path / "tekken.json").exists():
                raise ModelError(f"{self.path} {_ONLY_TEKKEN}")
            raise ModelError(
                f"{self.path} has no tokenizer.json. Loading the tokenizer in transformers and calling "
                "save_pretrained writes one."
            )
        try:
            spec = TokenizerSpec.parse(self.tokenizer_file, decode_text(self.tokenizer_file.read_bytes()))
        except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(f"Cannot read {self.tokenizer_file}: {error!r:.300}") from error
        config = self._tokenizer_config
        spec.add_tokens(config.tokens_to_add(spec.added.values()))
        model_type = read_optional_json(self.path / "config.json").get("model_type")
        follow_tokenizer_class(spec, config.settings, model_type)
        truncates_left = config.settings.get("truncation_side") == "left"
        return StoredTokenizer(spec, config.end_tokens, config.forbids_first_space, truncates_left)

    def special_tokens(self) -> dict[str, str]:
        return self._tokenizer_config.named_tokens

    def chat_templates(self) -> dict[str, str]:
        """Template files come first, then an image processor's, which a tokenizer's may not match."""
        files = {file.stem: file for file in self.path.glob(_NAMED_TEMPLATES)}
        if (default := self.path / "chat_template.jinja").exists():
            files["default"] = default
        if files:
            return {name: read_template(file, ModelError) for name, file in files.items()}
        for name in ("chat_template.json", "processor_config.json"):
            if isinstance(template := read_optional_json(self.path / name).get("chat_template"), str):
                return {"default": template}
        return self._tokenizer_config.chat_templates

    def generation_settings(self) -> list[tuple[Path, dict[str, Any]]]:
        """Older models have no `generation_config.json`, and keep these settings in `config.json`."""
        file, config = self.path / "config.json", self.config.as_dict()
        found = [(file, scope) for scope in (config.get("text_config"), config) if isinstance(scope, dict)]
        if (file := self.path / "generation_config.json").exists():
            found.append((file, read_json(file)))
        return found

    def image_processor_config(self) -> ModelConfig:
        current, older = self.path / "processor_config.json", self.path / "preprocessor_config.json"
        if "image_processor" in (outer := ModelConfig(read_optional_json(current), file=current.name)):
            return outer.section("image_processor")
        if not older.exists():
            raise ModelError(
                f"{self.path} has no {older.name}, which says how to resize images. "
                "Copy it from the base model."
            )
        return ModelConfig(read_json(older), file=older.name)

    def pooling(self) -> PoolingConfig | None:
        return self._pooling

    @cached_property
    def _pooling(self) -> PoolingConfig | None:
        return sentence_transformers.read_pooling(self)

    def sidecar(self, name: str) -> Path:
        return self.path / name

    def weight_files(self) -> list[Path]:
        if (self.path / _WEIGHTS).exists():
            return [self.path / _WEIGHTS]
        if (self.path / _INDEX).exists():
            return [self.path / name for name in _shard_names(self.path / _INDEX)]
        if self._is_draft and (self.path / _PICKLE).exists():
            return [converted_pickle(self.path / _PICKLE, self.path / "config.json")]
        raise ModelError(f"{self.path} has neither {_WEIGHTS} nor {_INDEX}")

    def config_files(self) -> list[Path]:
        return self._existing(("config.json", *SCHEME_FILES, *sentence_transformers.file_names(self.path)))

    def processor_files(self) -> list[Path]:
        names = (*_PROCESSOR_FILES, *vision_lora.FILES)
        return [*self._existing(names), *sorted(self.path.glob(_NAMED_TEMPLATES))]

    def version_1_files(self) -> list[Path]:
        return [file for pattern in _VERSION_1_FILES for file in sorted(self.path.glob(pattern))]

    @cached_property
    def _tokenizer_config(self) -> "_TokenizerConfig":
        return _TokenizerConfig(self.path)

    def _existing(self, names: Collection[str]) -> list[Path]:
        files = (self.path / name for name in names)
        return [file for file in files if file.exists() and not _is_superseded(file)]


def other_format(names: Collection[str]) -> str | None:
    """What these files are and what to do instead, if they are weights in a format that we do not read."""
    for suffixes, advice in _OTHER_FORMATS.items():
        if any(name.endswith(suffixes) and name != "training_args.bin" for name in names):
            return advice
    return None


class _TokenizerConfig:
    """`tokenizer_config.json`, with the `special_tokens_map.json` and `added_tokens.json` of older models."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = read_optional_json(folder / "tokenizer_config.json")
        self._map = read_optional_json(folder / "special_tokens_map.json")
        self._is_older = "added_tokens_decoder" not in self._config
        self._settings = self._config | self._map if self._is_older else self._config

    @property
    def settings(self) -> dict[str, Any]:
        return self._config

    @property
    def named_tokens(self) -> dict[str, str]:
        return {name: _text_of(token) for name, token in _named(self._settings).items()}

    @property
    def end_tokens(self) -> set[str]:
        """The end tokens of both files, since a fine-tune often updates only one."""
        named = map(_named, (self._config, self._map))
        return {_text_of(tokens[name]) for tokens in named for name in _END_NAMES if name in tokens}

    @property
    def forbids_first_space(self) -> bool:
        """Whether `transformers` puts no space before a text, even if `tokenizer.json` does."""
        is_llama = self._config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        return is_llama and self._config.get("add_prefix_space") is False

    @property
    def chat_templates(self) -> dict[str, str]:
        entries = self._config.get("chat_template") or []
        if isinstance(entries, str):
            return {"default": entries}
        if not isinstance(entries, list) or not all(map(_is_named_template, entries)):
            file = self._folder / "tokenizer_config.json"
            raise ModelError(f"{file}: chat_template must be a string or a list of named templates")
        return {entry["name"]: entry["template"] for entry in entries}

    def tokens_to_add(self, present: Iterable[AddedToken]) -> list[AddedToken]:
        """What `tokenizer.json`, whose added tokens are `present`, lacks or flags otherwise."""
        known = {token.content: token for token in present}
        try:
            named = [*_named(self._settings).values()]
            extra = self._settings.get("extra_special_tokens")
            listed = isinstance(extra, list) and extra
            specials = [*named, *(listed or self._settings.get("additional_special_tokens") or ())]
            names = {*map(_text_of, named)}
            tokens = [
                AddedToken.read(entry, special=True) if token.content in names else token
                for entry in self._numbered_tokens({*map(_text_of, specials)})
                if (token := AddedToken.read(entry)).content not in known
                or (not self._is_older and token != known[token.content])
            ]
            known |= {token.content: token for token in tokens}
            missing = (each for each in specials if _text_of(each) not in known)
            return tokens + [AddedToken.read(each, special=True) for each in missing]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self._folder} lists added or special tokens in a form that we cannot read: {error!r}"
            ) from None

    def _numbered_tokens(self, specials: set[str]) -> list[Any]:
        if self._is_older:
            ids = read_optional_json(self._folder / "added_tokens.json")
            return [
                {"content": text, "special": text in specials} for text in sorted(ids, key=ids.__getitem__)
            ]
        entries = self._config["added_tokens_decoder"]
        return [entries[key] for key in sorted(entries, key=int)]


def _is_superseded(file: Path) -> bool:
    """Whether it is an `added_tokens.json` that nothing reads, as `tokenizer_config.json` has that list."""
    config = file.with_name("tokenizer_config.json")
    return file.name == "added_tokens.json" and "added_tokens_decoder" in read_optional_json(config)


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _named(settings: dict[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    tokens = dict.fromkeys(_STANDARD_NAMES) | {
        name: value for name, value in settings.items() if name.endswith("_token")
    }
    tokens |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in tokens.items() if isinstance(_text_of(token), str)}


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class RepoFiles(NamedTuple):
    """The `hub.Selection` of a Hugging Face folder. An EAGLE head has no tokenizer."""

    is_draft: bool
    check: Callable[[ModelSource], object] | None = None

    @property
    def required(self) -> tuple[str, ...]:
        return ("config.json",) if self.is_draft else ("config.json", "tokenizer.json")

    @property
    def optional(self) -> tuple[str, ...]:
        return ("tokenizer.json",) if self.is_draft else ("generation_config.json", *_TEXT_FILES)

    @property
    def weights(self) -> tuple[str, ...]:
        """Any one of these will do, and the first is preferred."""
        return (_WEIGHTS, _INDEX, _PICKLE) if self.is_draft else (_WEIGHTS, _INDEX)

    def check_names(self, model: str, names: Collection[str]) -> None:
        if sentence_transformers.MODULES in names and "config.json" not in names:
            raise ModelError(f"{model} {sentence_transformers.IN_SUBFOLDER}")
        if not any(name in names for name in self.weights):
            advice = other_format(names)
            raise ModelError(
                f"{model} holds only {advice}" if advice else f"{model} has no {_WEIGHTS} or {_INDEX}"
            )
        if "config.json" not in names:
            raise ModelError(f"{model} has no config.json")

    def can_run(self, snapshot: Path) -> bool:
        def has(name: str) -> bool:
            return (snapshot / name).is_file()

        return all(map(has, (*self.required, *self._weight_names(snapshot, has))))

    def optional_files(self, snapshot: Path) -> list[str]:
        source = HuggingFaceSource(snapshot)
        for_images = _IMAGE_FILES if "vision_config" in source.config else ()
        for_pooling = [] if self.is_draft else sentence_transformers.needed_names(source)
        names = (*self.optional, *for_images, *for_pooling, *_named_by_config(source))
        return [name for name in names if not _is_superseded(snapshot / name)]

    def download(self, repo: hub.Repository) -> None:
        self.check_names(repo.name, repo.files)
        if lacking := sorted(set(self.required) - repo.files):
            problem = _ONLY_TEKKEN if "tekken.json" in repo.files else f"has no {lacking[0]}"
            raise ModelError(f"{repo.name} {problem}")
        source, could_run = HuggingFaceSource(repo.snapshot), self.can_run(repo.snapshot)
        wanted = {*self.optional, *_IMAGE_FILES, *sentence_transformers.USUAL_FILES}
        repo.begin_download(absent=wanted - repo.files)
        wanted |= {*SCHEME_FILES, *filter(_NAMED_TEMPLATE.fullmatch, repo.files)}
        # Optional files go first, so a download that breaks off leaves nothing that could run without them.
        repo.fetch(*sorted(wanted & repo.files), *self.required)
        repo.fetch(*repo.files.intersection(_named_by_config(source)))
        for_pooling = sentence_transformers.file_names(repo.snapshot)
        repo.mark_absent({*for_pooling, *vision_lora.needed_names(source)} - repo.files)
        repo.fetch(*(name for name in for_pooling if name in repo.files - wanted))
        if self.check and not could_run:
            self.check(source)
        if _WEIGHTS not in repo.files and _INDEX in repo.files:
            repo.fetch(_INDEX)
        for name in self._weight_names(repo.snapshot, repo.files.__contains__):
            if name not in repo.files:
                raise ModelError(
                    f"{_INDEX} of {repo.name} names the file {name}, which is not in the repository"
                )
            repo.fetch(name)

    def _weight_names(self, snapshot: Path, has: Callable[[str], bool]) -> list[str]:
        name = next(filter(has, self.weights), _WEIGHTS)
        return _shard_names(snapshot / _INDEX) if name == _INDEX else [name]


def _named_by_config(source: ModelSource) -> list[str]:
    return [
        *vision_lora.needed_names(source),
        *([file.name] if (file := vocab_map_file(source, None)) else []),
    ]


def _shard_names(index: Path) -> list[str]:
    """The files among which a safetensors index divides the tensors."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map from tensor names to files")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file in its folder")
    return sorted(set(shards.values()))
