"""Files of answers that the first release wrote. They are never written again: every release must open them.

Most of their answers are unseeded samples, so only one that was kept can be equal.
"""

import json
import shutil
from pathlib import Path

import pytest
from stored.inputs import save_adapter, save_model

from fleetwing.cli.main import main
from fleetwing.sources.huggingface import HuggingFaceSource
from fleetwing.sources.vocab_map import find_vocab_map

VERSION_1 = Path(__file__).parent / "version_1"
SETTINGS_OF_THE_BATCH_JOURNAL = (
    *("--quantization", "none", "--kv-dtype", "int8", "--max-model-len", "1024"),
    *("--chat-template", "template.jinja", "--vocab-map", "vocab_map.safetensors"),
)


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    save_model(Path("model"))
    save_adapter(Path("adapter"))
    Path("template.jinja").write_text("{{ messages[-1].content }}:")


def resume(requests, output, *flags):
    return main(["run", requests, "-o", output, "-m", "model", "--threads", "1", "--resume", *flags])


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def responses(path):
    return json.loads(Path(path).read_bytes())["responses"]


def holds(record, earlier):
    """A later release may add keys, and name the request in another way."""
    return all(record[key] == value for key, value in earlier.items() if key != "fingerprint")


def test_a_response_file_resumes_whole(capsys):
    assert resume("requests.json", "responses.json") == 0
    assert "6 of them kept" in capsys.readouterr().out
    pairs = zip(responses("responses.json"), responses(VERSION_1 / "responses.json"), strict=True)
    assert all(holds(*pair) for pair in pairs)


def test_a_batch_output_resumes_whole(capsys):
    assert resume("batch.jsonl", "batch_output.jsonl") == 0
    assert "5 of them kept" in capsys.readouterr().out
    now, before = (
        [(line["custom_id"], line["response"]["body"]) for line in lines(folder / "batch_output.jsonl")]
        for folder in (Path(), VERSION_1)
    )
    assert now == before


def test_the_journal_of_a_response_file_resumes_whole(capsys):
    assert resume("requests.json", "unfinished.json") == 0
    assert "6 of them kept" in capsys.readouterr().out
    _, *entries = lines(VERSION_1 / "unfinished.json.journal")
    for entry in entries:
        assert any(holds(response, entry["record"]) for response in responses("unfinished.json"))


def test_the_journal_of_a_batch_with_other_settings_resumes_whole(capsys):
    assert resume("batch.jsonl", "unfinished.jsonl", *SETTINGS_OF_THE_BATCH_JOURNAL) == 0
    assert "5 of them kept" in capsys.readouterr().out
    _, *entries = lines(VERSION_1 / "unfinished.jsonl.journal")
    bodies = [line["response"]["body"] for line in lines("unfinished.jsonl")]
    assert all(entry["record"]["response"]["body"] in bodies for entry in entries)


def test_a_vocabulary_map_opens_whole():
    assert find_vocab_map(HuggingFaceSource(Path("model")), "vocab_map.safetensors", 105) == (
        *range(99),
        100,
        101,
        103,
    )


def test_migrated_answers_go_by_every_byte_from_then_on(capsys):
    resume("batch.jsonl", "batch_output.jsonl")
    assert "another processor or release (5)" in capsys.readouterr().err
    resume("batch.jsonl", "batch_output.jsonl")
    assert "5 of them kept" in capsys.readouterr().out
    weights = Path("model/model.safetensors")
    data = bytearray(weights.read_bytes())
    data[len(data) // 512 * 300 - 2 & ~1] ^= 1  # between two samples
    weights.write_bytes(data)
    resume("batch.jsonl", "batch_output.jsonl")
    assert "kept" not in capsys.readouterr().out


def test_an_answer_that_was_set_aside_before_its_migration_comes_back(capsys):
    Path("half.jsonl").write_text("\n".join(map(json.dumps, lines("batch.jsonl")[:2])))
    resume("half.jsonl", "batch_output.jsonl")
    resume("batch.jsonl", "batch_output.jsonl")
    assert "5 of them kept" in capsys.readouterr().out
    assert not Path("batch_output.jsonl.unused").exists()


def test_a_reply_that_is_shorter_than_its_limit_was_cut_by_the_context(capsys):
    first, *others = lines("batch_output.jsonl")
    first["response"]["body"]["usage"]["completion_tokens"] -= 1
    Path("batch_output.jsonl").write_text("\n".join(map(json.dumps, [first, *others])))
    resume("batch.jsonl", "batch_output.jsonl")
    assert "4 of them kept" in capsys.readouterr().out


def test_a_journal_under_other_settings_is_refused(capsys):
    assert resume("batch.jsonl", "unfinished.jsonl") == 1
    assert "cannot resume" in capsys.readouterr().err
    assert lines("unfinished.jsonl.journal") == lines(VERSION_1 / "unfinished.jsonl.journal")
