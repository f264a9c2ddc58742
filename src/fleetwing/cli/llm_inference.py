"""`llm_inference`, which stands in for the TensorRT Edge-LLM tool of that name."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fleetwing.cli import wording
from fleetwing.cli.flags import Debug, Restart, Resume, with_engine_flags
from fleetwing.cli.launch import launch, log, new_app
from fleetwing.errors import ConfigError
from fleetwing.speculation.options import TREE_SETTINGS

app = new_app()


def _tree_flag(suffix: str, keyword: str, help: str, least: int = 1) -> Any:
    _, most = TREE_SETTINGS[keyword]
    return typer.Option(f"--eagle{suffix}", f"--spec{suffix}", min=least, max=most, metavar="N", help=help)


def _speculation(flags: dict[str, Any], eagle: bool, draft: str, tree: tuple[int, ...]) -> dict[str, Any]:
    """Like that tool, it speculates only when asked to, so that profiles compare."""
    usual = tuple(default for default, _ in TREE_SETTINGS.values())
    own = [name for name in ("draft_model", *TREE_SETTINGS) if flags[name] is not None]
    if not eagle:
        if draft or tree != usual:
            raise ConfigError("--draftCheckpointDir and the --eagle... sizes need --eagle")
        return {"speculation": flags["speculation"] or ("auto" if own else "off")}
    if own or flags["speculation"]:
        raise ConfigError(
            f"--eagle has flags of its own, so drop --{[*own, 'speculation'][0].replace('_', '-')}"
        )
    wording.flag_of["draft_model"] = "--draftCheckpointDir"
    return {
        "speculation": "eagle",
        "draft_model": draft or None,
        **dict(zip(TREE_SETTINGS, tree, strict=True)),
    }


@app.command()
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
    eagle: Annotated[
        bool, typer.Option("--eagle", "--specDecode", help="Draft with an EAGLE3 head.")
    ] = False,
    draft: Annotated[
        str,
        typer.Option("--draftCheckpointDir", metavar="ID|DIR", help="The head. Unset: draft/ in the model."),
    ] = "",
    top_k: Annotated[int, _tree_flag("DraftTopK", "draft_top_k", "Guesses at each place.")] = 10,
    steps: Annotated[int, _tree_flag("DraftStep", "draft_steps", "Guesses in a row.")] = 6,
    tree_size: Annotated[
        int, _tree_flag("VerifyTreeSize", "draft_tree_size", "Tokens verified at once.", least=2)
    ] = 60,
    vision_dir: Annotated[
        str,
        typer.Option(
            "--multimodalEngineDir", metavar="DIR", help="Not needed: --engineDir has the vision tower."
        ),
    ] = "",
    resume: Resume = False,
    restart: Restart = False,
    debug: Debug = False,
    **flags: Any,
) -> int:
    """Answer a file of requests, with TensorRT Edge-LLM's flags and files."""
    wording.flag_of["model"] = "--engineDir"
    if vision_dir:
        log.info("--multimodalEngineDir is not read: a vision tower is part of the model in --engineDir")
    flags |= _speculation(flags, eagle, draft, (top_k, steps, tree_size))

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
