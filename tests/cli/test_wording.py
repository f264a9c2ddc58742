"""Errors speak of flags, and say what to do."""

import errno
import shutil
from pathlib import Path

import pytest
import typer

from fleetwing import ModelError, RequestError, system
from fleetwing.backends.cpu import lowering
from fleetwing.cli import wording
from fleetwing.cli.main import app


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('or use device="cpu"', "or use --device cpu"),
        ("memory is low, so free some memory", "--memory is low, so free some memory"),
        (
            "At most max_model_len=64 fits. Lower max_model_len.",
            "At most --max-model-len 64 fits. Lower --max-model-len.",
        ),
        ("no max_model_len/x, x/max_model_len, max_model_len.txt or 'max_model_len'", ""),
        ("top_k=3 and kv_max_model_len are no flags here", ""),
    ],
)
def test_keywords_become_flags(monkeypatch, message, expected):
    flags = {"device": "--device", "memory": "--memory", "max_model_len": "--max-model-len"}
    monkeypatch.setattr(wording, "flag_of", flags)
    assert wording.as_flags(message) == (expected or message)


def test_a_key_in_a_models_file_is_not_taken_for_a_flag(monkeypatch):
    monkeypatch.setattr(wording, "flag_of", {"top_p": "--top-p"})
    assert wording.describe_error(RequestError("top_p is too large")) == "--top-p is too large"
    assert "--" not in wording.describe_error(ModelError("generation_config.json: top_p is too large"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--device", "cuda"], "or use --device cpu"),
        (["--revision", "v2"], "--revision v2 applies"),
        (["--max-model-len", "4"], "length is 4 tokens (--max-model-len)"),
        (["--threads", "0"], "--threads must be an integer of at least 1, not 0"),
        (["--max-step-tokens", 10**11], "--max-step-tokens must be"),
        (["--model", "https://example.com/owner/name"], "A hub id is written as OWNER/NAME"),
        (["--thinking-tags", "a,b", "--thinking-closing", "\udce9"], "--thinking-closing is not valid"),
        (["--memory", "1MB"], "Give it more memory"),
        (["--memory", "4"], "did you mean 4GiB"),
        (["--temperature", "0"], "set that in the requests"),
        (["--adapter", "poet"], "--adapters"),
    ],
)
def test_a_mistake_with_a_flag(run, write_requests, monkeypatch, flags, expected):
    monkeypatch.setattr(system, "has_nvidia_gpu", lambda: False)
    write_requests("Hello")
    assert expected in run(*flags).error


def test_steps_too_large_for_the_system(run, write_requests, monkeypatch):
    def refuse(size):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(lowering, "reserve_memory", refuse)
    write_requests("Hello")
    error = run("--max-step-tokens", 100_000, "--quantization", "none").error
    assert "Steps of 100,000 tokens" in error and "Lower --max-step-tokens" in error


@pytest.mark.parametrize("flag", ["--vocab-map", "--adapter", "--chat-template", "--draft-model"])
def test_a_path_in_the_home_of_no_user(fleetwing, tiny_folder, flag):
    assert "~no-such-user/x" in fleetwing("chat", "--model", tiny_folder, flag, "~no-such-user/x").error


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer_config.json", '{"chat_template": [{"name": "a", "template": 3}]}', "named templates"),
    ],
)
def test_a_broken_model_folder(fleetwing, tiny_folder, name, content, expected):
    (shutil.copytree(tiny_folder, Path("model")) / name).write_text(content)
    assert expected in fleetwing("chat", "--model", "model").error


def test_a_warning_names_flags_but_not_the_keys_of_a_request(run, write_requests):
    write_requests("Hello", max_generate_length=100)
    assert "of max_tokens=100, since --max-model-len is 40" in run("--max-model-len", 40).err


@pytest.mark.parametrize("command", ["chat", "bench"])
def test_a_model_without_its_flag(fleetwing, command, no_model):
    assert "put --model before" in fleetwing(command, "owner/name").error
    assert "put --model before" not in fleetwing(command, "--model", "owner/name", "hello", "you").error
    assert "a command comes first" in fleetwing("--model", "owner/name", command).error


def test_a_question_without_quotes(fleetwing, no_model):
    assert "put the question in quotes" in fleetwing("chat", "Why", "is", "that?").error
    assert "put the question in quotes" in fleetwing("chat", "Why", "not?").error


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("chat -ngl 99", "No such option: -ngl; here that is --device"),
        ("chat -c 2048", "-c; here that is --max-model-len"),
        ("chat --temp=0", "--temp; here that is --temperature"),
        ("chat -p Hello", "write the question by itself"),
        ("serve --served-model-name a", "here that is --served-name"),
        ("serve -n 5", "-n; set that in the requests"),
        ("run a.csv --labels a,b", "here that is --choices"),
        ("run a.csv -o b.csv --choices good bad", "--choices with commas"),
        ("run data/a --prompt {text}", "name a file, or /dev/stdout"),
        ("run llama3.2", "write: fleetwing chat --model llama3.2"),
        ("a.gguf", "write: fleetwing chat --model a.gguf"),
    ],
)
def test_the_habits_of_other_tools(fleetwing, no_model, typed, expected):
    Path("data/a").mkdir(parents=True)
    assert expected in fleetwing(*typed.split()).error


def test_each_flag_that_is_advised_exists():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    assert wording._OTHER_NAMES.keys() <= flags
