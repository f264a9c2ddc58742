"""`fleetwing serve`"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetwing.cli.flags import (
    Debug,
    RayAddress,
    Replicas,
    from_flags,
    with_all_engine_flags,
)
from fleetwing.cluster.settings import ROUTERS, ClusterSettings
from fleetwing.config import DEFAULT_MODEL, EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.server.settings import IDLE_SECONDS, ServerSettings

if TYPE_CHECKING:
    from fleetwing.server.config_file import ConfigFile
    from fleetwing.server.models import ModelOffer

_DEFAULTS = ServerSettings()


def _flag(*names: str, help: str, **details: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Server", **details)


def _replica_count(help: str) -> Any:
    return typer.Option(metavar="N", min=1, help=help, rich_help_panel="Cluster")


@with_all_engine_flags
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Hugging Face ids, folders, GGUF files, or names from 'fleetwing list'.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="ID|PATH", help="The same as MODEL. Repeatable."),
    ] = None,
    all_models: Annotated[
        bool, _flag("--all-models", help="Also offer every local model that can run.")
    ] = False,
    config: Annotated[
        Path | None, _flag(metavar="FILE", help="A TOML file of models and settings. Flags go over it.")
    ] = None,
    idle_seconds: Annotated[
        float | None,
        _flag(
            metavar="SECONDS",
            help="Unload a model that is unused for so long; inf is never.",
            show_default=f"{IDLE_SECONDS}, or never for a lone model",
        ),
    ] = None,
    host: Annotated[str, _flag(metavar="ADDRESS", help="Where to listen.")] = _DEFAULTS.host,
    port: Annotated[int, _flag(metavar="N", min=0, max=65535, help="0 takes a free one.")] = _DEFAULTS.port,
    served_name: Annotated[
        str | None, _flag(metavar="NAME", help="What requests call a lone model. Unset: as given.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        _flag(metavar="KEY", help="A key that clients must send. Repeatable. Unset: $FLEETWING_API_KEY."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, _flag(metavar="NAME", help="Another name that clients reach the server by.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _flag(metavar="URL", help="A web origin whose pages may call the server.")
    ] = None,
    max_queue: Annotated[
        int, _flag(metavar="N", min=0, help="Prompts that may wait beyond a full batch; more get 429.")
    ] = _DEFAULTS.max_queue,
    max_body_mib: Annotated[
        int | None,
        _flag(metavar="N", min=1, help="Largest request body.", show_default="8, or 48 with images"),
    ] = None,
    drain_seconds: Annotated[
        int, _flag(metavar="N", min=0, help="How long open requests may go on after SIGTERM.")
    ] = _DEFAULTS.drain_seconds,
    pace: Annotated[bool, _flag("--pace", help="Smooth bursts of tokens to --tpot-target.")] = False,
    management: Annotated[bool, _flag("--management", help="Turn on the routes under /admin.")] = False,
    adapter_dir: Annotated[
        Path | None, _flag(metavar="DIR", help="The only folder that /admin may load adapters from.")
    ] = None,
    replicas: Replicas = None,
    prefill_replicas: Annotated[int | None, _replica_count("Engines that only compute prompts.")] = None,
    decode_replicas: Annotated[int | None, _replica_count("Engines that write the answers to those.")] = None,
    flexible_replicas: Annotated[
        int | None, _replica_count("Engines that do either, as load shifts.")
    ] = None,
    router: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(ROUTERS),
            help="How requests find a replica. Unset: by cached prefix and load.",
            rich_help_panel="Cluster",
        ),
    ] = None,
    ray_address: RayAddress = None,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Serve a chat page, and OpenAI's, Anthropic's and Ollama's APIs."""
    from fleetwing.server import app
    from fleetwing.server.config_file import SERVER_OPTIONS, ConfigFile, read_config_file
    from fleetwing.server.service import Service

    file = read_config_file(config) if config else ConfigFile()
    typed = {name for name in context.params if _was_typed(context, name)}
    values = file.server | {name: context.params[name] for name in typed}
    # Typer would split the variable at its spaces, and make a key of each word.
    if (key := os.environ.get("FLEETWING_API_KEY")) and not values.get("api_key"):
        values["api_key"] = [key]
    lists = {"api_key": api_key, "allow_host": allow_host, "allow_origin": allow_origin}
    converted = lists | {"adapter_dir": adapter_dir, "max_body_mib": max_body_mib}  # unlike the context's
    settings = ServerSettings.from_flags(values | {name: each for name, each in converted.items() if each})
    flags = {name: value for name, value in engine.items() if name in typed}
    flags = {name: values[name] for name in SERVER_OPTIONS if name in values} | flags
    names = [*(models or ()), *(model or ())]
    offers = _offers(names, file, flags, finds_all=all_models or values.get("all_models", False))
    [offer, *others] = offers
    is_lone = not (others or offer.is_optional)
    if served_name and not is_lone:
        raise ConfigError("--served-name names a lone model. Several can have names in a --config file")
    cluster = from_flags(ClusterSettings, context, ray_address=None)
    if cluster.roles or any(each.config.edge_layers for each in offers):
        what = "Replicas serve" if cluster.roles else "An edge/cloud split serves"
        if not is_lone:
            raise ConfigError(f"{what} one model. Start a server for each, or leave that out")
        if settings.idle_seconds is not None:
            raise ConfigError(f"{what} a model that stays loaded, so leave --idle-seconds out")
    offer = replace(offer, name=served_name or offer.name)
    if cluster.roles or not offer.config.edge_layers:
        cluster = from_flags(ClusterSettings, context)
    elif ray_address:  # With no replicas, it is a split model's.
        offer = replace(offer, config=replace(offer.config, ray_address=ray_address))
    if cluster.roles:
        from fleetwing.cluster.runtime import FleetService

        return 0 if app.serve(FleetService(offer, settings, cluster)) else 1
    return 0 if app.serve(Service([offer, *others], settings)) else 1


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _offers(
    names: list[str], file: "ConfigFile", flags: dict[str, Any], *, finds_all: bool
) -> "list[ModelOffer]":
    """The models that the command names, then the file's, and then the other local ones."""
    from fleetwing.models.support import local_support
    from fleetwing.server.config_file import ModelTable
    from fleetwing.server.models import ModelOffer
    from fleetwing.sources.local import local_models

    def offer(name: str, table: ModelTable) -> ModelOffer:
        options = file.engine | table.options | flags
        if "adapters" in flags and "adapters" in table.options:
            raise ConfigError(f"{table.where} has adapters, so put those of --adapters in the file too")
        try:
            config = EngineConfig.resolve(**options)
        except ConfigError as error:
            if options == flags or str(error).startswith(tuple(f"{key} must" for key in flags)):
                raise
            raise ConfigError(f"{table.where or file.where}: {error}") from None
        own = frozenset(table.options.keys() - flags.keys())
        return ModelOffer(name, table.location, config, table.aliases, table.keep_loaded, own_options=own)

    if not (names or file.models or finds_all):
        names = [DEFAULT_MODEL]
    names = [*names, *(name for name in file.models if name not in names)]
    offers = [offer(name, file.models.get(name) or ModelTable(name)) for name in names]
    for found in local_models() if finds_all else ():
        if local_support(found).uses:
            each = offer(found.name, ModelTable(found.name))  # Its name says which revision it is.
            offers.append(replace(each, config=replace(each.config, revision=None), found=found))
    if not offers:
        raise ConfigError("--all-models found no model that runs here; `fleetwing pull` fetches one")
    return offers
