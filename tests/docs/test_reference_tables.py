"""The tables of options, sampling fields and variables say what the code does, so neither can drift.

In a Default cell, a value is written as code. Words describe a default that is worked out at run time.
"""

import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from fleetwing import SamplingParams
from fleetwing.backends.split.runner import DEFAULT_TIMEOUT_SECONDS
from fleetwing.cli import main
from fleetwing.config import OPTIONS, TREE_SETTINGS, EngineConfig
from fleetwing.engine.engine import DEFAULT_DISK_BYTES
from fleetwing.sources.cache import DEFAULT_SIZE

ROOT = Path(__file__).parents[2]
# The options that are None until the code that reads them puts a constant in its place.
FALLBACKS = {
    "revision": "main",
    "speculation": "auto",
    "kv_disk_size": DEFAULT_DISK_BYTES,
    "cloud_device": EngineConfig().for_cloud().device,
    "cloud_timeout": DEFAULT_TIMEOUT_SECONDS,
    **{name: usual for name, (usual, _) in TREE_SETTINGS.items()},
}


def code_in(cell):
    return re.findall(r"`([^`]+)`", cell)


def table(page, heading):
    """The rows under a heading, by each name in their first cell. A row maps column titles to cells."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    section = text.partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    titles, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", section, re.M)
    )
    named = [(name, dict(zip(titles, row, strict=True))) for row in rows for name in code_in(row[0])]
    assert len(dict(named)) == len(named), "A name has two rows"
    return dict(named)


def stated_default(row):
    """The value in a row's Default cell, or None if that has only words."""
    values = code_in(row["Default"])
    assert len(values) <= 1 and not re.search(r"\d", re.sub(r"`.*`", "", row["Default"])), row
    return ast.literal_eval(values[0]) if values else None


def test_every_engine_option_is_listed_with_its_default():
    rows = table("options.md", "Options")
    values = {name: stated_default(row) for name, row in rows.items()}
    stated = {name: None if it is None else OPTIONS[name].kind.convert(it) for name, it in values.items()}
    assert stated == {name: option.default for name, option in OPTIONS.items()} | FALLBACKS


@pytest.mark.parametrize("command", ["run", "chat", "serve"])
def test_every_engine_option_is_listed_with_its_flag(command):
    parameters = typer.main.get_command(main.app).commands[command].params
    flags = {each.name: [*each.opts, *each.secondary_opts] for each in parameters}
    rows = table("options.md", "Options")
    stated = {name: [each.split()[0] for each in code_in(row["Flag"])] for name, row in rows.items()}
    assert stated == {name: flags.get(name, []) for name in OPTIONS}


def test_every_value_of_a_choice_is_listed():
    for name, row in table("options.md", "Options").items():
        if OPTIONS[name].kind.wanted.startswith("one of"):
            stated = set(re.findall(r'`"([\w-]+)"`', row["Default"] + row["Meaning"]))
            assert stated == set(OPTIONS[name].kind.metavar.split("|")), name


def test_every_sampling_field_is_listed_with_its_default():
    stated = {name: stated_default(row) for name, row in table("python-api.md", "SamplingParams").items()}
    assert stated == {each.name: each.default for each in fields(SamplingParams)}


def test_every_variable_of_our_own_is_listed():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    read = {name for text in sources for name in re.findall(r'\("(FLEETWING_\w+)"', text)}
    rows = table("options.md", "Environment variables")
    assert {name for name in rows if name.startswith("FLEETWING_")} == read
    assert code_in(rows["FLEETWING_CACHE_SIZE"]["Default"]) == [DEFAULT_SIZE]
