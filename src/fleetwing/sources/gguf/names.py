"""What the names of GGUF files say: which model and quant each is, its parts, and which are towers.

Names are relative to a folder or a repository, with `/` between their parts.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from fleetwing.errors import ModelError

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # llama.cpp's, in this order
_TOWER_QUANTS = ("f16", "bf16", "f32", "q8_0")  # in the order that we prefer them

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?))(?=[-._]|$)",
    re.I,
)
_SIDECAR = re.compile(r"(?i:mmproj)|^imatrix|imatrix\.gguf$|^(mtp|eagle3|dflash)-")
_MOST_LISTED = 30


def part_names(name: str) -> list[str]:
    """All the parts of the split file that this is a part of, or else only itself."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [
        f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, max(int(match[3]), 1) + 1)
    ]


def model_names(names: Collection[str]) -> list[str]:
    """The files that may each be a whole model, or its first part."""
    models = (name for name in names if _is_gguf(name) and not _SIDECAR.search(PurePosixPath(name).name))
    firsts = {_PART.sub(r"\1-00001-of-\3\4", name) for name in models}
    # A quant may be published both whole and split.
    return sorted(
        name for name in firsts if not _PART.fullmatch(name) or _PART.sub(r"\1\4", name) not in firsts
    )


def choose_model(place: str, names: Collection[str], quant: str | None) -> str:
    """The first file of the model that `place:quant` means. `quant` may also be a file's name."""
    models = model_names(names)
    if quant is not None:
        found = [quant] if quant in names and _is_gguf(quant) else _matching(models, quant)
    elif _is_one_model([name for name in models if model_name(name) != "ggml"]):  # an old converter's default
        found = next(filter(None, (_matching(models, default) for default in DEFAULT_QUANTS)), models)
    else:
        found = models
    if len(found) == 1:
        return found[0]
    if not models:
        raise ModelError(f"{place} has no GGUF model, so it has no quant {quant}")
    offered = found or models
    choices = labels(offered)
    listed = ", ".join(map(ascii, choices[:_MOST_LISTED])).replace("'", "") + ", ..." * (
        len(choices) > _MOST_LISTED
    )
    problem = "has several GGUF files that could be meant" if found else f"has no quant {quant}"
    raise ModelError(f"{place} {problem}. Write {place}:NAME, with one of: {listed}")


def quant_names(models: Collection[str]) -> dict[str, str]:
    """What to write after the colon for each of these models: its quant, or its file if that is unclear."""
    quants = {name: _label(name)[1] for name in models}
    return {name: own if own and len(named(models, own)) == 1 else name for name, own in quants.items()}


def stem(name: str) -> str:
    """A file's name without its folder, its part's number and its ending."""
    return _PART.sub(r"\1\4", PurePosixPath(name).name)[: -len(".gguf")]


def labels(models: list[str]) -> list[str]:
    """What to write after a colon for each model: its quant if that tells them apart, or else its name."""
    quants = [_label(name)[1] for name in models]
    are_distinct = all(quants) and len({each.lower() for each in quants}) == len(quants)
    return quants if are_distinct and _is_one_model(models) else models


def named(models: Collection[str], quant: str) -> list[str]:
    """The models with just this quant, or this name."""
    return [name for name in models if quant.lower() in (name.lower(), _label(name)[1].lower())]


def _matching(models: Collection[str], quant: str) -> list[str]:
    """Q4_K_M also means Unsloth's UD-Q4_K_M, if there is no other. And a file's name needs no folder."""
    in_folders = [name for name in models if name.lower().endswith(f"/{quant.lower()}")]
    return named(models, quant) or named(models, f"UD-{quant}") or in_folders


def tower_names(names: Collection[str], model: str) -> list[str]:
    """The towers in a model's folder or at the top, in the order that we prefer them."""

    def rank(name: str) -> tuple[int, str]:
        quant = _label(name)[1].lower()
        return _TOWER_QUANTS.index(quant) if quant in _TOWER_QUANTS else len(_TOWER_QUANTS), name

    folders = PurePosixPath(model).parent, PurePosixPath()
    paths = {name: PurePosixPath(name) for name in names if _is_gguf(name)}
    towers = (
        name for name, path in paths.items() if "mmproj" in path.name.lower() and path.parent in folders
    )
    return sorted(towers, key=rank)


def model_name(name: str) -> str:
    """The model that a file is named after, in a form that serves to compare. A tower's may be empty."""
    return re.sub(r"[\W_]|mmproj|model", "", _label(name)[0])


def _is_one_model(names: Collection[str]) -> bool:
    return len({_label(name)[0] for name in names}) == 1


def _is_gguf(name: str) -> bool:
    """macOS leaves a hidden file of the same ending beside each one on a foreign disk."""
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")


def _label(name: str) -> tuple[str, str]:
    """A file's model, in small letters, and its quant."""
    stem = _PART.sub(r"\1\4", PurePosixPath(name).name)[: -len(".gguf")]
    stem = re.sub(r"[-._]mmproj$", "", stem)
    if not (matches := list(_QUANT.finditer(stem))):
        return stem.lower(), ""
    return (stem[: matches[-1].start()] + stem[matches[-1].end() :]).lower(), matches[-1][1]
