"""`llm_inference`, which stands in for the TensorRT Edge-LLM tool of that name."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fleetwing.cli import wording
from fleetwing.cli.flags import Debug, Overwrite, Restart, Resume, from_flags, with_engine_flags
from fleetwing.cli.help_pages import Command
from fleetwing.cli.launch import launch, log, new_app
from fleetwing.config import TREE_SETTINGS, EngineConfig
from fleetwing.errors import ConfigError

app = new_app()

# Those of release 0.4.0. They are tried first, so that no later flag makes an abbreviation ambiguous.
_FIRST_FLAGS = (
    *("--engineDir", "--multimodalEngineDir", "--inputFile", "--outputFile", "--profileOutputFile"),
    *("--batchSize", "--maxGenerateLength", "--warmup", "--dumpOutput", "--dumpProfile", "--debug", "--help"),
    *("--eagle", "--eagleDraftTopK", "--eagleDraftStep", "--eagleVerifyTreeSize"),
)


class _Command(Command):
    """A command whose long flags may be abbreviated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Spells out abbreviations, as `getopt_long` does."""
        takes_value = {
            flag: not getattr(each, "is_flag", False)
            for each in self.get_params(ctx)
            for flag in (*each.opts, *each.secondary_opts)
        }
        spelled, is_value = [], False
        for arg in args:
            flag, equals, value = arg.partition("=")
            if not is_value and flag.startswith("--") and flag != "--" and flag not in takes_value:
                meant = [each for each in _FIRST_FLAGS if each.startswith(flag)]
                meant = meant or [
                    each for each in takes_value if each.startswith(flag) and not each.islower()
                ]
                if len(meant) > 1:
                    ctx.fail(f"{flag} could be {' or '.join(meant)}")
                flag = meant[0] if meant else flag
            spelled.append(flag + equals + value)
            is_value = not is_value and not equals and takes_value.get(flag, False)
        return super().parse_args(ctx, spelled)


def _tree_flag(suffix: str, help: str) -> Any:
    return typer.Option(f"--eagle{suffix}", f"--spec{suffix}", min=1, metavar="N", help=help)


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
    wording.flag_of |= zip(TREE_SETTINGS, _FIRST_FLAGS[-3:], strict=True)
    return {
        "speculation": "eagle",
        "draft_model": draft or None,
        **dict(zip(TREE_SETTINGS, tree, strict=True)),
    }


@app.command(cls=_Command)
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
        bool, typer.Option("--eagle", "--specDecode", help="Draft with an EAGLE3 head.")
    ] = False,
    draft: Annotated[
        str,
        typer.Option("--draftCheckpointDir", metavar="ID|DIR", help="The head. Unset: draft/ in the model."),
    ] = "",
    top_k: Annotated[int, _tree_flag("DraftTopK", "Draft tokens at each place.")] = 10,
    steps: Annotated[int, _tree_flag("DraftStep", "Draft tokens in a row.")] = 6,
    tree_size: Annotated[int, _tree_flag("VerifyTreeSize", "Tokens verified at once.")] = 60,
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
        log.info("--multimodalEngineDir is not read: a vision tower is part of the model in --engineDir")
    flags |= _speculation(flags, eagle, draft, (top_k, steps, tree_size))

    from fleetwing.cli.file_run import FileRun, run_file

    config = EngineConfig.resolve(**flags)
    return run_file(from_flags(FileRun, context, model=engine_dir, config=config, is_drop_in=True))


def main(args: Sequence[str] | None = None) -> int:
    return launch(app, "llm_inference", args)


if __name__ == "__main__":
    raise SystemExit(main())
