"""What a Hugging Face folder says about how it was quantized, in the settings of each tool."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fleetwing.sources.config import ModelConfig, read_json

# Where AutoGPTQ, AutoAWQ and ModelOpt kept their settings before config.json had a place for them.
SCHEME_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}

NVFP4_GROUP, MXFP8_GROUP = 16, 32
_FP8_BLOCK = (128, 128)
_MODELOPT_ALGORITHMS = (
    *("W4A16_AWQ", "W4A8_AWQ", "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W8A8_SQ_PER_CHANNEL", "W8A16"),
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
)

Blocks = tuple[tuple[int, int], ...]  # the rows and columns of each


class QuantScheme(NamedTuple):
    """How a checkpoint was quantized. The tensors themselves show which layers are quantized."""

    method: str
    blocks: Blocks = ()  # that may share a scale, besides all of a matrix or one row
    zero_offset: int = 0  # by how much the stored zero points are too low
    symmetric: bool = False  # zero points may be left out
    has_weights: bool = True  # If not, it is only for the KV cache.
    # ModelOpt's quant_algo and group size for each layer, by `_short_name`, and under "" for all others.
    algorithms: Mapping[str, tuple[str, int]] = {}

    def algorithm_of(self, layer: str) -> tuple[str, int]:
        return self.algorithms.get(_short_name(layer)) or self.algorithms.get("", ("null", 0))


def _short_name(layer: str) -> str:
    """A layer's name without the parts that `transformers` spells differently in memory and in a file."""
    return ".".join(part for part in layer.split(".") if part not in ("model", "language_model"))


def scheme_in_config(config: ModelConfig) -> QuantScheme | None:
    values = config.as_dict()
    for prefix, scope in (("", values), ("text_config.", values.get("text_config"))):
        if isinstance(scope, dict) and scope.get("quantization_config") is not None:
            return _scheme(_Settings(scope, prefix, file=config.file).section("quantization_config"), None)
    return None


def scheme_in_own_file(folder: Path) -> QuantScheme | None:
    for name, method in SCHEME_FILES.items():
        if (folder / name).exists():
            return _scheme(_Settings(read_json(folder / name), file=name), method)
    return None


class _Settings(ModelConfig):
    """A quantization tool's settings, or a section of them."""

    def get(self, key: str, default: object = None) -> Any:
        return self._values.get(key, default)

    def spelling(self, *keys: str) -> str:
        return next((key for key in keys if key in self), keys[0])

    def option(self, key: str, supported: Collection[object], default: object = None) -> Any:
        """Like `choice`, for values of any type and in any case."""
        options = {str(option).lower(): option for option in supported}
        if (value := str(self.get(key, default)).lower()) not in options:
            self.refuse(key, f"supported: {', '.join(json.dumps(option) for option in supported)}")
        return options[value]

    def group(self, key: str, default: int) -> Blocks:
        size = self.get(key, default)
        if type(size) is not int or size == 0 or size < -1:
            self.refuse(key, "it must be a whole number above 0, or -1")
        return () if size == -1 else ((1, size),)

    def block(self, key: str) -> Blocks:
        sides = self.get(key, list(_FP8_BLOCK))
        if not isinstance(sides, list) or len(sides) != 2 or not all(type(n) is int and n > 0 for n in sides):
            self.refuse(key, "it must be two whole numbers above 0")
        return ((sides[0], sides[1]),)

    def sections(self, key: str) -> list["_Settings"]:
        outer = self.section(key)
        return [outer.section(name) for name in outer.as_dict()]

    def refuse(self, key: str, reason: str) -> NoReturn:
        advice = "The model's 16-bit weights also work, and can be quantized at load"
        super().refuse(key, f"{reason}. {advice}")


def _scheme(settings: _Settings, default_method: str | None) -> QuantScheme:
    producer = settings.get("producer")
    if "quant_algo" in settings or (isinstance(producer, dict) and producer.get("name") == "modelopt"):
        default_method = "modelopt"  # Some of its releases write no quant_method.
    return _METHODS[settings.option("quant_method", _METHODS, default_method)](settings)


def _awq(settings: _Settings) -> QuantScheme:
    settings.option(settings.spelling("bits", "w_bit"), [4], 4)
    for key in ("version", "format"):
        settings.option(key, ["gemm"], "gemm")
    if settings.get("backend") == "llm-awq":
        settings.refuse("backend", "only AutoAWQ's layout is read")
    blocks = settings.group(settings.spelling("group_size", "q_group_size"), 128)
    return QuantScheme("awq", blocks, symmetric=not settings.option("zero_point", [True, False], True))


def _gptq(settings: _Settings) -> QuantScheme:
    blocks: Blocks = ()
    dynamic = settings.section("dynamic")  # GPTQModel's rules for single layers
    rules = [dynamic.section(key) for key, rule in dynamic.as_dict().items() if _sets_format(key, rule)]
    for part in (settings, *rules):
        part.option("bits", [4], 4)
        blocks += part.group("group_size", 128 if part is settings else -1)
    settings.option("is_marlin_format", [False], False)
    settings.option("pack_dtype", ["int32"], "int32")
    for key in ("adapter", "rotation"):
        if settings.get(key):
            settings.refuse(key, "it needs more than the stored weights at run time")
    version = settings.option(settings.spelling("checkpoint_format", "format"), ["gptq", "gptq_v2"], "gptq")
    return QuantScheme("gptq", blocks, zero_offset=int(version == "gptq"))


def _sets_format(pattern: str, rule: object) -> bool:
    """Whether a rule of GPTQModel's says how to quantize some layers, and not that they are left out."""
    return isinstance(rule, dict) and not pattern.startswith("-:") and rule.get("bits") != 16


def _fp8(settings: _Settings) -> QuantScheme:
    settings.option("fmt", ["e4m3"], "e4m3")
    return QuantScheme("fp8", settings.block("weight_block_size"))


def _modelopt(settings: _Settings) -> QuantScheme:
    scope = settings.section("quantization") if "quantization" in settings else settings
    overall = scope.option("quant_algo", [*_MODELOPT_ALGORITHMS, "MIXED_PRECISION", None])
    scopes = {"": scope} if overall else {}
    if overall == "MIXED_PRECISION":
        layers = scope.section("quantized_layers")
        scopes = {_short_name(name): layers.section(name) for name in layers.as_dict()}
    algorithms = {}
    for name, own in scopes.items():
        [(_, group)] = own.group("group_size", 128) or own.refuse("group_size", "it must be above 0")
        algorithms[name] = own.option("quant_algo", _MODELOPT_ALGORITHMS), group
    blocks = _FP8_BLOCK, (1, MXFP8_GROUP), *{(1, group) for _, group in algorithms.values()}
    return QuantScheme("modelopt", blocks, has_weights=bool(overall), algorithms=algorithms)


def _compressed_tensors(settings: _Settings) -> QuantScheme:
    formats = [
        "pack-quantized",
        "nvfp4-pack-quantized",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
    ]
    format = settings.option("format", [*formats, "mixed-precision"])
    settings.section("sparsity_config").option("format", ["dense"], "dense")
    if settings.get("transform_config"):
        settings.refuse("transform_config", "it needs more than the stored weights at run time")
    blocks: Blocks = ()
    symmetric = False
    for group in settings.sections("config_groups"):
        weights = group.section("weights")
        if not weights.as_dict():
            continue
        is_integer = weights.option("type", ["int", "float"], "int") == "int"
        is_packed = group.get("format", format) == "pack-quantized"
        bits = weights.option("num_bits", [4] if is_integer and is_packed else [4, 8], 8)
        if bits == 4 and not is_integer:
            weights.option("group_size", [NVFP4_GROUP])
        if bits == 8 or not is_integer:
            weights.option("symmetric", [True], True)
        weights.option("strategy", ["tensor", "channel", "group", "tensor_group", "block"], "tensor")
        blocks += weights.group("group_size", -1)
        blocks += weights.block("block_structure") if "block_structure" in weights else ()
        symmetric |= weights.option("symmetric", [True, False], True)
    return QuantScheme("compressed-tensors", blocks, symmetric=symmetric)


_METHODS: dict[str, Callable[[_Settings], QuantScheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: QuantScheme("fbgemm_fp8"),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: QuantScheme("mxfp4"),
}
