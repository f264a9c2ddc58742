"""Where the adapter that each request names is, by its file and by the command line."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from fleetwing.batch.jobs import Job, Rejected
from fleetwing.system import expand_home


def resolve_path(typed: str, request_file: Path) -> Path:
    """From the working directory, else from the file's folder. One that is in neither comes back as typed."""
    as_typed = expand_home(typed)
    from_windows = Path(PureWindowsPath(typed).as_posix())
    places = (base / path for path in (as_typed, from_windows) for base in (Path(), request_file.parent))
    return next(filter(os.path.exists, places), as_typed)


def bind_adapter(job: Job, from_flags: Mapping[str, Path]) -> Job | Rejected:
    """As with any setting, a flag wins over the file."""
    name = job.params.adapter
    if name is None:
        return job
    path = from_flags.get(name, job.adapter_path)
    if path is None:
        return Rejected(
            f"no adapter is named {name[:64]!r}; pass --adapters NAME=PATH, or list it in an Edge-LLM "
            "file's available_lora_weights"
        )
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises on some texts that are no path
        return Rejected(f"adapter {name[:64]!r}: there is nothing at {str(path)[:200]!r}; check the path")
    return replace(job, adapter_path=path)
