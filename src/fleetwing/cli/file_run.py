"""The run of one request file, as both `fleetwing run` and `llm_inference` do it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from fleetwing.batch.files import OutputFile, sole_writer
from fleetwing.batch.fingerprints import image_files
from fleetwing.batch.formats import is_from_edge_llm, read_output, read_report, read_request_file
from fleetwing.batch.items import (
    BatchItem,
    DropInOptions,
    ItemError,
    ItemResult,
    Outcome,
    PooledResult,
    RequestFile,
    bind_adapter,
)
from fleetwing.batch.journal import AnswerStore
from fleetwing.batch.progress import progress_bar
from fleetwing.cli import display
from fleetwing.cli.launch import Terminated, log
from fleetwing.cli.wording import as_flags
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.config import EngineConfig
from fleetwing.loader import fetch_if_usable, trace_for
from fleetwing.models.mtp import may_have_mtp

if TYPE_CHECKING:
    from fleetwing.batch.runner import BatchRunner

_RUNS_ARE_REQUESTS, _RUNS_ARE_BATCHES = _PROFILE_VERSIONS = (1, 2)
_PROFILE_KEYS = {"peak_cpu_memory_bytes", "peak_gpu_memory_bytes", "peak_unified_memory_bytes"}  # It has one.
MOST_FAILURES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class FileRun:
    """The arguments of one run. Both commands fill it from their parameters of the same names."""

    input: str
    output: str
    profile_output: str | None = None
    model: str
    config: EngineConfig
    resume: bool
    restart: bool
    overwrite: bool
    print_answers: bool
    print_speeds: bool = True
    batch_size: int | None = None
    max_tokens: int | None = None
    num_logprobs: int | None = None
    reuses_context: bool = False
    uses_own_head: bool = False  # It drafts with the model's `draft` folder, or else with its MTP head.
    is_drop_in: bool = False  # Wherever Edge-LLM differs from `fleetwing run`, it does as that tool does.
    warmups: int = 0
    cluster: ClusterSettings = field(default_factory=ClusterSettings)


def run_file(run: FileRun) -> int:
    """Answers the file, and returns the exit code. Faults that need no model are found before it loads."""
    output, profile_output = _output_files(run)
    with sole_writer(output):
        return _run_alone(run, output, profile_output)


def _run_alone(run: FileRun, output: OutputFile, profile_output: OutputFile | None) -> int:
    started = time.monotonic()
    adapters = run.config.adapters or {}
    flags = {"batch_size": run.batch_size, "max_generate_length": run.max_tokens}
    overridden = tuple(key for key, value in flags.items() if value)
    drop_in = DropInOptions(overridden, run.num_logprobs) if run.is_drop_in else None
    file = read_request_file(run.input, adapters, run.model, drop_in)
    _apply_overrides(run, file, adapters)
    items = (entry for entry in file.entries if isinstance(entry, BatchItem))
    output.add_sources({path for item in items for path in image_files(item).values()})
    store = AnswerStore(file, output, resume=run.resume, restart=run.restart, overwrite=run.overwrite)
    for side_file in store.side_files:
        side_file.refuse_if_same(Path(run.input), "input")
        if profile_output:
            side_file.refuse_if_same(profile_output.path, "profile")
    store.load()
    _note_what_is_unread(file, run.model)

    source = fetch_if_usable(run.model, run.config, is_here=run.cluster.ray_address is None)
    if run.uses_own_head:
        is_mtp = not source.sidecar("draft").is_dir() and may_have_mtp(
            trace_for(source, run.config, from_config=True)
        )
        run = replace(run, config=replace(run.config, speculation="mtp" if is_mtp else "eagle"))
    store.check(source, run.config)
    for index, entry in enumerate(file.entries):
        if isinstance(entry, ItemError):
            _settle(file, store, index, entry)
    try:
        profile = _answer(run, file, store)
        store.finish()
    except (KeyboardInterrupt, Terminated):
        if store.answers and not output.is_stream:
            note_stop(len(store.answers), len(file.entries))
        raise
    save_profile(run, profile_output, profile)

    console = display.console_beside(output)
    if run.print_answers:
        for index, record in sorted(store.answers.items()):
            print(f"--- {file.label(index)}\n{file.text_of(record)}\n", file=console)
    if run.print_speeds and profile:
        display.print_speeds(profile, console)
        if run.is_drop_in and "stages" in profile:
            display.print_stages(profile["stages"], console)
    _print_totals(run, store, time.monotonic() - started, console)
    return 1 if store.failures else 0


def note_stop(answered: int, total: int) -> None:
    log.info("Stopped with %d of %d answered; add --resume to go on", answered, total)


def _output_files(run: FileRun) -> tuple[OutputFile, OutputFile | None]:
    def is_output(path: Path) -> bool:
        # Edge-LLM's scripts use one path run after run.
        return read_output(path) is not None or (run.is_drop_in and is_from_edge_llm(path))

    source = Path(run.input)
    output = OutputFile(run.output, [source])
    output.refuse_if_same(source, "input")
    if not (run.overwrite or run.resume):  # To resume, the store reads it anyway.
        output.refuse_unless(is_output, "an output of ours")
    return output, profile_file(run, output)


def is_profile(run: FileRun, path: Path) -> bool:
    report = read_report(path)
    version = report.get("version", 1 if run.is_drop_in else None)
    return version in _PROFILE_VERSIONS and not _PROFILE_KEYS.isdisjoint(report)


def profile_file(run: FileRun, output: OutputFile) -> OutputFile | None:
    if run.profile_output is None:
        return None
    profile = OutputFile(run.profile_output, [Path(run.input)])
    profile.refuse_if_same(Path(run.input), "input")
    profile.refuse_if_same(output.path, "output")
    if not run.overwrite:
        profile.refuse_unless(partial(is_profile, run), "a profile")
    return profile


def save_profile(run: FileRun, file: OutputFile | None, profile: dict[str, Any]) -> None:
    if file and not profile:
        log.info("No request had to run, so %s was left as it is", file.name)
    elif file:
        version = _RUNS_ARE_BATCHES if run.is_drop_in else _RUNS_ARE_REQUESTS
        file.write_json({"version": version, **profile})


def _apply_overrides(run: FileRun, file: RequestFile, adapters: Mapping[str, Path]) -> None:
    file.batch_size = run.batch_size or file.batch_size
    for index, entry in enumerate(file.entries):
        if isinstance(entry, ItemError):
            continue
        if run.max_tokens is not None and entry.task == "generate":
            least = min(entry.params.min_tokens, run.max_tokens)
            entry = replace(entry, params=replace(entry.params, max_tokens=run.max_tokens, min_tokens=least))
        file.entries[index] = bind_adapter(entry, adapters)


def _note_what_is_unread(file: RequestFile, model: str) -> None:
    if file.ignored_keys:
        log.info("Keys with no effect on the answers: %s", display.listing(file.ignored_keys))
    if others := file.models_named - {model}:
        log.warning("the file asks for %s, but %s answers; --model chooses", display.listing(others), model)


@contextmanager
def open_runner(run: FileRun, batch_size: int, items: int) -> Iterator["BatchRunner"]:
    """Loads the model, here or on replicas, for a file with so many items to answer."""
    from fleetwing.batch.edge_llm_runner import DropInRunner
    from fleetwing.batch.runner import LocalRunner
    from fleetwing.frontend.runtime import Runtime

    config = replace(run.config, adapters=None)  # The runner loads each adapter when it is first named.
    # With as many again in its queue, an engine never waits for this thread to tokenize.
    concurrency = 2 * config.max_batch_size
    if run.cluster.replicas:
        from fleetwing.cluster.runtime import FleetRunner, FleetRuntime

        cluster = replace(run.cluster, replicas=min(run.cluster.replicas, items), is_file_run=True)
        with closing(FleetRuntime(run.model, config, cluster)) as on_fleet:
            yield FleetRunner(on_fleet, run.model, concurrency)
        return
    with closing(Runtime(run.model, config)) as runtime:
        if run.is_drop_in:
            is_profiled = bool(run.profile_output or run.print_speeds)
            yield DropInRunner(
                runtime,
                run.model,
                batch_size,
                run.warmups,
                profiles_batches=is_profiled,
                reuses_context=run.reuses_context,
            )
        else:
            yield LocalRunner(runtime, run.model, concurrency)


def _answer(run: FileRun, file: RequestFile, store: AnswerStore) -> dict[str, Any]:
    """Settles every item, and returns the profile if any had to run."""
    total = len(file.entries)
    if len(store.failures) == total:
        store.begin(None)
        return {}
    # Which earlier answers hold depends on what the settings come to, so the engine opens first.
    with open_runner(run, file.batch_size, total - len(store.failures)) as runner:
        runner.require_any({entry.task for entry in file.entries if isinstance(entry, BatchItem)})
        items = store.begin(runner.setup)
        if not items:
            return {}
        # The engine sees only a window of the file, so its own ordering is not enough.
        items.sort(key=lambda entry: -entry[1].params.priority)
        with (
            progress_bar(total, total - len(items), "requests") as advance,
            closing(runner.answer(items)) as outcomes,
        ):
            for index, outcome in outcomes:
                _settle(file, store, index, outcome)
                advance()
        return runner.profile()


def _settle(file: RequestFile, store: AnswerStore, index: int, outcome: Outcome) -> None:
    store.settle(index, outcome)
    label = file.label(index)
    if isinstance(outcome, ItemResult):
        result = outcome.result
        generated = sum(len(output.token_ids) for output in result.outputs)
        sizes = len(result.prompt_token_ids), result.num_cached_tokens, generated
        log.debug("%s: %d prompt tokens, %d of them cached, and %d generated", label, *sizes)
    elif isinstance(outcome, PooledResult):
        log.debug(
            "%s: %d tokens, %d of them cached", label, outcome.call.prompt_tokens, outcome.call.cached_tokens
        )
    elif len(store.failures) <= MOST_FAILURES_SHOWN:
        is_labelled = outcome.error.startswith((f"{label}:", f"{label},"))
        log.error("%s", as_flags(outcome.error if is_labelled else f"{label}: {outcome.error}"))


def _print_totals(run: FileRun, store: AnswerStore, seconds: float, console: TextIO) -> None:
    answered, failed = len(store.answers), len(store.failures)
    totals = f"Answered {answered:,} of {answered + failed:,} in {seconds:.1f} s"
    if store.kept:
        totals += f", {store.kept:,} of them kept from the earlier run"
    print(f"{totals}. Wrote {run.output}", file=console)
    if failed:
        print(
            f"{failed:,} failed, each with its cause in the output; --resume redoes only those.", file=console
        )
