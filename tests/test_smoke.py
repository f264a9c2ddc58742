"""`run`, `serve` and a schema on a real model, with nothing but the product and pytest installed.

`make dependencies` runs this on the lowest versions that `pyproject.toml` allows.
"""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import openpyxl
import pytest

COMMAND = [sys.executable, "-m", "fleetwing"]
MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_large": {"type": "boolean"}},
    "required": ["city", "is_large"],
    "additionalProperties": False,
}


def fits_schema(text):
    answer = json.loads(text)
    return list(answer) == ["city", "is_large"] and answer["city"] in ("Paris", "Rome")


def test_run_answers_a_file(tmp_path):
    constraints = [{}, {"json_schema": SCHEMA}, {"ebnf": 'root ::= "d\\u00e9cembre"'}]
    requests = [{"messages": QUESTION, "guided_decoding": each} for each in constraints]
    source, output = tmp_path / "in.json", tmp_path / "out.json"
    source.write_text(json.dumps({"temperature": 0, "max_generate_length": 32, "requests": requests}))
    subprocess.run([*COMMAND, "run", source, "-o", output, "--show", *MODEL], check=True, timeout=300)
    plain, structured, month = (each["output_text"] for each in json.loads(output.read_bytes())["responses"])
    assert "Paris" in plain and fits_schema(structured) and month == "décembre"


def test_run_labels_a_workbook(tmp_path):
    source, output, book = tmp_path / "in.xlsx", tmp_path / "out.xlsx", openpyxl.Workbook()
    for row in (["id", "country", "share"], ["007", "France", 0.5]):
        book.active.append(row)
    book.save(source)
    flags = ["--prompt", "What is the capital of {country}?", "--choices", "Rome,Paris"]
    subprocess.run([*COMMAND, "run", source, "-o", output, *flags, *MODEL], check=True, timeout=300)
    assert list(openpyxl.load_workbook(output).active.values)[1][:4] == ("007", "France", 0.5, "Paris")


@contextmanager
def server_url():
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0", *MODEL], stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            log = ""
            while not (url := re.search(r"Serving .* at (\S+)", log)):
                log += (line := run.stderr.readline())
                assert line, log
            yield url[1]
        finally:
            run.terminate()
            rest = run.communicate(timeout=60)[1]
    assert run.returncode == 0 and "Traceback" not in rest, rest


def fetch(url, body=None):
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=120) as response:
        return response.read().decode()


def test_serve_answers_streams_and_refuses():
    chat = {"messages": QUESTION, "temperature": 0, "max_tokens": 32}
    with server_url() as url:
        route = f"{url}/v1/chat/completions"
        bound = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
        [choice] = json.loads(fetch(route, chat | {"response_format": bound}))["choices"]
        assert fits_schema(choice["message"]["content"])
        stream = fetch(route, chat | {"stream": True})
        assert "Paris" in stream and stream.endswith("data: [DONE]\n\n")
        with pytest.raises(urllib.error.HTTPError, match="400"):
            fetch(route, chat | {"temperature": "hot"})
        assert "fleetwing_engine_up 1.0" in fetch(f"{url}/metrics")
        assert "/v1/completions" in json.loads(fetch(f"{url}/openapi.json"))["paths"]
        assert "<html" in fetch(url)
