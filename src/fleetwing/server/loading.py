"""The slow work on a server's models: fetching them, planning their memory, loading and unloading them.

One thread does all of it, a job at a time, so the memory of only one load is ever needed. Under `fleetwing
serve` that is the main thread, where a signal can interrupt a load as it would in any other command.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue

from fleetwing import system
from fleetwing.backends import open_device
from fleetwing.backends.base import DeviceMemory
from fleetwing.config import EngineConfig
from fleetwing.engine.memory import MemoryPlan
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError, FleetwingError, ModelError, format_size
from fleetwing.frontend.encoder_decoder import renderer_class
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.frontend.tasks import tasks_of
from fleetwing.frontend.text.infill import find_infill_format
from fleetwing.loader import applicable_config, fetch_if_usable, plan_share, trace_for
from fleetwing.models import Model, fetch_model, takes_long_factors
from fleetwing.models.adapters import read_adapter
from fleetwing.models.facts import ModelFacts
from fleetwing.models.vision.tower import has_tower
from fleetwing.server.budget import Demand, MemoryBudget, Place
from fleetwing.server.metrics import ServerMetrics
from fleetwing.server.models import Abilities, Catalog, ServedModel, TextFacts
from fleetwing.sources import hub, open_local, split_quant
from fleetwing.sources.base import ModelSource

log = logging.getLogger("fleetwing")

OpenRuntime = Callable[[str, EngineConfig], BaseRuntime[EngineClient]]

_POLL_SECONDS = 0.1  # Not every system lets a signal end a wait.
_GPU_EXTRA_BYTES = 512 << 20  # for graphs and logits, which a plan on the CPU leaves out
_ANY_BYTES = 1 << 50  # a share that any model fits
_FOLDERS = re.compile(r"""(?<![\w/\\.-])(?:[A-Za-z]:|~|\.\.?)?(?:[/\\][^\s/\\'"]+)*[/\\](?=[^\s/\\])""")


class ModelLoader:
    """Loads and unloads the models of a catalog. A lone model plans its own memory, as it does elsewhere."""

    def __init__(
        self, catalog: Catalog, open_runtime: OpenRuntime, metrics: ServerMetrics, *, is_lone: bool
    ) -> None:
        self._catalog, self._open_runtime, self._metrics = catalog, open_runtime, metrics
        self._is_lone = is_lone
        self.budget: MemoryBudget | None = None  # of several models
        self.is_loading = self._is_stopped = False
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._gpus: dict[str, DeviceMemory | None] = {}  # by the `device` option
        self._demands: dict[str, Demand] = {}
        self._adapter_bytes: dict[str, int] = {}
        self._places: dict[str, Path] = {}  # where each was found, so its name is known to be right
        self._paths: dict[str, Path] = {}  # of those that were given as one
        self._frozen: set[str] = set()  # models that garbage collection passes over

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def work(self) -> None:
        """Does the jobs until `stop`. Requests cause them, so none may start a download."""
        while True:
            with suppress(Empty), hub.cached_only():
                if (job := self._jobs.get(timeout=_POLL_SECONDS)) is None:
                    return
                job()

    def stop(self) -> None:
        self._is_stopped = True
        self._jobs.put(None)

    def start(self) -> None:
        """Fetches and plans all the models, and loads those that are to be ready from the start."""
        for model in self._catalog.models:
            path = system.expand_home(split_quant(model.offer.location)[0])
            if not model.offer.found and os.path.exists(path):  # noqa: PTH110 - it never raises
                self._paths[model.name] = self._places[model.name] = path
        if not self._is_lone:
            self._plan_all()
        for model in self._catalog.models:
            if self._is_lone or (model.keep_loaded and model.share):
                with self._tolerating(model):
                    self.load(model)
                    model.state = "loaded"
                    self._frozen.add(model.name)

    def plan(self, model: ServedModel) -> None:
        """Tries again to give a share to a model whose files could not be read. No other share changes."""
        self._require_path(model)
        try:
            source = self._fetch(model)
            self._measure(model, source, self._trace(model, source))
            # Those that stay loaded have their room from the start, so this one must be able to make way.
            model.keep_loaded = False
            self._demands[model.name] = self._demands[model.name]._replace(keep_loaded=False)
            self._settle(model, source)
        except BaseException:
            self._demands.pop(model.name, None)
            raise

    def load(self, model: ServedModel) -> None:
        try:
            self.is_loading = True
            if not self._is_stopped:
                self._load(model)
        finally:
            self.is_loading = False

    def _load(self, model: ServedModel) -> None:
        self._require_path(model)
        offered = model.config.adapters or {}
        kept = {name: path for name, path in offered.items() if model.adapters.get(name) == path}
        config = replace(model.config, adapters=kept or None)
        model.runtime = runtime = self._open_runtime(model.offer.location, config)
        for name in model.adapters.keys() - kept.keys():
            try:
                runtime.adapters.load(name, model.adapters[name])
            except (FleetwingError, OSError) as error:
                log.warning("Going without the adapter %s, which no longer loads. %s", name, error)
                model.adapters = {key: path for key, path in model.adapters.items() if key != name}
        length = runtime.engine.max_model_len
        model.abilities = Abilities(runtime.tasks, runtime.image_loader is not None, length)
        model.facts, model.text_facts = runtime.facts, None
        # Less may be available next time. But a length that is set would lift a lower limit on pooled texts.
        is_limit = not runtime.pooling_renderer or runtime.pooling_renderer.max_tokens == length
        if self._is_lone and is_limit and model.config.kv_cache_tokens is None:
            model.config = replace(model.config, max_model_len=length)
        self._places[model.name] = runtime.source.path
        self._metrics.of(model.name).attach(runtime.engine)
        if not self._is_lone:  # Packing leaves free memory behind, which is no part of the share.
            system.release_memory()

    def unload(self, model: ServedModel) -> None:
        """Returns once the disk tier is written, and the system has the memory back."""
        self._metrics.of(model.name).detach()
        if model.runtime:
            model.runtime.close()
        model.runtime = None
        system.release_memory(is_frozen=model.name in self._frozen)
        if model.name in self._frozen:  # That froze all that is left.
            self._frozen = {each.name for each in self._catalog.models if each.runtime}
        if gpu := self._gpus.get(model.config.device):
            gpu.free()  # This empties PyTorch's cache.

    def text_facts(self, model: ServedModel) -> TextFacts:
        """Any thread may ask. For a model that is not loaded, the first call reads its tokenizer."""
        if model.abilities is None:
            raise ModelError("Its files could not be read; the server's log has the details")
        if "generate" not in model.abilities.tasks:
            return TextFacts()
        if (facts := model.text_facts) is None:
            if runtime := model.runtime:
                renderer = runtime.renderer
            else:
                self._require_path(model)
                with hub.cached_only():
                    found = model.offer.found
                    source = (
                        open_local(found)
                        if found
                        else fetch_model(model.offer.location, model.config.revision)
                    )
                traced = trace_for(source, model.config).without_tower("it is not loaded")
                renderer = renderer_class(traced)(traced, model.config)
            fills_gaps = find_infill_format(renderer.tokenizer, renderer.controls) is not None
            facts = model.text_facts = TextFacts(renderer.template.text, bool(renderer.reasoning), fills_gaps)
        return facts

    def public_reason(self, model: ServedModel, error: BaseException) -> str:
        """Why a model did not load, for its clients. They learn the names of files, but not their folders."""
        if not isinstance(error, FleetwingError):
            return f"It met {type(error).__name__}; the server's log has the details"
        known = [Path(model.offer.location), self._places.get(model.name, Path()), *model.adapters.values()]
        known += [value for value in vars(model.config).values() if isinstance(value, Path)]
        text = str(error)
        for folder in sorted({str(path.parent) for path in known if path.is_absolute()}, key=len)[::-1]:
            if len(folder) > 1:  # These may have spaces, where the pattern would stop.
                text = text.replace(folder + os.sep, "")
        return _FOLDERS.sub("", text)

    def _plan_all(self) -> None:
        models = self._catalog.models
        if gone := [path for model in models for path in model.adapters.values() if not path.exists()]:
            raise ModelError(f"There is no adapter at {gone[0]}")
        for device in {model.config.device for model in models}:
            self._gpus[device] = open_device(EngineConfig(device=device)).memory
        own = next((gpu for gpu in self._gpus.values() if gpu and not gpu.is_shared), None)
        self.budget = budget = MemoryBudget(models[0].config.memory, own)

        sources: dict[ServedModel, ModelSource] = {}
        traced: dict[ServedModel, Model] = {}
        for model in models:
            with self._tolerating(model):
                source = self._fetch(model)
                # Names may share a file, as Ollama's copies do, so a path alone makes no repeat.
                same_file = (each.offer for each, own in sources.items() if own.path == source.path)
                if not any(model.offer.repeats(each) for each in same_file):
                    sources[model], traced[model] = source, self._trace(model, source)
        self._place_shared_adapters(traced)
        for model, each in traced.items():
            with self._tolerating(model):
                self._measure(model, sources[model], each)
                if model.abilities and model.abilities.takes_images:
                    budget.set_aside_for_images()
        for model in sorted(models, key=lambda model: not model.keep_loaded):
            if model.name in self._demands:
                with self._tolerating(model):
                    self._settle(model, sources[model])

        self._catalog.models = [model for model in models if model.share or not model.offer.is_optional]
        if not self._catalog.models:
            raise ConfigError("--all-models found no model that can run here; see `fleetwing list`")
        self._catalog.settle_names()
        for place in budget.rooms:
            self._log_shares(budget, place)
        del traced, sources
        system.release_memory()

    def _log_shares(self, budget: MemoryBudget, place: Place) -> None:
        shares = {each: each.share for each in self._catalog.models if each.share and each.place == place}
        if not shares:
            return
        listed = ", ".join(f"{model.name} {format_size(share)}" for model, share in shares.items())
        log.info("Room for models on the %s: %s. Shares: %s", place, format_size(budget.rooms[place]), listed)
        least = {model: self._demands[model.name].least for model in shares if not model.offer.is_optional}
        for model, size in least.items():
            if shares[model] < size and model.abilities and (length := model.abilities.max_model_len):
                log.warning("%s is short of memory, and has a context of %d tokens", model.name, length)
        if (needed := sum(least.values())) > budget.rooms[place]:
            log.info(
                "The models lack the room to be loaded together, so requests will wait for swaps. %s holds "
                "them all",
                budget.holding(place, needed),
            )

    @contextmanager
    def _tolerating(self, model: ServedModel) -> Iterator[None]:
        """At the start, a wrong name or setting stops the server. Bad files cost only their own model."""
        try:
            yield
        except Exception as error:
            if self._is_lone:
                raise
            if model.share is None:
                self._demands.pop(model.name, None)
            if model.offer.is_optional:
                log.info("Leaving out %s. %s", model.name, error)
            elif isinstance(error, ModelError) and model.name in self._places:
                log.warning(
                    "%s cannot load now, and is tried again when it is asked for. %s", model.name, error
                )
            elif isinstance(error, FleetwingError):
                raise ConfigError(f"Cannot serve {model.name}: {error}") from error
            else:
                raise

    def _fetch(self, model: ServedModel) -> ModelSource:
        """Downloads the model if need be."""
        if model.offer.found:
            source = open_local(model.offer.found)
        else:  # Until the model is traced, it is not known which of the shared settings apply to it.
            config = replace(self._config_within(model, None), max_model_len=None)
            source = fetch_if_usable(model.offer.location, config)
        self._places[model.name] = source.path
        return source

    def _require_path(self, model: ServedModel) -> None:
        """A path that has gone would be read as a name, which may be another model's."""
        if (path := self._paths.get(model.name)) and not path.exists():
            raise ModelError(f"{path} has been removed since the server started")

    def _trace(self, model: ServedModel, source: ModelSource) -> Model:
        """Also settles a max_model_len that is set for all models. It shortens a context, if anything."""
        model.config = config = applicable_config(source, replace(model.config, is_served=True))
        if not (asked := config.max_model_len) or "max_model_len" in model.offer.own_options:
            return trace_for(source, config)
        traced = trace_for(source, replace(config, max_model_len=None))
        reaches = config.attention_window or takes_long_factors(source.config, asked, None)
        if asked > traced.trained_context and not (traced.program.head and reaches):
            model.config = replace(config, max_model_len=None)
        elif (pooling := source.pooling()) and pooling.max_tokens:  # It may generate too, and further.
            model.config = replace(config, max_model_len=min(asked, pooling.max_tokens))
        return traced

    def _place_shared_adapters(self, traced: dict[ServedModel, Model]) -> None:
        """An adapter that was given to no model in particular goes to the only one that it fits."""
        models = self._catalog.models
        shared = [model for model in models if "adapters" not in model.offer.own_options]
        adapters = dict(shared[0].adapters) if shared else {}
        for model in shared:
            model.adapters = {}
        for name, path in adapters.items():
            fitting = [model for model in shared if model in traced and _fits(path, traced[model])]
            given = [model for model in fitting if not model.offer.is_optional]
            if len(fitting := given or fitting) != 1:
                which = " and ".join(model.name for model in fitting) or "no model here"
                raise ConfigError(
                    f"The adapter {name!r} fits {which}. Put it in its own model's table in a --config file"
                )
            fitting[0].adapters[name] = path
        names = [name for model in models for name in model.adapters]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"Two adapters are named {twice[0]!r}; rename one")
        for model in models:
            model.config = replace(model.config, adapters=dict(model.adapters) or None)

    def _measure(self, model: ServedModel, source: ModelSource, traced: Model) -> None:
        """Finds what the model asks of the budget, from a trial plan with all of the room."""
        assert self.budget
        try:
            adapters = [read_adapter(path, traced) for path in model.adapters.values()]
        except ModelError as error:  # The model itself is sound, so this is a wrong setting.
            raise ConfigError(str(error)) from error
        held = sum(adapter.held_bytes for adapter in adapters)
        if traced.vision_lora_bytes:  # For images, each may be held again, stacked on the model's own.
            held += held + len(adapters) * traced.vision_lora_bytes
        self._adapter_bytes[model.name] = held
        if (
            self._gpus[model.config.device]
            and not open_device(replace(model.config, threads=None), traced).memory
        ):
            # The GPU failed its self-check for this model, whose share must then be of the host's memory.
            model.config, self._gpus["cpu"] = replace(model.config, device="cpu"), None
        gpu = self._gpus[model.config.device]
        config = self._config_within(model, None)
        traced, plan = self._plan_within(model, source, config)
        least, most = (size + self._adapter_bytes[model.name] for size in plan.useful_bytes)
        if gpu:  # There a large batch pays, and the plan is only an estimate.
            least += least // 10 + _GPU_EXTRA_BYTES
            most = max(least, self.budget.rooms[self._place(model)])
        tasks, model.facts = tasks_of(traced), ModelFacts.of(traced)
        model.place, model.abilities = self._place(model), Abilities(tasks, has_tower(traced.program), None)
        task = "generate" if "generate" in tasks else min(tasks)
        self._demands[model.name] = Demand(
            model.place, task, least, most, model.keep_loaded, model.offer.is_optional
        )

    def _settle(self, model: ServedModel, source: ModelSource) -> None:
        assert self.budget and model.abilities
        shares = {each.name: each.share for each in self._catalog.models if each.share}
        share = self.budget.share(model.name, self._demands, shares)
        config = self._config_within(model, share)
        is_on_gpu = self._gpus[config.device] is not None
        traced, plan = self._plan_within(model, source, config)
        length = config.max_model_len if is_on_gpu else plan.max_model_len
        model.abilities = Abilities(model.abilities.tasks, has_tower(traced.program), length)
        model.config, model.share = config, share

    def _plan_within(
        self, model: ServedModel, source: ModelSource, config: EngineConfig
    ) -> tuple[Model, MemoryPlan]:
        """If the model does not fit, the error says what budget it would fit."""
        assert self.budget and config.memory
        is_on_gpu, place = self._gpus[config.device] is not None, self._place(model)
        try:
            return plan_share(source, config, is_on_gpu=is_on_gpu)
        except ConfigError as error:  # One that is not about memory comes again.
            traced, plan = plan_share(source, replace(config, memory=_ANY_BYTES), is_on_gpu=is_on_gpu)
            room = self.budget.rooms[place] + plan.useful_bytes[0] - config.memory
            enough = self.budget.holding(place, room, takes_images=has_tower(traced.program))
            raise ConfigError(f"{error} {enough} has ample room for it.") from error

    def _place(self, model: ServedModel) -> Place:
        gpu = self._gpus[model.config.device]
        return "gpu" if gpu and not gpu.is_shared else "host"

    def _config_within(self, model: ServedModel, share: int | None) -> EngineConfig:
        """The model's config with this share of the memory, or with all of the room."""
        assert self.budget
        size = self.budget.rooms[self._place(model)] if share is None else share
        room = self._adapter_bytes.get(model.name, 0)
        memory = max(size - room, 1)
        return replace(model.config, memory=memory, adapter_room=room, is_served=True, is_share=True)


def _fits(adapter: Path, model: Model) -> bool:
    try:
        return bool(read_adapter(adapter, model))
    except ModelError:
        return False
