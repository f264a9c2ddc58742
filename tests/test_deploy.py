"""The commands of the Dockerfile and of the systemd unit, with neither Docker nor systemd."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from fleetwing.cli import main

ROOT = Path(__file__).parents[1]
DOCKERFILE, UNIT = ((ROOT / name).read_text() for name in ("Dockerfile", "deploy/fleetwing.service"))

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


def parsed(command, *arguments):
    return typer.main.get_command(main.app).commands[command].make_context(command, [*arguments]).params


@pytest.fixture
def enter(tmp_path):
    """Runs the image's entry point, with a `fleetwing` that prints its arguments."""
    (program := tmp_path / "fleetwing").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    program.chmod(0o755)
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    return lambda *words, **env: subprocess.run(
        [*entry, *words], env=path | env, capture_output=True, text=True
    )


def test_the_image_serves_on_the_port_that_it_exposes_and_checks(enter):
    flags = parsed(*enter("my model", "--threads", "2", FLEETWING_API_KEY="key").stdout.splitlines())
    assert (flags["host"], [*flags["models"]], flags["threads"]) == ("0.0.0.0", ["my model"], 2)
    assert f"\nEXPOSE {flags['port']}\n" in DOCKERFILE and f"127.0.0.1:{flags['port']}/health" in DOCKERFILE


@pytest.mark.parametrize("environment", [{}, {"FLEETWING_API_KEY": ""}])
def test_the_image_does_not_serve_without_a_key(enter, environment):
    done = enter(**environment)
    assert done.returncode and not done.stdout and "FLEETWING_API_KEY" in done.stderr


def test_the_unit_serves_this_machine_alone_and_waits_for_open_requests():
    settings = dict(re.findall(r"^(\w+)=(.*)", UNIT, re.MULTILINE))
    program, *words = settings["ExecStart"].replace("$FLEETWING_ARGS", "").split()
    flags = parsed(*words)
    assert Path(program).name == "fleetwing" and flags["host"] == "127.0.0.1"
    assert flags["drain_seconds"] < int(settings["TimeoutStopSec"])
