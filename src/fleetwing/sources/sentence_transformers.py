"""The files that sentence-transformers adds to a Hugging Face folder, and what it assumes without them.

`modules.json` lists a chain of modules: the model itself, and then a folder for each step that follows.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn, cast, get_args

from fleetwing.errors import ModelError
from fleetwing.sources import hub
from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import StoredTensor
from fleetwing.sources.config import ModelConfig, read_json_value, read_optional_json
from fleetwing.sources.pooling import (
    MODULE_TENSORS,
    ONLY_POOLS_KEY,
    DenseModule,
    LayerNormModule,
    ModuleActivation,
    NormalizeModule,
    PoolingConfig,
    PoolingMode,
    PoolingModule,
)
from fleetwing.sources.safetensors import read_safetensors
from fleetwing.sources.token_encoder import TokenEncoder

MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_OLDER_NAMES = ("roberta", "distilbert", "camembert", "xlm-roberta")
_TRANSFORMER_SETTINGS = [f"sentence_{name}_config.json" for name in ("bert", *_OLDER_NAMES)]
USUAL_FILES = (MODULES, _MODEL_SETTINGS, _TRANSFORMER_SETTINGS[0])
IN_SUBFOLDER = (
    "keeps its model in a subfolder, as early sentence-transformers did, or has no transformer. "
    "Load it in sentence-transformers and call save_pretrained."
)

_WEIGHTS = "model.safetensors"
_WEIGHTED = {"Dense": "linear", "LayerNorm": "norm"}  # what each calls its layer
_KINDS = ("Transformer", "Pooling", *_WEIGHTED, "Normalize", "Dropout", "LogitScore")
_SUBFOLDER = re.compile(r"(\w[\w.-]*(/\w[\w.-]*)*)?")
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, ModuleActivation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
# What the next module reads of the model, by `transformer_task`.
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
    "any-to-any": "logits",
}
_UNDERSTOOD = {
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs", "unpad_inputs"),
    *("max_seq_length", "do_lower_case"),
}
_HEADLESS = re.compile(r"(?<!Head)Model$|ForMaskedLM$|ForPreTraining$")


class _Module(NamedTuple):
    """An entry of `modules.json`."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """Releases have moved the classes, and kept their names."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return f"{self.path}/{name}".lstrip("/")

    @property
    def layer(self) -> str:
        return f"{MODULE_TENSORS}{self.path}.{_WEIGHTED[self.kind]}"


def file_names(folder: Path, *, only_needed: bool = False) -> list[str]:
    """The files that a folder with a `modules.json` may have. Few have those that are not `only_needed`."""
    if not (folder / MODULES).exists():
        return []
    names = [*USUAL_FILES, *(() if only_needed else _TRANSFORMER_SETTINGS[1:])]
    with suppress(ModelError):  # `read_pooling` reports it.
        for module in _modules(folder):
            is_bare = module.kind in ("Transformer", "Dropout") or module.kind not in _KINDS
            if not is_bare and not (only_needed and module.kind == "Normalize"):
                names.append(module.file("config.json"))
            if module.kind in _WEIGHTED:
                names.append(module.file(_WEIGHTS))
    return names


def module_tensors(folder: Path) -> Iterator[StoredTensor]:
    """The weights of the modules that follow the model."""
    for name in file_names(folder):
        if name.endswith(f"/{_WEIGHTS}") and (folder / name).exists():
            with suppress(ModelError):  # `read_pooling` reports it, and a model with a head still generates.
                for tensor in read_safetensors(folder / name).tensors.values():
                    yield tensor._replace(name=f"{MODULE_TENSORS}{name.rpartition('/')[0]}.{tensor.name}")


def only_pools(config: ModelConfig) -> bool:
    """Whether the config says that the model cannot generate, and might embed or rerank."""
    return ONLY_POOLS_KEY in config or _is_classifier(config) or _is_headless(config)


def needed_names(source: ModelSource) -> list[str]:
    """The files that a snapshot must have if its repository does. A chat model's need not ask for any."""
    if not hub.is_unfetched(source.path, MODULES):
        return file_names(source.path, only_needed=True)
    with suppress(ModelError):
        # Qwen3-Embedding has a chat model's config. Only its tensors' names show that it has no head.
        if (
            only_pools(source.config)
            or "embed_tokens.weight" in read_safetensors(source.weight_files()[0]).tensors
        ):
            return [MODULES]
    return []


def read_pooling(source: ModelSource) -> PoolingConfig | None:
    """What the folder's files say, or else what its config and its chat template imply."""
    for name in needed_names(source):
        if hub.is_unfetched(source.path, name):
            raise ModelError(
                f"{source.path} was downloaded without any {name}, which decides how the model embeds or "
                "reranks. Start it once by its hub id, online."
            )
    return _listed(source) if (source.path / MODULES).exists() else _assumed(source)


def _assumed(source: ModelSource) -> PoolingConfig | None:
    config = source.config
    if only_pools(config):
        stored = _classifier(config) if _is_classifier(config) else PoolingConfig(task="embed")
        stored = replace(stored, uses_chat_template=bool(source.chat_templates()))
    elif _has_pair_template(source) and (tokens := _yes_and_no(source)):
        stored = PoolingConfig(task="rerank", score_tokens=tokens, uses_chat_template=True)
    else:
        return None
    return _with_activation(replace(stored, max_tokens=_tokenizer_limit(source.path)), config)


def _has_pair_template(source: ModelSource) -> bool:
    """Only a reranker's chat template looks for these two roles."""
    try:
        template = source.chat_templates().get("default", "")
    except ModelError:  # A chat model may be given another.
        return False
    return all(
        re.search(rf"""role\b[^{{}}]{{1,20}}["']{role}["']""", template) for role in ("query", "document")
    )


def _yes_and_no(source: ModelSource) -> tuple[int, ...]:
    yes, no = map(TokenEncoder(source.tokenizer().spec).token_to_id, ("yes", "no"))
    return () if yes is None or no is None else (yes, no)


def _listed(source: ModelSource) -> PoolingConfig:
    folder = source.path
    model = _settings(folder, _MODEL_SETTINGS)
    kind = model.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer")
    modules = [module for module in _modules(folder) if module.kind != "Dropout"]
    for module in modules:
        if module.kind not in _KINDS:
            _refuse(f"the module {module.type}, which is not supported; supported: {', '.join(_KINDS)}")
    if not modules or modules[0].kind != "Transformer":
        _refuse("no Transformer module at its start")
    if modules[0].path:
        raise ModelError(f"{folder} {IN_SUBFOLDER}")

    candidates = [_settings(folder, name) for name in _TRANSFORMER_SETTINGS]
    transformer = next((each for each in candidates if each.as_dict()), candidates[0])
    task = transformer.choice("transformer_task", _OUTPUTS, "feature-extraction")
    following = [module.kind for module in modules[1:]]
    if task == "feature-extraction" and following[:1] == ["Pooling"]:
        stored = _pooled(folder, modules[1:], is_reranker=kind == "CrossEncoder")
    elif (kind, task, following) == ("CrossEncoder", "sequence-classification", []):
        stored = _classifier(source.config)
    elif kind == "CrossEncoder" and _OUTPUTS[task] == "logits" and following == ["LogitScore"]:
        stored = _logit_score(_module_settings(folder, modules[1]))
    else:
        _refuse(f"{', '.join(following) or 'nothing'} after a {kind}'s {task} model, which is not supported")
    stored = _with_prompts(_with_inputs(stored, transformer, _OUTPUTS[task]), model)
    return replace(
        _with_activation(stored, source.config, model),
        max_tokens=stored.max_tokens or _tokenizer_limit(folder),
        dimensions=model.count("truncate_dim") if "truncate_dim" in model else None,
    )


def _modules(folder: Path) -> list[_Module]:
    entries = read_json_value(folder / MODULES)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        _refuse("no list of modules")
    for entry in entries:
        if not isinstance(entry.get("type"), str):
            _refuse("a module with no type")
        if not isinstance(path := entry.get("path"), str) or not _SUBFOLDER.fullmatch(path):
            _refuse(f"the path {path!r}, which is not a folder inside the model's")
    modules = [_Module(entry["type"], entry["path"]) for entry in entries]
    for module in modules:
        if module.kind in _WEIGHTED and not module.path:
            _refuse(f"a {module.kind} module with no folder of its own")
    return modules


def _pooled(folder: Path, modules: list[_Module], *, is_reranker: bool) -> PoolingConfig:
    """A Pooling module, and those that work on its vector."""
    pooling = _module_settings(folder, modules[0])
    steps = [_step(folder, module, is_reranker and module is modules[-1]) for module in modules[1:]]
    if is_reranker and not (steps and isinstance(last := steps[-1], DenseModule) and last.width == 1):
        _refuse("no Dense module with one output at its end, so it gives no single score")
    normalizes = bool(steps) and isinstance(steps[-1], NormalizeModule)
    return PoolingConfig(
        task="rerank" if is_reranker else "embed",
        modes=_modes(pooling),
        modules=tuple(steps[:-1] if normalizes else steps),
        normalizes=normalizes,
        includes_prompt=pooling.flag("include_prompt", True),
    )


def _modes(pooling: ModelConfig) -> tuple[PoolingMode, ...]:
    key, supported = "pooling_mode", get_args(PoolingMode)
    if key not in pooling:
        return tuple(mode for flag, mode in _MODE_FLAGS.items() if pooling.flag(flag, False)) or ("mean",)
    modes = [value] if isinstance(value := pooling.as_dict()[key], str) else pooling.names(key)
    if not modes or not set(modes) <= set(supported):
        pooling.refuse(key, f"supported: {', '.join(supported)}")
    return cast(tuple[PoolingMode, ...], tuple(modes))


def _step(folder: Path, module: _Module, gives_score: bool) -> PoolingModule:
    if module.kind not in (*_WEIGHTED, "Normalize"):
        _refuse(f"a {module.kind} module after its Pooling module, which is not supported")
    is_normalize, vector = module.kind == "Normalize", "sentence_embedding"
    settings = (
        _settings(folder, module.file("config.json")) if is_normalize else _module_settings(folder, module)
    )
    settings.choice("module_input_name", [vector], vector)
    settings.choice("module_output_name", [vector, "scores"] if gives_score else [vector], vector)
    if is_normalize:
        return NormalizeModule()
    if not (folder / module.file(_WEIGHTS)).exists():
        raise ModelError(
            f"{folder} has no {module.file(_WEIGHTS)}, and pickled weights are not safe to load. "
            "Load the model in sentence-transformers and call save_pretrained."
        )
    read_safetensors(folder / module.file(_WEIGHTS))  # for its faults
    if module.kind == "LayerNorm":
        return LayerNormModule(module.layer)
    if settings.flag("use_residual", False):
        settings.refuse("use_residual", "a Dense module's input is not added to its output")
    activation = _activation(settings, "activation_function") or "tanh"
    return DenseModule(module.layer, settings.count("out_features"), settings.flag("bias", True), activation)


def _classifier(config: ModelConfig) -> PoolingConfig:
    labels = config.count("num_labels", len(config.section("id2label").as_dict()) or 2)
    if labels != 1:
        config.refuse("architectures", f"it has {labels} labels, and only a reranker, with one, is run")
    return PoolingConfig(task="rerank")


def _logit_score(settings: ModelConfig) -> PoolingConfig:
    settings.choice("module_input_name", ["causal_logits"], "causal_logits")
    if "true_token_id" not in settings:
        raise ModelError(f"{settings.file} has no true_token_id")
    tokens = tuple(settings.index(key, 0) for key in ("true_token_id", "false_token_id") if key in settings)
    return PoolingConfig(task="rerank", score_tokens=tokens)


def _with_inputs(stored: PoolingConfig, transformer: ModelConfig, output: str) -> PoolingConfig:
    """Adds how the Transformer module turns texts into tokens."""
    for key, value in transformer.as_dict().items():
        if value and key not in _UNDERSTOOD:
            transformer.refuse(key, "texts are tokenized, and the model is run, as their own files say")
    processing, modalities = transformer.section("processing_kwargs"), transformer.section("modality_config")
    for key in ("common", "text"):
        if processing.section(key).as_dict():
            processing.refuse(key, "texts are tokenized as the tokenizer's own files say")
    if modalities.as_dict():
        used = modalities.section("message" if "message" in modalities else "text")
        used.choice("method", ["forward"])
        used.choice("method_output_name", [output])
    return replace(
        stored,
        max_tokens=transformer.count("max_seq_length") if "max_seq_length" in transformer else None,
        lowercases=transformer.flag("do_lower_case", False),
        uses_chat_template="message" in modalities,
        template_options=processing.section("chat_template").as_dict(),
    )


def _with_prompts(stored: PoolingConfig, model: ModelConfig) -> PoolingConfig:
    given = model.as_dict().get("prompts", {})
    if not isinstance(given, Mapping) or not all(isinstance(text, str | None) for text in given.values()):
        model.refuse("prompts", "it must give a text for each name")
    prompts, key = {name: text or "" for name, text in given.items()}, "default_prompt_name"
    default = model.choice(key, prompts) if key in model else None
    return replace(stored, prompts=prompts, default_prompt_name=default)


def _with_activation(
    stored: PoolingConfig, config: ModelConfig, model: ModelConfig | None = None
) -> PoolingConfig:
    """Adds a reranker's last step, which releases have kept in three places."""
    if stored.task != "rerank":
        return stored
    activation = (
        (model and _activation(model, "activation_fn"))
        or _activation(config.section("sentence_transformers"), "activation_fn")
        or _activation(config, "sbert_ce_default_activation_function")
    )
    return replace(stored, score_activation=activation or "sigmoid")


def _activation(settings: ModelConfig, key: str) -> ModuleActivation | None:
    if key not in settings:
        return None
    package, _, name = str(settings.as_dict()[key]).rpartition(".")
    if not package.startswith("torch.") or name not in _ACTIVATIONS:
        settings.refuse(key, f"supported: torch.nn's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _tokenizer_limit(folder: Path) -> int | None:
    """A tokenizer with no limit states a huge one."""
    limit = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and 1 <= limit < 1 << 31 else None


def _is_classifier(config: ModelConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.names("architectures"))


def _is_headless(config: ModelConfig) -> bool:
    names = config.names("architectures")
    is_bidirectional = config.as_dict().get("use_bidirectional_attention") is True
    return is_bidirectional or not config.flag("is_causal", True) or any(map(_HEADLESS.search, names[:1]))


def _settings(folder: Path, name: str) -> ModelConfig:
    return ModelConfig(read_optional_json(folder / name), file=name)


def _module_settings(folder: Path, module: _Module) -> ModelConfig:
    if not (folder / (name := module.file("config.json"))).exists():
        raise ModelError(f"{folder} has no {name}, which {MODULES} calls for")
    return _settings(folder, name)


def _refuse(what: str) -> NoReturn:
    raise ModelError(f"{MODULES} has {what}")
