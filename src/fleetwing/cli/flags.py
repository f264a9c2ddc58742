"""Flags that several commands share. Those of the engine are made from the fields of `EngineConfig`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from fleetwing.cli.launch import enable_debug
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.config import OPTIONS, EngineConfig, Option
from fleetwing.errors import ConfigError

# No command reads cache events, so a flag to record them would do nothing.
ENGINE_KEYWORDS = [
    name for name, option in OPTIONS.items() if name != "cache_event_capacity" and option.group != "Cluster"
]
SPLIT_KEYWORDS = ["edge_first_layers", "edge_last_layers", "cloud_device", "cloud_threads", "cloud_timeout"]

Command = TypeVar("Command", bound=Callable[..., Any])
Settings = TypeVar("Settings")

ModelName = Annotated[
    str,
    typer.Option(
        "--model",
        "-m",
        metavar="ID|PATH",
        help="Hugging Face id, ID:QUANT, folder, GGUF file, or a name that list shows.",
        rich_help_panel="Model",
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Keep an earlier run's answers and do only the rest.")]
Restart = Annotated[bool, typer.Option("--restart", help="Discard the answers of an interrupted run.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that is not an earlier output of the same kind.")
]
JsonPath = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Also write the figures as JSON. For a pipe: /dev/stdout."),
]
Replicas = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="Engines to run, each a process on Ray.", rich_help_panel="Cluster"
    ),
]
RayAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="A Ray cluster to join. Unset: start a private one.",
        rich_help_panel="Cluster",
    ),
]
# The callback does all the work, so a command only has to list this parameter.
Debug = Annotated[
    bool, typer.Option("--debug", callback=enable_debug, help="Log details, and tracebacks of errors.")
]


def from_flags(kind: type[Settings], context: typer.Context, **others: Any) -> Settings:
    """Fills a dataclass from the command's parameters of the same names. Unset flags leave its defaults."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    given = {name: value for name in names if (value := context.params.get(name)) not in (None, ())}
    return kind(**given | others)


def config_and_cluster(context: typer.Context, flags: dict[str, Any]) -> tuple[EngineConfig, ClusterSettings]:
    """The settings of the engine and of its replicas. With no replicas, --ray-address is a split model's."""
    config = EngineConfig.resolve(**flags)
    has_replicas = any(count for name, count in context.params.items() if name.endswith("replicas"))
    if has_replicas or not config.edge_layers:
        return config, from_flags(ClusterSettings, context)
    config = EngineConfig.resolve(**flags, ray_address=context.params["ray_address"])
    return config, from_flags(ClusterSettings, context, ray_address=None)


def only_adapter(chosen: str | None, named: Mapping[str, Path]) -> dict[str, Path]:
    """The name and the path of --adapter, which is a path or one of the names that --adapters gives."""
    if chosen is None:
        if named:
            raise ConfigError("--adapters only names adapters; choose one with --adapter")
        return {}
    return {chosen: named.get(chosen, Path(chosen))}


def listed(values: Iterable[str]) -> list[str]:
    """The items of a flag that may be repeated, or hold several with commas between."""
    return [item.strip() for value in values for item in value.split(",")]


def with_engine_flags_for(*keywords: str, **helps: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each of these engine options. They arrive in its `**` parameter.

    Those in `helps` mean something narrower in this command, and come with their own words.
    """

    def add_flags(command: Command) -> Command:
        signature = inspect.signature(command)  # Typer reads its flags from this.
        named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        added = [_engine_flag(name, OPTIONS[name]) for name in keywords]
        added += [_engine_flag(name, OPTIONS[name]._replace(help=help)) for name, help in helps.items()]
        command.__signature__ = signature.replace(parameters=named + added)  # type: ignore[attr-defined]
        return command

    return add_flags


MEASURED_DEVICE = "What to measure. auto is the CPU, even beside a GPU."
with_engine_flags = with_engine_flags_for(*ENGINE_KEYWORDS)
# With those of the edge/cloud split. The command takes `RayAddress` itself, as replicas use it too.
with_all_engine_flags = with_engine_flags_for(*ENGINE_KEYWORDS, *SPLIT_KEYWORDS)


def _engine_flag(name: str, option: Option) -> inspect.Parameter:
    kebab = name.replace("_", "-")
    is_switch = option.kind.flag_type is bool
    declaration = typer.Option(
        f"--{kebab}/--no-{kebab}" if is_switch else f"--{kebab}",
        metavar=option.kind.metavar or None,
        help=option.help,
        rich_help_panel=option.group,
    )
    hint = Annotated[option.kind.flag_type | None, declaration]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=hint)
