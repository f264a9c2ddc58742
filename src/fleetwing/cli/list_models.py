"""`fleetwing list`"""

import textwrap
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from fleetwing.cli.display import JsonReport, console_beside, short_size
from fleetwing.cli.flags import Debug, JsonPath, Overwrite
from fleetwing.cli.launch import log

_FORMAT, _VERSION = "fleetwing-list", 1
_WIDTH = 80
_NAME_WIDTH = 42  # A longer name has a line to itself, as a cut one could not be typed.

Json = dict[str, Any]


def list_models(json_path: JsonPath = None, overwrite: Overwrite = False, debug: Debug = False) -> int:
    """List the models on this machine, and the disk that they take."""
    from fleetwing.sources.local import unreadable_stores
    from fleetwing.sources.local.model import printable

    output = None if json_path is None else JsonReport(json_path, _FORMAT, _VERSION, overwrite)
    for store in unreadable_stores():
        log.warning("This user may not read %s, so its models are left out", printable(store))
    report = _gather()
    print("\n".join(_lines(report)), file=console_beside(output))
    if output:
        output.save(report)
    return 0


def _gather() -> Json:
    from fleetwing.cli.inventory import Inventory, size_of
    from fleetwing.models.support import local_support
    from fleetwing.sources.local.model import disk_size

    inventory, models = Inventory(), []
    for model in inventory.models:
        support = local_support(model)
        models.append(
            {"name": model.name, "origin": model.origin, "store": str(model.store), "path": str(model.path)}
            | {"size": model.size, "cache_size": size_of(inventory.caches_of(model))}
            | {"uses": list(support.uses), "reason": support.reason, "error": support.error}
        )
    own = inventory.own_models()
    return {
        "models": models,
        "own_models": [{"path": str(path), "cache_size": size_of(own[path])} for path in own],
        "orphans": [{"path": str(entry.path), "cache_size": entry.size} for entry in inventory.orphans()],
        "total_size": disk_size(file for model in inventory.models for file in model.files),
        "total_cache_size": size_of(inventory.entries),
    }


def _lines(report: Json) -> list[str]:
    from fleetwing import system
    from fleetwing.config import DEFAULT_MODEL
    from fleetwing.sources.local.model import OWNERS

    models, own = report["models"], report["own_models"]
    names = [model["name"] for model in models] + [_shown(each["path"]) for each in own]
    width = min(max(map(len, ["NAME", *names])), _NAME_WIDTH) + 2

    def row(name: str, size: int | None, caches: int, runs: str = "") -> list[str]:
        figures = f"{short_size(size) if size else '-':>10}{short_size(caches) if caches else '-':>10}  "
        alone = [f"  {name}"] if len(name) + 2 > width or not name.isascii() else []
        start = ("" if alone else f"  {name}").ljust(width) + figures
        if len(start + runs) <= _WIDTH:
            return [*alone, (start + runs).rstrip()]
        first, _, rest = runs.partition(" ")
        return [*alone, start + first, *textwrap.wrap(rest, _WIDTH, initial_indent=" " * 6)]

    lines = [f"{'NAME':<{width}}{'SIZE':>10}{'CACHES':>10}  RUNS"] if names else []
    for (origin, store), group in groupby(models, lambda model: (model["origin"], model["store"])):
        lines += ["", f"{OWNERS[origin]}, in {_shown(store)}"]
        for model in group:
            runs = ", ".join(model["uses"]) or f"no: {model['reason']}"
            lines += row(model["name"], model["size"], model["cache_size"], runs)
    if own:
        lines += ["", "Your own folders and files"]
        lines += [line for each in own for line in row(_shown(each["path"]), None, each["cache_size"])]
    if names:
        count = f"{len(models)} model{' takes' if len(models) == 1 else 's take'}"
        lines += ["", f"{count} {short_size(report['total_size'])}."]
    else:
        lines += ["There are no models here yet. To get one:", f"  fleetwing pull {DEFAULT_MODEL}"]
    if total := report["total_cache_size"]:
        with suppress(OSError):
            lines.append(f"Our caches take {short_size(total)}, in {_shown(str(system.cache_folder()))}")
    if orphans := sum(each["cache_size"] for each in report["orphans"]):
        lines.append(
            f"{short_size(orphans)} of them is for no known model. To free it: fleetwing rm --orphans"
        )
    return lines


def _shown(path: str) -> str:
    from fleetwing.sources.local.model import printable

    with suppress(RuntimeError, ValueError):
        path = str("~" / Path(path).relative_to(Path.home()))
    return printable(path)
