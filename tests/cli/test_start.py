"""A start that the system or the user cuts short ends in one line that says what to do."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

SCRIPTS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["scripts"]
PRELUDE = """
import os, pwd, resource, runpy, signal, sys

def on_import(module, act):
    sys.addaudithook(lambda event, args: event == "import" and args[0] == module and act())

def limit(kind, value):
    resource.setrlimit(getattr(resource, kind), (value, value))

def without_home():
    for name in ("HOME", "FLEETWING_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
        os.environ.pop(name, None)
    pwd.getpwuid = {}.__getitem__
"""


@pytest.fixture(params=["fleetwing", "llm_inference"])
def start(request, write_requests, tiny_folder):
    """Runs `setup` in a new process, and then the command as its script does."""

    def start(setup, model=tiny_folder, *flags, shell=":"):
        write_requests("Hi")
        if request.param == "fleetwing":
            code = "runpy.run_module('fleetwing', run_name='__main__')"
            files = ["run", "in.json", "-o", "out.json", "-m", model]
        else:
            code = "from {} import {} as main; sys.exit(main())".format(*SCRIPTS[request.param].split(":"))
            files = ["--inputFile", "in.json", "--outputFile", "out.json", "--engineDir", model]
        python = [sys.executable, "-c", f"{PRELUDE}\n{setup}\n{code}"]
        command = ["sh", "-c", f'{shell}; exec "$@"', "sh", *python, *files, "--quantization=none", *flags]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stderr.splitlines()

    return start


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_in_the_first_moment(start, module):
    code, lines = start(f"on_import({module!r}, lambda: signal.raise_signal(signal.SIGINT))")
    assert (code, lines) == (130, ["Stopped by Ctrl-C. Run the same command to start again"])


def test_without_a_home_a_folder_runs_uncached(start):
    code, lines = start("without_home()")
    [warning] = [line for line in lines if line.startswith("warning")]
    assert code == 0 and "no home folder" in warning and "FLEETWING_CACHE" in warning


def test_without_a_home_nothing_is_downloaded(start):
    code, [line] = start("without_home()", "acme/tiny")
    assert code == 1 and "no home folder" in line and "HF_HOME" in line and not Path("~").exists()


def test_too_little_address_space_to_begin(start):
    code, [line] = start("", shell="ulimit -v 100000")
    assert code == 1 and "raise ulimit -v" in line


@pytest.mark.parametrize("start", ["fleetwing"], indirect=True)
def test_the_kv_cache_shrinks_to_the_address_space(start, tiny_folder, tmp_path):
    (folder := tmp_path / "long").mkdir()
    for file in tiny_folder.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 10**7}
    (folder / "config.json").write_text(json.dumps(config))
    assert start("", folder, "--threads=1", shell="ulimit -v 1500000")[0] == 0
    code, lines = start("", folder, "--threads=1", "--max-model-len=10000000", shell="ulimit -v 1500000")
    assert code == 1 and "ulimit -v" in lines[-1]


@pytest.mark.parametrize("start", ["fleetwing"], indirect=True)
@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("on_import('numpy', lambda: limit('RLIMIT_AS', 1 << 20))", "raise ulimit -v"),
        ("on_import('typer', lambda: limit('RLIMIT_NOFILE', 3))", "raise ulimit -n"),
        ("on_import('numpy', lambda: limit('RLIMIT_NOFILE', 3))", "raise ulimit -n"),
        # Root may start any number of threads, but none with a stack that exceeds the address space.
        ("import threading; threading.stack_size(1 << 60)", "refused a new thread"),
    ],
)
def test_a_limit_that_is_reached_later_is_named(start, setup, advice):
    code, lines = start(setup)
    assert code == 1 and advice in lines[-1]
