"""`fleetwing run`"""

import dataclasses
from typing import Annotated, Any

import typer

from fleetwing.cli import wording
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
from fleetwing.errors import ConfigError
from fleetwing.params import SamplingParams

_TABLES, _ANSWERS = "Tables", "A table's answers"


def _flag(heading: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=heading, **more)


@with_all_engine_flags
def run(
    context: typer.Context,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="With --prompt: CSV, TSV, xlsx, Parquet, JSONL, lines of text or a folder. "
            "Without: an Edge-LLM request file or an OpenAI batch.",
        ),
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="OUT", help="Where the answers go. A table's format follows this name."
        ),
    ],
    model: ModelName = DEFAULT_MODEL,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to ask of each row, with {column} for a cell.")
    ] = None,
    schema: Annotated[
        str | None, typer.Option(metavar="FILE|JSON", help="A JSON Schema. Each property becomes a column.")
    ] = None,
    choices: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Give each row one of these, and its probability.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Try the first N rows, and estimate the whole job.")
    ] = None,
    resume: Resume = False,
    restart: Restart = False,
    overwrite: Overwrite = False,
    print_answers: Annotated[bool, typer.Option("--show", help="Also print the answers.")] = False,
    system: Annotated[str | None, _flag(_TABLES, "TEXT", "A system prompt. It may name columns too.")] = None,
    prompt_file: Annotated[str | None, _flag(_TABLES, "FILE", "Read --prompt from a file.")] = None,
    system_file: Annotated[str | None, _flag(_TABLES, "FILE", "Read --system from a file.")] = None,
    image: Annotated[str | None, _flag(_TABLES, "COLUMN", "The column that names each row's image.")] = None,
    sheet: Annotated[str | None, _flag(_TABLES, "NAME", "Unset: the one that has the columns.")] = None,
    max_tokens: Annotated[int | None, _flag(_ANSWERS, "N", "Most tokens in an answer. Unset: 1,024.")] = None,
    temperature: Annotated[float | None, _flag(_ANSWERS, "X", "Above 0, answers are sampled.")] = None,
    top_k: Annotated[int | None, _flag(_ANSWERS, "N", "Sample from the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, _flag(_ANSWERS, "X", "Sample from this much probability.")] = None,
    min_p: Annotated[
        float | None, _flag(_ANSWERS, "X", "Skip tokens below this share of the likeliest.")
    ] = None,
    repetition_penalty: Annotated[float | None, _flag(_ANSWERS, "X", "Above 1, discourages repeats.")] = None,
    seed: Annotated[int | None, _flag(_ANSWERS, "N", "Makes sampled answers repeatable.")] = None,
    stop: Annotated[
        list[str] | None, _flag(_ANSWERS, "TEXT", "End an answer before this. Repeatable.")
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option(help="Whether the model reasons first. Unset: no.", rich_help_panel=_ANSWERS),
    ] = None,
    thinking_budget: Annotated[
        int | None, _flag(_ANSWERS, "N", "Reason first, for at most N tokens.")
    ] = None,
    adapter: Annotated[
        str | None, _flag(_ANSWERS, "PATH|NAME", "A LoRA adapter, or one that --adapters names.")
    ] = None,
    dimensions: Annotated[
        int | None, _flag(_ANSWERS, "N", "Keep the first N numbers of each vector.")
    ] = None,
    truncate: Annotated[
        bool,
        typer.Option("--truncate", help="Cut a text that is too long to embed.", rich_help_panel=_ANSWERS),
    ] = False,
    profile_output: Annotated[
        str | None, typer.Option("--profile", metavar="OUT", help="Write timings and memory use as JSON.")
    ] = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Answer each row of a table, or a file of requests."""
    from fleetwing.cli.file_run import FileRun, run_file
    from fleetwing.cli.table_flags import TableFlags

    config, cluster = config_and_cluster(context, engine)
    file_run = from_flags(FileRun, context, input=file, config=config, cluster=cluster)
    if prompt is not None or prompt_file is not None:
        from fleetwing.cli.table_run import run_table

        wording.flag_of |= {"json_schema": "--schema", "choice": "--choices"}
        return run_table(file_run, from_flags(TableFlags, context), from_flags(SamplingParams, context))
    _refuse(context, TableFlags, "")
    _refuse(context, SamplingParams, ". With a file of requests, set that in the requests themselves")
    return run_file(file_run)


def _refuse(context: typer.Context, kind: type, advice: str) -> None:
    """Refuses any flag that would set a field of this dataclass, and keeps messages from offering one."""
    for field in dataclasses.fields(kind):
        wording.flag_of.pop(field.name, None)
        if context.params.get(field.name) not in (None, (), field.default):
            advice += ", and give its path with --adapters" if field.name == "adapter" else ""
            raise ConfigError(f"--{field.name.replace('_', '-')} is for a table, and needs --prompt{advice}")
