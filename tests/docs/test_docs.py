"""Every example and link in the README and docs/. A new block runs unless `CANNOT_RUN` says why not."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
from support.pictures import sign
from support.random_adapters import save_small_adapter
from support.random_embedders import save_embedder, save_reranker
from support.random_models import save_random_llama
from support.random_vision_models import save_random_smolvlm
from support.stores import put, tiny_gguf

import fleetwing
from benchmarks.__main__ import parse as parse_benchmark
from fleetwing.cli import llm_inference, main
from fleetwing.server.config_file import read_config_file

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"

# These are checked without being run: flags parse, files and targets exist, and Python compiles.
CANNOT_RUN = {
    r"--[a-z-]*replicas|ray.address": "needs a cluster",
    r"--device cuda|^pytest -m gpu": "needs a GPU",
    r"^python -m benchmarks|^fleetwing bench|wikitext|made-up\.jsonl": "is a benchmark, or prepares one",
    r"^fleetwing train-draft|--draft-model head": "trains for minutes, or needs what that makes",
    r"^pip install|^make ": "installs packages",
    r"serve .*(--all-models|--config)": "needs the reader's own models",
    r"-GGUF:": "downloads a large model",
    r"^lm_eval ": "needs another project's program",
}
PROGRAMS = {"fleetwing": main.main, "llm_inference": llm_inference.main}
COMMANDS = typer.main.get_command(main.app).commands
PROSE = " ".join(f"{word} and" for word in ("rivers", "hills", "towns", "roads") * 20)


class Block(NamedTuple):
    place: str
    language: str
    code: str


BLOCKS = [
    Block(f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}", *found.groups())
    for page in PAGES
    for text in [page.read_text(encoding="utf-8")]
    for found in FENCE.finditer(text)
]


def blocks(language):
    return pytest.mark.parametrize(
        "block", [each for each in BLOCKS if each.language == language], ids=lambda each: each.place
    )


def can_run(code):
    return not any(re.search(pattern, code) for pattern in CANNOT_RUN)


@pytest.fixture(scope="module")
def belongings(tmp_path_factory, smol_folder):
    """What the examples take a reader to have. A folder wins over a hub id, so tiny models stand in."""
    home = tmp_path_factory.mktemp("reader")
    for size in ("135M", "360M", "1.7B"):
        save_random_llama(
            home / SMOL.format(size),
            tokenizer_from=smol_folder,
            vocab_size=49152,
            max_position_embeddings=512,
        )
    save_embedder(home / EMBEDDER)
    save_reranker(home / RERANKER)
    save_random_smolvlm(home / "HuggingFaceTB/SmolVLM-256M-Instruct")
    shutil.copytree(ROOT / "examples", home / "examples")
    (home / "adapters").mkdir()
    for seed, name in enumerate(("sql", "poems")):
        save_small_adapter(home / "adapters" / name, seed)
    sign("12.50").save(home / "receipt.jpg")
    for name in ("my-text.txt", "notes.txt"):
        (home / name).write_text(PROSE * 4)
    put(home / "notes/wifi.md", "The wifi password is sesame.")
    put(home / "model.gguf", tiny_gguf(home / "tiny.gguf"))
    return home


@pytest.fixture
def home(belongings, monkeypatch):
    monkeypatch.chdir(belongings)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return belongings


@contextmanager
def serving(command):
    """Gives the address. Port 8000 may be someone else's."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[1] for line in server.stderr if (found := re.search(r"Serving .*:(\d+)", line)))
        finally:
            server.terminate()
            server.communicate(timeout=60)
    assert server.returncode == 0


def check_without_running(words):
    match words:
        case ["fleetwing", command, *arguments]:
            COMMANDS[command].make_context(command, arguments)
        case ["python", "-m", "benchmarks", *arguments]:
            parse_benchmark(arguments[: arguments.index(">")] if ">" in arguments else arguments)
        case ["pip", "install", project, *_]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert project in (".", *(f".[{extra}]" for extra in extras)), "Fleetwing is not on PyPI"
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pytest", "-m", "gpu", *folders]:
            assert all((ROOT / folder).is_dir() for folder in folders)
        case _:
            assert words[0] in ("head", "lm_eval"), f"Nothing checks {words}"


def test_no_block_goes_unseen():
    assert {block.language for block in BLOCKS} <= {"python", "sh", "json", "text", "toml"}
    fences = sum(len(re.findall(r"```|~~~", page.read_text(encoding="utf-8"))) for page in PAGES)
    assert fences == 2 * len(BLOCKS)
    lines = [line for block in BLOCKS for line in block.code.splitlines()]
    assert [pattern for pattern in CANNOT_RUN if not any(re.search(pattern, line) for line in lines)] == []


@blocks("sh")
def test_shell_example(block, home, monkeypatch):
    for line in block.code.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if not can_run(line):
            check_without_running(words)
        elif words[0] == "echo" and words[2] == ">":
            Path(words[3]).write_text(words[1])
        elif words[:2] == ["fleetwing", "serve"]:
            with serving(words) as port:
                assert int(port) > 0
        else:
            typed = "Hello"
            if words[0] == "echo" and words[2] == "|":
                typed, words = words[1], words[3:]
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{typed}\n".encode())))
            assert PROGRAMS[words[0]](words[1:]) == 0, line


@blocks("toml")
def test_config_example(block, tmp_path):
    if block.place.startswith("clients.md"):  # It is another program's.
        assert tomllib.loads(block.code)
        return
    (tmp_path / "models.toml").write_text(block.code)
    assert read_config_file(tmp_path / "models.toml").models


@blocks("python")
def test_python_example(block, home, smol_folder):
    code = block.code
    compile(code, block.place, "exec")
    if not can_run(code):
        return
    # A fragment may lean on these. One that imports from the package must import all that it uses.
    names = {} if "import LLM" in code else {name: getattr(fleetwing, name) for name in fleetwing.__all__}
    names |= dict.fromkeys(("prompt", "question", "system_prompt", "long_instructions"), "The sea is wide. ")
    names |= {name: ["Why?", "How?", "When?"] for name in ("prompts", "questions")}
    names |= {"model": SMOL.format("135M"), "messages": [{"role": "user", "content": "Is Oslo cold?"}]}
    with ExitStack() as stack:
        if "LLM(" in code:
            stack.callback(lambda: "llm" in names and names["llm"].close())
        elif "json_schema" in code:  # A random model would never close a JSON string.
            names["llm"] = stack.enter_context(fleetwing.LLM(smol_folder, max_model_len=512))
        elif "llm." in code:
            names["llm"] = stack.enter_context(fleetwing.LLM(thinking_tags=("<think>", "</think>")))
        if "127.0.0.1:8000" in code:
            models = ["--model", EMBEDDER, "--model", RERANKER] if EMBEDDER in code else []
            code = code.replace(":8000", ":" + stack.enter_context(serving(["fleetwing", "serve", *models])))
        exec(compile(code, block.place, "exec"), names)
    for result in names.get("results", [names["result"]] if "result" in names else []):
        assert result.error is None and result.outputs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def prose(path):
        return FENCE.sub("", path.read_text(encoding="utf-8"))

    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                link
            )


def test_the_flags_offered_to_those_who_switch_exist():
    rows = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs/switching.md").read_text(), re.MULTILINE)
    offered = set(re.findall(r"--[a-z][a-z-]+\b", " ".join(rows)))
    known = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts}
    assert offered and offered <= known
