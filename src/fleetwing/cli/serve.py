"""`fleetwing serve`"""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fleetwing.cli.flags import (
    Debug,
    ModelName,
    RayAddress,
    Replicas,
    config_and_cluster,
    from_flags,
    with_all_engine_flags,
)
from fleetwing.cluster.settings import ROUTERS
from fleetwing.config import DEFAULT_MODEL
from fleetwing.server.settings import ServerSettings

_DEFAULTS = ServerSettings()


def _flag(*names: str, help: str, **details: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Server", **details)


def _replica_count(help: str) -> Any:
    return typer.Option(metavar="N", min=1, help=help, rich_help_panel="Cluster")


@with_all_engine_flags
def serve(
    context: typer.Context,
    model: ModelName = DEFAULT_MODEL,
    host: Annotated[str, _flag(metavar="ADDRESS", help="Where to listen.")] = _DEFAULTS.host,
    port: Annotated[int, _flag(metavar="N", min=0, max=65535, help="0 takes a free one.")] = _DEFAULTS.port,
    served_name: Annotated[
        str | None, _flag(metavar="NAME", help="What requests call the model. Unset: as given to --model.")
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
        int, _flag(metavar="N", min=0, help="Requests that may wait beyond a full batch; more get 429.")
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
    """Serve OpenAI's API and a chat page."""
    # Typer would split the variable at its spaces, and make a key of each word.
    if not api_key and (key := os.environ.get("FLEETWING_API_KEY")):
        api_key = [key]
    settings = from_flags(
        ServerSettings,
        context,
        api_keys=api_key or (),
        allowed_hosts=allow_host or (),
        allowed_origins=allow_origin or (),
        max_body_bytes=max_body_mib and max_body_mib << 20,
        adapter_dir=adapter_dir,  # The context has it as a string.
    )
    config, cluster = config_and_cluster(context, engine)
    from fleetwing.server import app

    if cluster.roles:
        from fleetwing.cluster.runtime import FleetService

        return 0 if app.serve(model, settings, config, partial(FleetService, cluster=cluster)) else 1
    return 0 if app.serve(model, settings, config) else 1
