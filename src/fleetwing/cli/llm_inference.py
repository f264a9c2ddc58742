"""`llm_inference`, which stands in for the TensorRT Edge-LLM tool of that name."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fleetwing.cli import wording
from fleetwing.cli.edge_llm_flags import TREE_FLAGS, EdgeLlmCommand
from fleetwing.cli.flags import Debug, Overwrite, Restart, Resume, from_flags, with_engine_flags
from fleetwing.cli.launch import launch, log, new_app
from fleetwing.config import TREE_SETTINGS, EngineConfig
from fleetwing.errors import ConfigError
from fleetwing.params import MAX_OUTPUT_LOGPROBS
from fleetwing.system import expand_home

app = new_app()


def _tree_flag(suffix: str, help: str, *later: str) -> Any:
    return typer.Option(f"--eagle{suffix}", f"--spec{suffix}", *later, min=1, metavar="N", help=help)


def _speculation(flags: dict[str, Any], eagle: bool, draft: str, tree: tuple[int, ...]) -> dict[str, Any]:
    """The settings for these flags. Like Edge-LLM, it drafts only if asked, so profiles compare."""
    usual = tuple(default for default, _ in TREE_SETTINGS.values())
    own = [name for name in ("draft_model", *TREE_SETTINGS) if flags[name] is not None]
    if not eagle:
        if draft or tree != usual:
            log.warning("Nothing is drafted: --draftCheckpointDir and the --eagle... sizes need --eagle")
        return {"speculation": flags["speculation"] or ("auto" if own else "off")}
    if own or flags["speculation"]:
        raise ConfigError(
            f"--eagle has flags of its own, so drop --{[*own, 'speculation'][0].replace('_', '-')}"
        )
    wording.flag_of["draft_model"] = "--draftCheckpointDir"
    wording.flag_of |= zip(TREE_SETTINGS, TREE_FLAGS, strict=True)
    return {
        "speculation": "eagle" if draft else "auto",  # Which head the model has shows once it is fetched.
        "draft_model": draft or None,
        **dict(zip(TREE_SETTINGS, tree, strict=True)),
    }


def _note_tower(folder: str) -> None:
    from fleetwing.sources.edge_llm import exports_under

    note = "--multimodalEngineDir is not run: a vision tower is part of the model in --engineDir"
    towers = [each for each in exports_under(expand_home(folder)) if each.is_tower]
    log.info("%s", f"{note}. For that of {towers[0].folder}: {towers[0].advice()}" if towers else note)


def _engines_vocab_map(engine_dir: str, checkpoint_dir: str, given: object) -> object:
    """The vocabulary map to run a checkpoint with, in place of the engine that takes its weights from it."""
    from fleetwing.sources.edge_llm import exports_under

    folder, checkpoint = expand_home(engine_dir), expand_home(checkpoint_dir)
    if folder.resolve() == checkpoint.resolve():
        return given
    engines = [each for each in exports_under(folder) if not (each.is_draft or each.is_tower)]
    if not engines:
        raise ConfigError(
            f"{engine_dir} is no engine, so drop --checkpointDir and pass the model as --engineDir"
        )
    if not (engine := next((each for each in engines if each.fits(checkpoint)), None)):
        raise ConfigError(f"{checkpoint_dir} is no checkpoint with the sizes of the engine in {engine_dir}")
    log.info("Running %s in place of the engine in %s", checkpoint_dir, engine_dir)
    return given or engine.vocab_map


@app.command(cls=EdgeLlmCommand)
@with_engine_flags
def llm_inference(
    context: typer.Context,
    engine_dir: Annotated[
        str, typer.Option("--engineDir", metavar="ID|PATH", help="Hugging Face id, folder or GGUF file.")
    ],
    input: Annotated[str, typer.Option("--inputFile", metavar="FILE", help="The requests.")],
    output: Annotated[str, typer.Option("--outputFile", metavar="FILE", help="Where the answers go.")],
    batch_size: Annotated[
        int | None,
        typer.Option("--batchSize", min=1, metavar="N", help="Requests at once. Overrides the file."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option("--maxGenerateLength", min=1, metavar="N", help="Most new tokens. Overrides the file."),
    ] = None,
    num_logprobs: Annotated[
        int | None,
        typer.Option(
            "--numLogprobs",
            min=0,
            max=MAX_OUTPUT_LOGPROBS,
            metavar="N",
            help="Likeliest tokens to list at each place. Overrides the file.",
        ),
    ] = None,
    reuses_context: Annotated[
        bool, typer.Option("--enableContextReuse", help="Reuse every prefix that requests share.")
    ] = False,
    jump_forward: Annotated[
        bool,
        typer.Option("--jumpForward", help="Always on: tokens that a constraint forces are not sampled."),
    ] = False,
    checkpoint_dir: Annotated[
        str,
        typer.Option(
            "--checkpointDir",
            metavar="DIR",
            help="The model to run, if --engineDir is an engine built from it.",
        ),
    ] = "",
    warmups: Annotated[
        int,
        typer.Option("--warmup", min=0, metavar="N", help="Times to run the first batch before profiling."),
    ] = 0,
    print_answers: Annotated[bool, typer.Option("--dumpOutput", help="Also print the answers.")] = False,
    print_speeds: Annotated[
        bool, typer.Option("--dumpProfile", help="Print timings and memory use.")
    ] = False,
    profile_output: Annotated[
        str | None, typer.Option("--profileOutputFile", metavar="FILE", help="Write them as JSON.")
    ] = None,
    eagle: Annotated[
        bool, typer.Option("--eagle", "--specDecode", help="Draft with an EAGLE3 or MTP head.")
    ] = False,
    draft: Annotated[
        str,
        typer.Option("--draftCheckpointDir", metavar="ID|DIR", help="The head. Unset: the model's own."),
    ] = "",
    top_k: Annotated[int, _tree_flag("DraftTopK", "Draft tokens at each place.")] = 10,
    steps: Annotated[int, _tree_flag("DraftStep", "Draft tokens in a row.", "--specProposalTokens")] = 6,
    tree_size: Annotated[
        int,
        _tree_flag("VerifyTreeSize", "Tokens verified at once.", "--specVerifySize", "--specVerifyTokens"),
    ] = 60,
    vision_dir: Annotated[
        str,
        typer.Option(
            "--multimodalEngineDir", metavar="DIR", help="Not needed: --engineDir has the vision tower."
        ),
    ] = "",
    resume: Resume = False,
    restart: Restart = False,
    overwrite: Overwrite = False,
    debug: Debug = False,
    **flags: Any,
) -> int:
    """Answer a file of requests, with TensorRT Edge-LLM's flags and files."""
    wording.flag_of["model"] = "--engineDir"
    if vision_dir:
        _note_tower(vision_dir)
    if jump_forward:
        log.info("--jumpForward is not needed: tokens that a constraint forces are never sampled")
    if checkpoint_dir:
        flags["vocab_map"] = _engines_vocab_map(engine_dir, checkpoint_dir, flags["vocab_map"])
    if reuses_context and not flags["prefix_caching"]:
        raise ConfigError("--enableContextReuse needs the prefix cache, so drop --no-prefix-caching")
    flags |= _speculation(flags, eagle, draft, (top_k, steps, tree_size))

    from fleetwing.cli.file_run import FileRun, run_file

    config = EngineConfig.resolve(**flags)
    model, uses_own_head = checkpoint_dir or engine_dir, eagle and not draft
    return run_file(
        from_flags(FileRun, context, model=model, config=config, is_drop_in=True, uses_own_head=uses_own_head)
    )


def main(args: Sequence[str] | None = None) -> int:
    return launch(app, "llm_inference", args)


if __name__ == "__main__":
    raise SystemExit(main())
