import json

import pytest

from fleetwing.batch.datasets import read_passages
from fleetwing.batch.edge_llm import FAILURE_TEXT
from fleetwing.batch.files import FileError

ASKED = [{"role": "user", "content": [{"type": "text", "text": "in"}]}]
ANSWERED = {"role": "assistant", "content": "out"}
SCORES = {"content": [{"token": "no", "text": "no"}]}


@pytest.fixture
def read(tmp_path):
    def read(text, name="corpus", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return sorted(read_passages(tmp_path / name))

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"requests": [{"messages": ASKED, "reference": "out", "stop": "no", "lora_name": "no"}]},
        {"input_file": "no", "responses": [{"messages": ASKED, "output_text": "out", "error": None}]},
        {"responses": [{"messages": ASKED, "output_text": FAILURE_TEXT}, {"output_text": "out"}]},
        {"custom_id": "no", "url": "no", "body": {"model": "no", "messages": [*ASKED, ANSWERED]}},
        {
            "prompt": "in",
            "response": {"id": "no", "body": {"choices": [{"text": "out", "logprobs": SCORES}]}},
        },
        {"conversations": [{"from": "human", "value": "in"}, {"from": "gpt", "value": "out"}]},
        {"Article": "in", "highlights": "out", "id": "no", "score": float("nan")},
    ],
)
def test_inputs_and_outputs_are_found_in_any_layout(read, record):
    both = [("in", False), ("out", True)]
    assert read(json.dumps(record, indent=2)) == read(json.dumps([record])) == both
    assert read(f"{json.dumps(record)}\r\n\r\n" * 2, encoding="utf-16") == sorted(both * 2)


@pytest.mark.parametrize("text", ["Plain words", "[1] A footnote\n[2] Another", "{ braces }", "42"])
def test_anything_else_is_plain_text(read, text):
    assert read(text) == [(text, True)]


def test_half_a_surrogate_pair_does_not_stop_a_corpus(read):
    assert read('{"text": "a\\ud800"}') == [("a?", True)]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ('{"text": "a"}\n{"text": }', "corpus", "corpus: line 2, column 10"),
        ('{"text": \n{"text": "a"}', "corpus.jsonl", "line 1"),
        ('{\n"text": "a",\n}', "corpus.json", "line 2, column 12: remove this comma"),
        ('{"sentence": "a"}', "corpus", "no text under a key"),
    ],
)
def test_broken_json_is_not_taken_for_text(read, text, name, message):
    with pytest.raises(FileError, match=message):
        read(text, name)
