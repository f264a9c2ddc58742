"""LM Studio's folders: `PUBLISHER/MODEL/` holds GGUF files, or safetensors that were converted for MLX."""

from collections.abc import Iterator
from pathlib import Path

from fleetwing.sources.gguf import names
from fleetwing.sources.local.model import (
    PARTIAL,
    LocalModel,
    files_under,
    is_file,
    names_in,
    small_json,
    small_text,
)
from fleetwing.system import expand_home


def stores() -> list[Path]:
    """A file can point to another home than the present or the older one, and its settings to any folder."""
    pointed = (small_text(expand_home("~/.lmstudio-home-pointer")) or "").strip().strip('"')
    homes = [expand_home(home) for home in (pointed, "~/.lmstudio", "~/.cache/lm-studio") if home]
    chosen = (small_json(home / "settings.json").get("downloadsFolder") for home in homes)
    folders = [expand_home(folder) for folder in chosen if isinstance(folder, str)]
    return folders + [home / "models" for home in homes]


def models_in(store: Path) -> Iterator[LocalModel]:
    for publisher in names_in(store):
        for name in names_in(store / publisher) if not publisher.startswith(("models--", ".")) else ():
            yield from _folder(store, f"{publisher}/{name}")


def _folder(store: Path, repo: str) -> Iterator[LocalModel]:
    folder = store / repo
    files = files_under(folder)
    for first, quant in names.quant_names(names.model_names(files)).items():
        parts = [folder / part for part in names.part_names(first)]
        own = (*parts, *(folder / tower for tower in names.tower_names(files, first)))
        problem = None if all(map(is_file, parts)) else PARTIAL
        aliases = f"{folder.name}:{quant}", folder.name
        yield LocalModel(f"{repo}:{quant}", parts[0], "lmstudio", store, own, aliases, problem)
    rest = [name for name in files if not name.lower().endswith(".gguf")]
    is_partial = any(name.endswith(".part") for name in rest)
    # MLX's converter can move axes and shift norms under the same names, so none of these is safe to run.
    if is_partial or any(name.endswith(".safetensors") for name in rest):
        own, problem = tuple(folder / name for name in rest), PARTIAL if is_partial else "MLX format"
        end = "@partial" if is_partial else ""
        yield LocalModel(repo + end, folder, "lmstudio", store, own, (folder.name + end,), problem)
