"""Real coding agents against a scripted model, in a network namespace. Their settings are those of the docs.

The agents take a gigabyte, so these run only if FLEETWING_AGENTS names the folder of their commands.
"""

import json
import os
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from support.api_clients import submissions
from support.namespaces import Namespace, require_namespaces
from support.random_models import save_random_llama
from support.real_templates import Script, template_text

from fleetwing.frontend.input_processor import InputProcessor

COMMANDS = os.environ.get("FLEETWING_AGENTS")
RECIPES = (Path(__file__).parents[2] / "docs/clients.md").read_text()
SECRET, ANSWER = "heron-4711", "The note names a bird."

pytestmark = pytest.mark.skipif(not COMMANDS, reason="needs FLEETWING_AGENTS; see docs/development.md")


def recipe(heading, url):
    """The first block of code under a heading of the docs, for this server."""
    block = re.search(rf"^#+ {heading}\n.*?```\w+\n(.*?)```", RECIPES, re.DOTALL | re.MULTILINE)[1]
    return block.replace("http://127.0.0.1:8000", url).replace("Qwen3-4B", "tiny")


def codex(home, url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(recipe("Codex CLI", url))
    start = ["codex", "exec", "--skip-git-repo-check"]
    return start, [*start, "resume", "--last"], {}, ("exec_command", {"cmd": "cat note.txt"})


def opencode(home, url):
    (home / "work/opencode.json").write_text(recipe("opencode", url))
    return ["opencode", "run"], ["opencode", "run", "--continue"], {}, ("bash", {"command": "cat note.txt"})


def claude(home, url):
    settings = dict(re.findall(r'"(\w+)": "(.*?)"', recipe("Claude Code", url)))
    read = "Read", {"file_path": str(home / "work/note.txt")}
    return ["claude", "-p"], ["claude", "--continue", "-p"], settings, read


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol_folder):
    shape = {"vocab_size": 49152, "max_position_embeddings": 65536, "num_hidden_layers": 1}
    return save_random_llama(tmp_path_factory.mktemp("scripted"), tokenizer_from=smol_folder, **shape)


@pytest.mark.parametrize("agent", [codex, opencode, claude])
def test_an_agent_calls_a_tool_and_each_request_reuses_the_one_before(
    agent, serve, folder, tmp_path, monkeypatch
):
    (work := tmp_path / "work").mkdir()
    (work / "note.txt").write_text(SECRET)
    options = {"chat_template": template_text("Qwen-Qwen3-0.6B"), "thinking_tags": ("<think>", "</think>")}
    require_namespaces()
    with Namespace(lifetime=300) as namespace, namespace.entered(), serve(folder=folder, **options) as server:
        first, again, settings, (tool, arguments) = agent(tmp_path, server.url)
        replies = iter([f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"])

        def scripted(maker, params, reply, parser):
            text = next(replies, ANSWER) if reply.toolset else "A title"
            thought = "" if reply.enable_thinking is False else "<think>\nLet me look.\n</think>\n\n"
            return Script(maker._tokenizer.encode(f"{thought}{text}<|im_end|>"), None)

        monkeypatch.setattr(InputProcessor, "_guide", scripted)
        environment = {
            "HOME": str(tmp_path),
            "PATH": f"{COMMANDS}{os.pathsep}{os.environ['PATH']}",
            **settings,
        }
        with submissions(server.runtime) as handles:
            for command in ([*first, "What is in note.txt?"], [*again, "Are you sure?"]):
                ran = subprocess.run(
                    command, env=environment, cwd=work, input="", capture_output=True, text=True, timeout=120
                )
                assert (ran.returncode, ANSWER in ran.stdout) == (0, True), ran.stdout + ran.stderr
        results = [handle.future.result() for handle in handles]
        texts = ["".join(map(server.runtime.tokenizer.token_text, each.prompt_token_ids)) for each in results]

    turns = [(result, text) for result, text in zip(results, texts, strict=True) if "<tools>\n" in text]
    assert [SECRET in text for _, text in turns] == [False, True, True]
    for (before, _), (after, _) in pairwise(turns):
        print(f"{agent.__name__}: {after.num_cached_tokens} of {len(before.prompt_token_ids)} tokens reused")
        assert after.num_cached_tokens >= 0.95 * len(before.prompt_token_ids)
