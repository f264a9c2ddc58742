"""`llm_inference`, which stands in for the TensorRT Edge-LLM tool of that name."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fleetwing.batch import unsupported
from fleetwing.cli.flags import Command, Debug, Restart, Resume, add_flags, flag, with_engine_flags
from fleetwing.cli.launch import launch, new_app

app = new_app()


def _with_unsupported_flags(command: Command) -> Command:
    return add_flags(command, (_unsupported_flag(name, row) for name, row in unsupported.FLAGS.items()))


def _unsupported_flag(name: str, row: unsupported.Unsupported) -> inspect.Parameter:
    default = row.neutral[0] if row.neutral else False
    option = typer.Option(name, help=f"Needs {row.feature}.", rich_help_panel="Refused unless at the default")
    return flag(name.lstrip("-"), type(default), default, option)


@app.command()
@_with_unsupported_flags
@with_engine_flags
def llm_inference(
    engine_dir: Annotated[
        str, typer.Option("--engineDir", metavar="ID|DIR", help="Hugging Face id or folder.")
    ],
    input_file: Annotated[str, typer.Option("--inputFile", metavar="FILE", help="The requests.")],
    output_file: Annotated[str, typer.Option("--outputFile", metavar="FILE", help="Where the answers go.")],
    batch_size: Annotated[
        int | None,
        typer.Option("--batchSize", min=1, metavar="N", help="Requests at once. Overrides the file."),
    ] = None,
    max_generate_length: Annotated[
        int | None,
        typer.Option("--maxGenerateLength", min=1, metavar="N", help="Most new tokens. Overrides the file."),
    ] = None,
    warmup: Annotated[
        int, typer.Option(min=0, metavar="N", help="Times to run the first batch before profiling.")
    ] = 0,
    dump_output: Annotated[bool, typer.Option("--dumpOutput", help="Also print the answers.")] = False,
    dump_profile: Annotated[
        bool, typer.Option("--dumpProfile", help="Print timings and memory use.")
    ] = False,
    profile_file: Annotated[
        str | None, typer.Option("--profileOutputFile", metavar="FILE", help="Write them as JSON.")
    ] = None,
    resume: Resume = False,
    restart: Restart = False,
    debug: Debug = False,
    **flags: Any,
) -> int:
    """Answer a file of requests, with TensorRT Edge-LLM's flags and files."""
    for name, row in unsupported.FLAGS.items():
        unsupported.refuse_unless_neutral(name, flags.pop(name.lstrip("-")), row)

    from fleetwing.cli.file_run import FileRun, run_file

    return run_file(
        FileRun(
            input=input_file,
            output=output_file,
            profile_output=profile_file,
            model=engine_dir,
            engine=flags,
            resume=resume,
            restart=restart,
            print_answers=dump_output,
            print_speeds=dump_profile,
            print_stages=dump_profile,
            batch_size=batch_size,
            max_tokens=max_generate_length,
            batch_size_is_concurrency=True,
            warmups=warmup,
        )
    )


def main(args: Sequence[str] | None = None) -> int:
    return launch(app, "llm_inference", args)


if __name__ == "__main__":
    raise SystemExit(main())
