"""The first things that a new user reads."""

import shlex

import pytest
import typer

from fleetwing.cli import llm_inference, main

PROGRAM = typer.main.get_command(main.app)
COMMANDS = {**PROGRAM.commands, "": PROGRAM, "llm_inference": typer.main.get_command(llm_inference.app)}


@pytest.fixture
def page(capsys, monkeypatch):
    def page(name):
        monkeypatch.setenv("COLUMNS", "80")
        is_own = name == "llm_inference"
        assert (llm_inference.main(["--help"]) if is_own else main.main([*name.split(), "--help"])) == 0
        return capsys.readouterr().out

    return page


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_with_every_word_whole(page, name):
    text = page(name)
    assert max(map(len, text.splitlines())) < 80
    joined, words = " ".join(text.split()), text.replace(",", " ").split()
    for parameter in COMMANDS[name].params:
        assert parameter.help and parameter.help in joined
        if parameter.param_type_name == "option":
            assert {*parameter.opts, *parameter.secondary_opts} <= set(words)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("chat", "--model --system --temperature --quantization --max-model-len"),
        ("serve", "--model --port --api-key --memory"),
        ("run", "--output --model --resume"),
    ],
)
def test_the_common_flags_come_first(page, name, flags):
    sections = [each for each in page(name).split("\n\n") if "\n  -" in each]
    assert sections[0].startswith("Common flags:") and len(sections[0].splitlines()) < 32
    assert set(flags.split()) <= set(sections[0].split()) and "--kv-dtype" not in sections[0]


def test_the_bare_command_shows_three_that_parse(fleetwing):
    ran = fleetwing()
    tried = [shlex.split(line)[1:] for line in ran.out.splitlines() if line.startswith("  fleetwing ")]
    assert ran.code == 0 and len(tried) == 3 and max(map(len, ran.out.splitlines())) < 80
    for name, *args in tried:
        COMMANDS[name].make_context(name, args)
