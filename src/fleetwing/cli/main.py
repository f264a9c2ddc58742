"""The `fleetwing` command."""

from collections.abc import Sequence
from typing import Annotated

import typer

from fleetwing.cli.bench import bench
from fleetwing.cli.chat import chat
from fleetwing.cli.evaluate import evaluate
from fleetwing.cli.fit import fit
from fleetwing.cli.help_pages import Command
from fleetwing.cli.launch import launch, new_app
from fleetwing.cli.list_models import list_models
from fleetwing.cli.pull import pull
from fleetwing.cli.reduce_vocab import reduce_vocab
from fleetwing.cli.remove import remove
from fleetwing.cli.run import run
from fleetwing.cli.serve import serve
from fleetwing.cli.train_draft import train_draft

_WELCOME = """\
Fleetwing runs language models on the machine you already have. Try:

  fleetwing chat "Why is the sky blue?"
      Asks a small model, which is downloaded once (0.7 GiB).

  fleetwing fit HuggingFaceTB/SmolLM2-1.7B-Instruct
      Says whether a model runs here and how fast, before you download it.

  fleetwing serve
      Serves a chat page and an API for agents at http://127.0.0.1:8000.

'fleetwing --help' lists all the commands."""

app = new_app()
app.command()(chat)
app.command()(serve)
app.command("list")(list_models)
app.command()(pull)
app.command("rm")(remove)
app.command()(run)
app.command()(fit)
app.command()(bench)
app.command("eval")(evaluate)
app.command()(reduce_vocab)
app.command()(train_draft)
for _each in app.registered_commands:
    _each.cls = Command


def _print_version(wanted: bool) -> None:
    if wanted:
        from fleetwing import __version__

        print(f"fleetwing {__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _fleetwing(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Runs language models on the machine you already have."""
    if context.invoked_subcommand is None:
        print(_WELCOME)


def main(args: Sequence[str] | None = None) -> int:
    return launch(app, "fleetwing", args)
