"""`fleetwing run`"""

from typing import Annotated, Any

import typer

from fleetwing.cli.flags import (
    Debug,
    ModelName,
    Overwrite,
    RayAddress,
    Replicas,
    Restart,
    Resume,
    config_and_address,
    with_engine_flags,
    with_split_flags,
)
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.config import DEFAULT_MODEL


@with_split_flags
@with_engine_flags
def run(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Edge-LLM request file or OpenAI batch JSONL.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="Where the answers go, in FILE's format.")
    ],
    model: ModelName = DEFAULT_MODEL,
    resume: Resume = False,
    restart: Restart = False,
    overwrite: Overwrite = False,
    show: Annotated[bool, typer.Option("--show", help="Also print the answers.")] = False,
    profile: Annotated[
        str | None, typer.Option(metavar="OUT", help="Write timings and memory use as JSON.")
    ] = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Answer a file of requests."""
    from fleetwing.cli.file_run import FileRun, run_file

    config, ray_address = config_and_address(engine, ray_address, bool(replicas))
    return run_file(
        FileRun(
            input=file,
            output=output,
            profile_output=profile,
            model=model,
            config=config,
            resume=resume,
            restart=restart,
            overwrite=overwrite,
            print_answers=show,
            print_speeds=True,
            cluster=ClusterSettings(replicas=replicas or 0, ray_address=ray_address),
        )
    )
