"""GGUF models on the hub: which files of a repository `REPO:QUANT` means, and their download.

Each file's header is read from the hub first, so a model that we cannot run costs only a few megabytes. What
a name came to is noted beside the snapshot, as only the hub knows what else it might have meant.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from fleetwing.errors import ModelError
from fleetwing.sources import hub
from fleetwing.sources.base import ModelSource
from fleetwing.sources.config import read_json
from fleetwing.sources.gguf import names
from fleetwing.sources.gguf.header import GGUFHeader, parse_header, read_header
from fleetwing.sources.gguf.source import GGUFSource, open_in

_NOTE_VERSION = 1


class QuantFiles:
    """The `hub.Selection` of one quant, or of the default one. `source` is the model, once it can run."""

    def __init__(
        self, repo: str, quant: str | None, is_draft: bool, check: Callable[[ModelSource], object] | None
    ) -> None:
        self._repo, self._quant, self._is_draft, self._check = repo, quant, is_draft, check
        self.source: GGUFSource | None = None

    def can_run(self, snapshot: Path) -> bool:
        """Another tool may have fetched the quant, and then there is no note."""
        local = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        if noted := self._noted(snapshot):
            found, files = noted[:1], set(noted)
        else:
            found = names.named(names.model_names(local), self._quant) if self._quant else []
            files = local
        if len(found) == 1 and files | set(names.part_names(found[0])) <= local:
            self.source = open_in(snapshot, found[0], files, self._is_draft)
        return self.source is not None

    def optional_files(self, snapshot: Path) -> list[str]:
        assert self.source is not None
        return ["mmproj file"] if self.source.lacks_tower and not self._noted(snapshot) else []

    def download(self, repo: hub.Repository) -> None:
        def read(name: str) -> GGUFHeader:
            if (path := repo.snapshot / name).is_file():
                return read_header(path)
            with repo.open(name) as stream:
                return parse_header(stream, stream.size, path)

        name = names.choose_model(self._repo, repo.files, self._quant)
        remote = GGUFSource(repo.snapshot, name, repo.files, read, self._is_draft)
        if self._check:
            self._check(remote)
        wanted = [path.relative_to(repo.snapshot).as_posix() for path in remote.weight_files()]
        repo.begin_download(absent=())
        repo.fetch(*wanted)
        self.source = open_in(repo.snapshot, name, wanted, self._is_draft)
        (note := self._note(repo.snapshot)).parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({"version": _NOTE_VERSION, "files": wanted}))

    def _note(self, snapshot: Path) -> Path:
        name = f"{'draft' if self._is_draft else 'model'}-{quote((self._quant or '').lower(), safe='')}.json"
        return snapshot.parents[1] / ".quants" / snapshot.name / name

    def _noted(self, snapshot: Path) -> list[str]:
        """A note that is torn, or another release's, only costs a look at the hub."""
        with suppress(ModelError):
            if (note := read_json(self._note(snapshot))).get("version") == _NOTE_VERSION:
                return list(note["files"])
        return []
