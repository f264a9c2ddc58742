import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fleetwing import LLM, Delta, SamplingParams
from fleetwing.cli import chat as chat_module
from fleetwing.cli import wording


@pytest.fixture
def chat(fleetwing, tiny_folder, stdin):
    """Its output is given without the terminal's prompts."""

    def chat(given, *args):
        stdin(given)
        ran = fleetwing("chat", "--model", tiny_folder, "--max-tokens", 6, *args)
        return ran._replace(out=ran.out.removesuffix("\n>>> \n").replace("\n>>> ", ""))

    return chat


@pytest.fixture
def asked(monkeypatch):
    """The contents of each conversation that the model was given."""
    conversations, stream = [], LLM.stream

    def spy(llm, messages, *args, **options):
        conversations.append([message["content"] for message in messages])
        return stream(llm, messages, *args, **options)

    monkeypatch.setattr(LLM, "stream", spy)
    return conversations


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_piped_input_is_one_message(chat, asked, encoding):
    note = "  Caf\u00e9 menu\n\n/clear\n/image cat.png\n\tSum it up."
    assert chat(f"\n{note}\n".replace("\n", "\r\n").encode(encoding)).code == 0
    assert asked == [[note]]


def test_piped_input_is_never_a_command(chat, asked):
    assert (chat(b"/image is a folder").code, asked) == (0, [["/image is a folder"]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("One\nCaf\u00e9".encode("latin-1"), "standard input: line 2, column 4: not valid UTF-8"),
        (b"%PDF-1.4\n", "not a text file, but a PDF"),
        (b"\x7fELF\2\1\1\0", "not a text file: line 1, column 8 holds a NUL"),
    ],
    ids=range(3),
)
def test_piped_bytes_that_are_no_text_are_refused_before_the_model_loads(chat, no_model, data, message):
    assert message in chat(data).error


def test_a_piped_message_that_does_not_fit_is_an_error(chat):
    error = chat(b"word " * 100, "--max-model-len", 64).error
    assert "64" in error and "/clear" not in error


@pytest.mark.skipif(sys.platform != "linux", reason="needs a terminal with GNU readline")
def test_lines_that_are_pasted_into_a_terminal_are_one_turn():
    if "GNU" not in pytest.importorskip("readline").__doc__:
        pytest.skip("needs GNU readline")
    script = (
        "from fleetwing.cli.chat import _typed_turns as turns; open('turn', 'w').write(next(turns(False)))"
    )
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with subprocess.Popen([sys.executable, "-c", script], stdin=theirs, stdout=theirs, env=environment):
        os.close(theirs)
        shown = b""
        while b">>>" not in shown:
            shown += os.read(ours, 1024)
        pasted = b"\x1b[200~One\rTwo\x1b[201~" if b"\x1b[?2004h" in shown else b"One\rTwo"
        os.write(ours, pasted + b"\r")
    os.close(ours)
    assert Path("turn").read_text() == "One\nTwo"


def test_turns_build_on_each_other_until_cleared(chat, tiny_folder):
    params = SamplingParams(max_tokens=6, temperature=0.9, top_k=40, top_p=0.9, seed=3)
    messages = [{"role": "system", "content": "Be brief."}]
    with LLM(tiny_folder) as llm:
        for turn in ("One", "Two"):
            messages.append({"role": "user", "content": turn})
            [result] = llm.chat([messages], params)
            messages.append({"role": "assistant", "content": result.outputs[0].text})
    first, second = messages[2]["content"], messages[4]["content"]

    sampling = ("--temperature", 0.9, "--top-k", 40, "--top-p", 0.9, "--seed", 3)
    ran = chat("One\r\n\nTwo\n/clear\nOne", "--system", "Be brief.", *sampling)
    assert (ran.code, ran.out) == (0, f"{first}\n{second}\n{first}\n")


def test_ctrl_c_keeps_the_reply_so_far_and_the_chat_goes_on(chat, monkeypatch):
    stream, conversations, shown = LLM.stream, [], []

    def interrupted_stream(llm, messages, params, **options):
        conversations.append(messages)
        for delta in stream(llm, messages, params, **options):
            shown.append(delta.text)
            yield delta
            raise KeyboardInterrupt

    monkeypatch.setattr(LLM, "stream", interrupted_stream)
    assert chat("One\nTwo\n").code == 0
    assert [message["content"] for message in conversations[1]] == ["One", shown[0], "Two"]


def test_a_turn_that_does_not_fit_is_dropped(chat):
    args = ("--max-model-len", 64, "--temperature", 0)
    ran = chat("word " * 100 + "\nHello\n", *args)
    assert ran.code == 0 and "that turn is dropped; /clear" in ran.err
    assert ran.out.strip() == chat("Hello\n", *args).out.strip() != ""


def test_a_bad_sampling_flag_is_named_before_the_model_loads(chat, no_model):
    assert "--top-p must be" in chat("", "--top-p", 2).error


def test_an_adapter_is_chosen_by_path_or_by_name(chat, save_adapter):
    def reply(*args):
        return chat("Hello\n", "--temperature", 0, *args).out

    folder = save_adapter("folder")
    assert reply("--adapter", folder) == reply("--adapters", f"mine={folder}", "--adapter", "mine") != reply()
    assert "no adapter at missing" in chat("", "--adapter", "missing").error
    assert "choose one with --adapter" in chat("", "--adapters", f"mine={folder}").error


def test_reasoning_goes_to_standard_error(chat, thinking_flags, tiny_folder):
    with LLM(tiny_folder, thinking_tags=thinking_flags[1], chat_template=thinking_flags[3]) as llm:
        params = SamplingParams(max_tokens=12, temperature=0, thinking_budget=3)
        [result] = llm.chat([{"role": "user", "content": "Hello"}], params, enable_thinking=True)
    args = (*thinking_flags, "--max-tokens", 12, "--temperature", 0, "--thinking-budget", 3)
    ran = chat("Hello\n", *args, "--thinking")
    assert ran.out == f"{result.outputs[0].text}\n"
    assert ran.err.endswith(f"Thinking: {result.outputs[0].reasoning}\n\n")
    assert "Thinking:" not in chat("Hello\n", *args, "--no-thinking").err


def test_a_question_is_answered_once_with_piped_text_before_it(chat, asked):
    ran = chat(b"Some notes\nof mine\n", "Summarize", "--temperature", 0)
    same = chat(b"Some notes\nof mine\n\nSummarize", "--temperature", 0)
    assert (ran.code, ran.out) == (0, same.out) and ran.out.strip()
    assert chat("a terminal is not read\n", "/bye").code == 0
    assert asked == [["Some notes\nof mine\n\nSummarize"]] * 2 + [["/bye"]]


def test_a_question_that_fails_leaves_standard_output_empty(chat):
    ran = chat(b"word " * 100, "Summarize", "--max-model-len", 64)
    assert "--max-model-len" in ran.error and ran.out == ""
    assert "not a text file" in chat(b"\0\1\2", "Summarize").error
    assert "question is empty" in chat(b"", " ").error


def test_an_answer_that_was_cut_says_so(fleetwing, tiny_folder, monkeypatch):
    ask = ("chat", "--model", tiny_folder, "Hello", "--temperature", 0)
    assert "cut short" in fleetwing(*ask, "--max-model-len", 40).err

    def interrupted_stream(*args, **options):
        yield Delta(text="So", token_ids=[])
        raise KeyboardInterrupt

    monkeypatch.setattr(LLM, "stream", interrupted_stream)
    assert fleetwing(*ask)[:2] == (130, "So\n")


@pytest.mark.skipif(sys.platform == "win32", reason="cannot watch a pipe")
def test_a_silent_pipe_is_mentioned_and_its_late_text_is_not_lost(monkeypatch):
    reading, writing = os.pipe()

    def write_late(*args):
        os.write(writing, b"late")
        os.close(writing)

    monkeypatch.setattr(chat_module, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(chat_module.log, "info", write_late)
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert chat_module._piped_text() == "late"


@pytest.mark.parametrize(
    "name", ["owner/name", "hf.co/owner/name:Q4_K_M", "llama3.2", "gemma3:4b", "mistral:latest"]
)
def test_a_models_name_is_no_question(fleetwing, no_model, name):
    assert "put --model before" in fleetwing("chat", name).error


@pytest.mark.parametrize("question", ["Summarize", "1/3", "22/7", "TCP/IP?", "what is llama3", "12:30"])
def test_a_short_question_is_no_models_name(question):
    assert not wording.is_model_name(question)


def test_commands_are_not_sent_but_paths_and_comments_are(chat, asked):
    sent = ["/etc/hosts is what?", "// a comment", " /nonsense", "/notes.txt"]
    ran = chat(
        "\n".join(["/help", "/", "/image a.png", "/nonsense", "/clear all", *sent, "/bye", "Never read"])
    )
    assert [conversation[-1] for conversation in asked] == [line.strip() for line in sent]
    assert ran.code == 0 and "/image PATH" in ran.err and "/nonsense is no command" in ran.err
    assert "nothing was attached" in ran.err and "no question to answer" in chat(b"").err


def test_a_model_that_is_here_needs_no_flag(fleetwing, tiny_folder, asked, stdin):
    shutil.copytree(tiny_folder, "my model")
    assert "Loaded my model" in fleetwing("chat", "my model", "Why?", "--max-tokens", 1).err
    stdin("How?\n")
    assert fleetwing("chat", "my model", "--max-tokens", 1).code == 0
    assert asked == [["Why?"], ["How?"]]
    assert "../x.gguf does not exist" in fleetwing("chat", "../x.gguf").error


def test_files_go_before_the_first_question_and_outlast_clear(chat, asked):
    Path("notes/sub").mkdir(parents=True)
    files = {"a.md": "A\n", "sub/b.txt": "B", ".hidden": "C", "empty.txt": "", "d.pdf": "%PDF-1.4"}
    for name, text in files.items():
        Path("notes", name).write_text(text)
    Path("e.txt").write_text("E", encoding="utf-16")
    ran = chat("Who?\nWhy?\n/clear\nHow?\n", "--file", "notes", "-f", "e.txt")
    documents = "File: a.md\nA\n\nFile: sub/b.txt\nB\n\nFile: e.txt\nE\n\n"
    assert [each[::2] for each in asked] == [
        [f"{documents}Who?"],
        [f"{documents}Who?", "Why?"],
        [f"{documents}How?"],
    ]
    assert "cannot be read as text: d.pdf\n" in ran.err


def test_files_that_cannot_be_asked_about(chat):
    Path("notes").mkdir()
    assert "notes has no file with text" in chat(b"", "Who?", "-f", "notes").error
    assert "cannot read nothing" in chat(b"", "Who?", "-f", "nothing").error
    assert "put --file before it" in chat(b"", "Who?", "notes").error
    Path("notes/long.txt").write_text("word " * 100)
    ran = chat("Who?\nWhy?\n", "-f", "notes", "--max-model-len", 64)
    assert "ask each file by itself" in ran.error
