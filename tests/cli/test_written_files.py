"""What a command may replace, and who may read what it writes."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.random_vision_models import random_image

from fleetwing.batch.files import OutputFile

STORED = Path(__file__).parents[1] / "stored/version_1"
RESPONSES = (STORED / "responses.json").read_text()
BATCH_OUTPUT = (STORED / "batch_output.jsonl").read_text()
EDGE_LLMS_RESPONSES = '{"input_file": "in.json", "responses": [{"output_text": "Hi", "request_idx": 0}]}'
EDGE_LLMS_PROFILE = '{"prefill": {"total_runs": 1}, "stages": [], "peak_unified_memory_bytes": 1}'
NOT_OURS = {
    "notes": "Dear diary\n",
    "requests": (STORED / "requests.json").read_text(),
    "batch": (STORED / "batch.jsonl").read_text(),
    "responses marked as version 2": RESPONSES.replace('"version": 1', '"version": 2'),
    "later responses": RESPONSES.replace('"version": 1', '"version": 3'),
    "later batch output": BATCH_OUTPUT.replace('{"id": "batch', '{"version": 2, "id": "batch'),
    "edited responses": RESPONSES.replace('"error": null', '"error": null, "origin": "Paris"'),
    "edited batch output": BATCH_OUTPUT.replace('"usage"', '"cost"'),
    "cut responses": RESPONSES[:-20],
    "cut batch output": BATCH_OUTPUT[:-20],
    "OpenAI's output": json.dumps({"id": "batch_req_" + "a" * 32, "response": {}, "error": None}),
    "Edge-LLM's output": EDGE_LLMS_RESPONSES,
    "profile": (STORED / "profile.json").read_text(),
}
posix = pytest.mark.skipif(os.name == "nt", reason="needs permission bits")


@pytest.fixture(autouse=True)
def _usual_umask_and_one_request(_in_a_folder_of_its_own, write_requests):
    write_requests("Hello")
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(name):
    return Path(name).stat().st_mode & 0o777


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--restart"]], ids=str)
@pytest.mark.parametrize("kind", NOT_OURS)
def test_only_an_output_of_ours_is_replaced(run, kind, flags):
    Path("out.json").write_text(NOT_OURS[kind])
    ran = run(*flags)
    assert Path("out.json").read_text() == NOT_OURS[kind]
    assert "--overwrite" in ran.error and "Loaded" not in ran.err
    assert sorted(os.listdir()) == ["in.json", "out.json"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (b"", []),
        (RESPONSES.encode("utf-16"), []),
        (BATCH_OUTPUT.encode(), []),
        (b"Dear diary", ["--overwrite"]),
        (b"Dear diary", ["--overwrite", "--resume"]),
    ],
    ids=range(5),
)
def test_what_may_be_replaced(run, responses, content, flags):
    Path("out.json").write_bytes(content)
    assert (run(*flags).code, len(responses())) == (0, 1)


@pytest.mark.parametrize(
    ("name", "flag"), [("out.json.journal", "--restart"), ("out.json.unused", "--resume")]
)
def test_another_file_by_the_name_of_a_side_file_is_spared(run, name, flag):
    Path(name).write_text("Dear diary\n")
    assert "in the way" in run(flag).error
    assert Path(name).read_text() == "Dear diary\n"
    Path(name).unlink()
    assert "it is also the" in run(flag, "--profile", name).error


def test_llm_inference_replaces_that_tools_files_and_no_others(llm_inference, responses):
    Path("out.json").write_text(EDGE_LLMS_RESPONSES)
    assert "--overwrite" in llm_inference("--resume").error
    Path("p.json").write_text(EDGE_LLMS_PROFILE)
    for _ in range(2):
        assert llm_inference("--profileOutputFile", "p.json").code == 0
    assert responses()[0]["error"] is None and "version" in json.loads(Path("p.json").read_text())
    Path("out.json").write_text("Dear diary")
    assert "--overwrite" in llm_inference().error


REPORTS = {
    "profile.json": ("run", "in.json", "-o", "out.json", "--profile"),
    "eval.json": ("eval", "text.txt", "--chunk-tokens", 8, "--chunks", 1, "--quantization", "int8", "--json"),
    "vocab_map.safetensors": ("reduce-vocab", "text.txt", "--size", 400, "-o"),
    "bench.json": ("bench", "--seconds", 0, "--json"),
}


@pytest.fixture
def report(fleetwing, tiny_folder):
    Path("text.txt").write_text("The sea is wide. " * 4)
    return lambda kind, *more: fleetwing(*REPORTS[kind], "target", "--model", tiny_folder, *more)


@pytest.mark.parametrize("kind", REPORTS)
def test_a_report_replaces_only_one_of_its_kind(report, kind):
    others = [*(STORED / name for name in REPORTS if name != kind), STORED / "draft/head/model.safetensors"]
    for other in others:
        shutil.copyfile(other, "target")
        assert "--overwrite" in report(kind).error
        assert Path("target").read_bytes() == other.read_bytes()
    if kind == "bench.json":  # It takes seconds, so a later fault shows that it got past the file.
        assert "absent" in report(kind, "--overwrite", "--model", "./absent").error
        shutil.copyfile(STORED / kind, "target")
        assert "absent" in report(kind, "--model", "./absent").error
        return
    assert report(kind, "--overwrite").code == 0
    assert report(kind).code == 0
    shutil.copyfile(STORED / kind, "target")
    assert report(kind).code == 0


@posix
@pytest.mark.parametrize("kind", ["eval.json", "vocab_map.safetensors"])
def test_a_report_is_as_private_as_its_text(report, kind):
    Path("text.txt").chmod(0o600)
    assert (report(kind).code, mode("target")) == (0, 0o600)


@posix
@pytest.mark.parametrize(
    ("of_input", "of_output", "expected"),
    [
        (0o600, 0o600, 0o600),
        (0o400, None, 0o600),
        (0o640, None, 0o640),
        (0o600, 0o644, 0o600),
        (0o644, 0o600, 0o600),
        (0o644, None, 0o644),
    ],
    ids=lambda value: value and oct(value),
)
def test_no_file_is_more_readable_than_its_sources(run, monkeypatch, of_input, of_output, expected):
    Path("in.json").chmod(of_input)
    if of_output:
        Path("out.json").touch(of_output)
    seen, write = [], OutputFile.write
    monkeypatch.setattr(
        OutputFile, "write", lambda *args: (seen.append(mode("out.json.journal")), write(*args))
    )
    run()
    run("--resume", "--quantization", "none")
    assert seen == [expected] * 2
    assert mode("out.json") == mode("out.json.unused") == expected


@posix
def test_a_private_image_makes_a_private_output(run, write_requests):
    random_image(8, 8).save("a.png")
    Path("a.png").chmod(0o600)
    write_requests({"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}, "Hi")
    run("--profile", "p.json")
    assert (mode("out.json"), mode("p.json")) == (0o600, 0o644)


@posix
def test_a_file_is_private_while_it_is_written():
    def pieces():
        [scratch] = Path().glob(".*.tmp")
        yield oct(mode(scratch))

    OutputFile("out").write(pieces())
    assert (Path("out").read_text(), mode("out")) == ("0o600", 0o644)


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="only root can give files away")
def test_owners_and_groups(run):
    Path("out.json").touch()
    Path("out.json").chmod(0o660)
    os.chown("out.json", 1234, 5678)
    run()
    assert (Path("out.json").stat().st_uid, Path("out.json").stat().st_gid) == (1234, 5678)
    assert mode("out.json") == 0o660

    os.chown("in.json", -1, 5678)
    Path("in.json").chmod(0o640)
    run("-o", "new.json", "--profile", "p.json")
    assert mode("new.json") == mode("p.json") == 0o600  # Their group is not the input's.


@pytest.fixture
def train(fleetwing):
    shutil.copytree(STORED / "draft", "draft")
    sizes = ("--max-tokens=8", "--epochs=1", "--vocab-size=16", "--threads=1")
    command = ("train-draft", "draft/prompts.txt", "--model", "draft/model", "-o", "head", *sizes)
    return lambda *more: fleetwing(*command, *more)


@posix
@pytest.mark.parametrize("source", ["prompts.txt", "model/model.safetensors"])
def test_a_head_and_its_training_are_as_private_as_their_sources(train, source):
    Path("draft", source).chmod(0o600)
    assert train().code == 0
    assert [mode(path) for path in Path("head").rglob("*") if path.is_file()] == [0o600] * 5


def test_restarting_a_training_run_removes_only_its_own_files(train):
    Path("head/training").mkdir(parents=True)
    Path("head/training/run.json").write_text('{"learning_rate": 0.1}')
    assert "is not from a training run" in train("--restart").error
    Path("head/training/run.json").unlink()
    train()
    Path("head/training/notes.txt").write_text("Dear diary")
    assert train("--restart", "--max-tokens=4").out.startswith("Trained on 3 answers of 12 tokens")
    assert Path("head/training/notes.txt").exists()
    assert train("--resume", "--max-tokens=4", "--quantization=int8").code == 0  # what auto came to
