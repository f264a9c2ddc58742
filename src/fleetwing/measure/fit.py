"""What a model would take on this machine in each format: disk, memory, context and speed.

Nothing is loaded. Sizes and contexts come from the loader's own plan, made on blank weights. That plan sets
memory aside for the worst case, so the memory given here is instead what a process would have resident: the
interpreter and the tokenizer as measured in this one, the weights, and the scratch and cache in use.
"""

import math
import shutil
from bisect import bisect_right
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fleetwing import system
from fleetwing.backends import open_device
from fleetwing.backends.cpu.lowering import LOGIT_ROWS
from fleetwing.backends.cpu.runner import CPUDevice, CPURunner
from fleetwing.config import EngineConfig
from fleetwing.engine.memory import MemoryPlan, plan_memory, wanted_length
from fleetwing.errors import ConfigError, ModelError, format_size
from fleetwing.frontend.encoder_decoder import renderer_class
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.loader import check_fit, least_weight_bytes, sized_config, trace_to_fit
from fleetwing.measure.dummy_steps import predict_speeds
from fleetwing.models import Model
from fleetwing.models.support import Use, uses_of
from fleetwing.quantization import RECIPES, cpu_quantization
from fleetwing.sources import hub
from fleetwing.sources.digest import known_model_digest
from fleetwing.sources.preview import Variant, preview
from fleetwing.sources.token_encoder import TokenEncoder

if TYPE_CHECKING:
    from fleetwing.backends.cuda.device import CUDADevice

USUAL_TOKENS = 2048
_TOO_LARGE = "The weights alone take more memory than is available or allowed"
_PACKED_HEADER_BYTES = 4096
_STATES = 3  # that one long prompt leaves: its own, and snapshots


@dataclass
class FormatFit:
    """The figures for one format. One that does not fit has a `problem`, and lacks some of them."""

    name: str
    is_default: bool
    download_bytes: int
    problem: str | None = None
    warnings: list[str] = field(default_factory=list)
    weight_bytes: int | None = None  # as packed, on disk and in memory. On a GPU, the least they could take.
    memory_bytes: int | None = None  # the peak resident memory, with `memory_tokens` cached
    memory_tokens: int | None = None
    default_context: int | None = None
    longest_context: int | None = None
    decode_tokens_per_second: float | None = None
    prefill_tokens_per_second: float | None = None


@dataclass
class FitReport:
    """What a model can do, and the figures for each of its formats."""

    uses: tuple[Use, ...] = ()
    settings: dict[str, str | int] = field(default_factory=dict)
    available_memory_bytes: int = 0
    formats: list[FormatFit] = field(default_factory=list)


def estimate_fit(name: str, config: EngineConfig) -> FitReport:
    """Raises ModelError if no format of the model can run on any machine. The device is not "auto"."""
    resident = system.resident_memory()
    with preview(name, config.revision) as variants:
        # The hub's client and the other quants' headers would not be in the process that runs the model.
        is_usual = len(variants) == 1 and not variants[0].download_bytes
        estimator = _Estimator(config, 0 if is_usual else system.resident_memory() - resident)
        problems = [
            estimator.add(variant) for variant in sorted(variants, key=lambda each: not each.is_default)
        ]
    if all(problems):
        raise ModelError(problems[0])
    report = estimator.report
    if len(variants) > 1:
        report.formats.sort(key=lambda each: -(each.weight_bytes or 0))
    return report


class _Estimator:
    """Fills a report, one variant of a model at a time. It has `extra_bytes` that a real run would lack."""

    def __init__(self, config: EngineConfig, extra_bytes: int) -> None:
        self._config, self._extra_bytes = config, extra_bytes
        self._gpu = cast("CUDADevice", open_device(config)) if config.device == "cuda" else None
        self._process_bytes = self._largest_span = 0
        available = self._gpu.memory.free() if self._gpu else system.available_memory()
        self.report = FitReport(settings={"device": config.device}, available_memory_bytes=available)

    def add(self, variant: Variant) -> str | None:
        """Adds its formats, and returns why no machine could run it, if so."""
        problem = variant.problem
        try:
            if variant.source:
                self.report.formats += self._formats(variant)
        except ModelError as error:
            problem = str(error)
        if problem:
            self.report.formats.append(FormatFit(variant.quant, variant.is_default, 0, problem))
        return problem

    def _formats(self, variant: Variant) -> list[FormatFit]:
        assert variant.source
        asked, formats = self._config.quantization, []
        is_stored = variant.source.is_quantized()
        offered = [each for each in RECIPES if each != "int5" or not self._gpu]
        for quantization in offered if asked == "auto" and not is_stored else [asked]:
            config = replace(self._config, quantization=quantization)
            model = trace_to_fit(variant.source, config, is_here=True)
            if not self._process_bytes:
                self._read_small_files(model)
            is_default = quantization in ("auto", "none" if self._gpu else cpu_quantization("auto", None))
            is_default &= asked == "auto" or not is_stored
            label = variant.quant or ("as stored" if quantization == "auto" else quantization)
            formats.append(fit := FormatFit(label, variant.is_default and is_default, variant.download_bytes))
            sized = sized_config(model, config, self._largest_span)
            # It raises for a bad flag, which is no misfit.
            wanted_length(list(model.program.cache_groups), sized, model.trained_context)
            (self._on_gpu if self._gpu else self._on_cpu)(fit, model, sized)
            self._check_disk(fit, model)
        return formats

    def _read_small_files(self, model: Model) -> None:
        """Finds any fault in the tokenizer and the templates, and what they take."""
        self.report.uses = uses_of(model)
        self._tokenizing: object
        if model.program.head:
            GenerationConfig.load(model.source)
            self._tokenizing = renderer = renderer_class(model)(model, self._config)
            self._largest_span = renderer.largest_span
        else:
            self._tokenizing = TokenEncoder(model.source.tokenizer().spec)
        self._process_bytes = system.resident_memory() - self._extra_bytes

    def _on_gpu(self, fit: FormatFit, model: Model, config: EngineConfig) -> None:
        """A GPU's plan needs the weights on it, so this can only rule a format out."""
        assert self._gpu
        self.report.settings["card"] = self._gpu.settings(model, config)["card"]
        free = self.report.available_memory_bytes
        fit.weight_bytes = least_weight_bytes(model, config, pages_experts=False)
        if fit.weight_bytes > min(config.memory or free, free):
            fit.problem = _TOO_LARGE

    def _on_cpu(self, fit: FormatFit, model: Model, config: EngineConfig) -> None:
        with closing(cast(CPURunner, CPUDevice(config.threads, is_blank=True).open(model, config))) as runner:
            self.report.settings |= {
                key: runner.settings[key] for key in ("instruction_set", "threads", "kv_dtype")
            }
            fit.weight_bytes = runner.weight_bytes
            try:
                plan = check_fit(model, None, config)
            except ConfigError as error:
                room = min(config.memory or math.inf, self.report.available_memory_bytes or math.inf)
                is_hopeless = runner.weight_bytes - runner.pageable_bytes > room > 1024  # Less is a typo.
                fit.problem = _TOO_LARGE if is_hopeless else str(error)
                tokens = min(config.max_model_len or USUAL_TOKENS, model.trained_context)
                fit.memory_bytes, fit.memory_tokens = self._resident(runner, None, tokens), tokens
                return
            assert plan
            fit.default_context, fit.longest_context = (
                plan.max_model_len,
                _longest(runner, model, config, plan),
            )
            fit.memory_tokens = config.max_model_len or min(USUAL_TOKENS, plan.max_model_len)
            fit.memory_bytes = self._resident(runner, plan, fit.memory_tokens)
            if plan.parts.get("weights", 0) < runner.weight_bytes:
                fit.warnings.append(
                    "Not all its experts fit in memory. It runs, but as slowly as the disk gives them"
                )
            else:
                fit.decode_tokens_per_second, fit.prefill_tokens_per_second = predict_speeds(runner)

    def _resident(self, runner: CPURunner, plan: MemoryPlan | None, tokens: int) -> int:
        """Pages count once they are written. Text writes none of a tower's, and one row of the logits."""
        program = runner.layout.model.program
        scratch = sum(runner.passes[graph.name].scratch_bytes for graph in program.passes)
        if program.head:
            scratch -= (LOGIT_ROWS - 1) * 4 * program.head.output.width
        if runner.encoder and runner.encoder.graph.reads_tokens:
            scratch += runner.encoder.scratch_bytes
        cache = 0
        for index, group in enumerate(runner.store.groups):
            blocks = _STATES if group.is_recurrent else group.blocks_for(tokens)
            cache += group.block_bytes * (min(blocks, plan.groups[index].blocks) if plan else blocks)
        weights = plan.parts.get("weights", 0) if plan else runner.weight_bytes  # less experts left on disk
        return self._process_bytes + weights + runner.layout.model.vision_lora_bytes + scratch + cache

    def _check_disk(self, fit: FormatFit, model: Model) -> None:
        taken = None
        if fit.download_bytes:
            taken = _nearest_folder(hub.cache_folder())
            if (free := shutil.disk_usage(taken).free) < fit.download_bytes:
                fit.problem = fit.problem or (
                    f"The disk of {taken} has {format_size(free)} free, too little for the download. "
                    "Make room, or set HF_HOME to a folder on another disk"
                )
        if self._gpu or fit.problem or not fit.weight_bytes:
            return
        try:
            folder = _nearest_folder(system.cache_folder())
        except OSError:  # There is no home folder, and the start will say so.
            return
        is_same_disk = taken and taken.stat().st_dev == folder.stat().st_dev
        needed = fit.weight_bytes + (fit.download_bytes if is_same_disk else 0)
        if shutil.disk_usage(folder).free >= needed or (not taken and _is_packed(model, fit.weight_bytes)):
            return
        lack = f"The disk of {folder} lacks room for the packed weights"
        advice = "Make room, or set FLEETWING_CACHE to a folder on another disk"
        if fit.weight_bytes > self.report.available_memory_bytes:
            fit.problem = f"{lack}, and so does memory. {advice}"
        else:
            fit.warnings.append(f"{lack}, so each start packs them anew. {advice}")


def _is_packed(model: Model, size: int) -> bool:
    """Whether the weight cache has this model's file of this size, or a small embedder's two."""
    digest = known_model_digest(model.source.config_files(), model.source.weight_files())
    files = (system.cache_folder() / "weights").glob(f"{digest[:32]}-*.packed") if digest else ()
    sizes = [file.stat().st_size - _PACKED_HEADER_BYTES for file in files]
    return size in (*sizes, *map(sum, combinations(sizes, 2)))


def _longest(runner: CPURunner, model: Model, config: EngineConfig, usual: MemoryPlan) -> int:
    """The largest max_model_len that fits, with no more experts left on disk. Unasked, a start takes less."""

    def is_too_long(length: int) -> bool:
        longer = replace(config, max_model_len=length)
        try:
            plan = plan_memory(
                runner,
                longer,
                model.trained_context,
                None,
                model.program.encoder,
                adapter_bytes=model.vision_lora_bytes,
                is_trial=True,
            )
        except ConfigError:
            return True
        return plan.parts.get("weights", 0) < usual.parts.get("weights", 0)

    if config.max_model_len or model.program.is_encoder_only:
        return usual.max_model_len
    lengths = range(usual.max_model_len + 1, model.trained_context + 1)
    return usual.max_model_len + bisect_right(lengths, False, key=is_too_long)


def _nearest_folder(path: Path) -> Path:
    path = path.absolute()
    return next(each for each in (path, *path.parents) if each.exists())
