"""`fleetwing pull`"""

import shlex
from typing import Annotated

import typer

from fleetwing.cli.display import short_size
from fleetwing.cli.flags import Debug
from fleetwing.cli.launch import log
from fleetwing.errors import ConfigError, ModelError


def pull(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Hugging Face ids, each with or without :QUANT.")
    ],
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch, tag or commit. Unset: main.")
    ] = None,
    debug: Debug = False,
) -> int:
    """Download models, or their newest revisions."""
    from fleetwing.sources.local.model import printable

    if revision is not None and len(models) > 1:
        raise ConfigError("revision belongs to one model, so pull them one at a time")
    commands = []
    for name in models:
        try:
            commands.append(_pull(name, revision))
        except ModelError as error:  # The others may still work.
            log.error("%s", printable(error if len(models) == 1 else f"{name}: {error}"))
    if commands:
        print("Next:", *(f"  {printable(command)}" for command in commands), sep="\n")
    return int(len(commands) < len(models))


def _pull(name: str, revision: str | None) -> str:
    """Gives the command to try next."""
    from functools import partial

    from fleetwing.models import trace_model
    from fleetwing.models.support import check_support
    from fleetwing.sources import hub, open_source
    from fleetwing.sources.local import local_models
    from fleetwing.sources.local.model import disk_size, printable

    before = local_models()
    is_checked = True
    try:
        source = open_source(name, revision, check=partial(trace_model, from_config=True), refresh=True)
    except hub.StaleError as error:
        log.warning("The hub could not be asked for a newer revision: %s", error)
        source, is_checked = open_source(name, revision), False
    support = check_support(source)
    if support.error:
        raise ModelError(support.error)

    after = local_models()
    found = [model for model in after if model.path == source.path.absolute()]
    model = next((each for each in found if name in each.aliases), found[0] if found else None)
    name = model.name if model else name
    if not (model and model.hub and model.origin == "huggingface"):
        print(f"{printable(name)} is on this machine already, and is used where it lies.")
    elif any((each.files, each.problem) == (model.files, None) for each in before):
        print(f"{name} is already here{', and up to date' * is_checked} ({short_size(model.size)}).")
    else:
        had = [file for each in before if not each.problem for file in each.files]
        added = short_size(disk_size([*had, *model.files]) - disk_size(had))
        mains = {each.path for each in before if each.hub and each.hub.is_main and not each.problem}
        older = [each for each in after if each.path in mains and each.hub and not each.hub.is_main]
        is_update = any(each.hub and each.hub.quant == model.hub.quant for each in older)
        print(f"Pulled {'a newer revision of ' * is_update}{name} ({added}).")
        for each in older:
            print(f"The earlier revision stays as {each.name}, which `fleetwing rm` can remove.")
    command = "chat" if support.uses[0] == "chat" else "serve"
    return f"fleetwing {command} --model {shlex.quote(name)}"
