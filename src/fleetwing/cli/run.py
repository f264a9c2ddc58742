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
    config_and_cluster,
    from_flags,
    with_all_engine_flags,
)
from fleetwing.config import DEFAULT_MODEL


@with_all_engine_flags
def run(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Edge-LLM request file or OpenAI batch JSONL.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="Where the answers go, in FILE's format.")
    ],
    model: ModelName = DEFAULT_MODEL,
    resume: Resume = False,
    restart: Restart = False,
    overwrite: Overwrite = False,
    print_answers: Annotated[bool, typer.Option("--show", help="Also print the answers.")] = False,
    profile_output: Annotated[
        str | None, typer.Option("--profile", metavar="OUT", help="Write timings and memory use as JSON.")
    ] = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Answer a file of requests."""
    from fleetwing.cli.file_run import FileRun, run_file

    config, cluster = config_and_cluster(context, engine)
    return run_file(from_flags(FileRun, context, input=file, config=config, cluster=cluster))
