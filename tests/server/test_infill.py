"""Fill in the middle, through `suffix`, Ollama's `suffix`, `/infill` and a batch file."""

import json
from functools import partial

import pytest
import transformers
from support.api_clients import Ollama, submissions, tokens_of
from support.chat_models import save_chat_model, small_tokenizer
from support.real_templates import GRANITE, Family, begin_every_reply_with, save_family
from tokenizers import AddedToken

from fleetwing.cli.main import main

PREFIX, SUFFIX = "def add(a, b):\n    ", "\n\nprint(add(1, 2))"
GAP = {"input_prefix": PREFIX, "input_suffix": SUFFIX}
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


def save_coder(folder, markers, special=False):
    save_chat_model(folder)
    tokenizer = small_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=special) for text in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def coder(serve, tmp_path_factory):
    with serve(folder=save_coder(tmp_path_factory.mktemp("coder"), QWEN)) as server:
        yield server


@pytest.fixture
def writes(monkeypatch):
    return partial(begin_every_reply_with, monkeypatch)


def infill(server, **fields):
    """The whole reply, having checked that a stream says the same."""
    whole = server.call("POST", "/infill", GAP | fields).body
    lines = server.call("POST", "/infill", GAP | fields | {"stream": True}).text.split("\n\n")[:-1]
    *parts, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert ("".join(part["content"] for part in parts), last["stop_type"]) == (
        whole["content"],
        whole["stop_type"],
    )
    return whole


def pieces_of(server, **fields):
    with submissions(server.runtime) as handles:
        assert server.call("POST", "/infill", GAP | {"n_predict": 0} | fields).body["content"] == ""
    return list(map(server.runtime.tokenizer.token_text, handles[0].request.prompt))


def test_every_route_gives_granite_the_prompt_that_its_tokenizer_does(start, tmp_path):
    folder = save_family(tmp_path, Family(GRANITE, "", ""))
    server = start(folder=folder)
    with submissions(server.runtime) as handles, Ollama.connect(server.url, "unused") as client:
        texts = [
            server.client.completions.create(model="tiny", prompt=PREFIX, suffix=SUFFIX).choices[0].text,
            client.generate("tiny", PREFIX, SUFFIX, options={"num_predict": 16}).response,
            infill(server, input_prefix=PREFIX[:-2], prompt=PREFIX[-2:], n_predict=16)["content"],
        ]
        assert "insert" in client.show("tiny").capabilities
    written = f"<fim_prefix>{PREFIX}<fim_suffix>{SUFFIX}<fim_middle>"
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(written)
    assert [prompt for prompt, _ in tokens_of(handles)] == [expected] * 4
    assert texts[0] == texts[1] == texts[2] != ""

    line = {"url": "/v1/completions", "custom_id": "a", "body": {"prompt": PREFIX, "suffix": SUFFIX}}
    (requests := tmp_path / "requests.jsonl").write_text(json.dumps(line))
    assert (
        main(["run", str(requests), "-o", str(output := tmp_path / "out.jsonl"), "--model", str(folder)]) == 0
    )
    assert json.loads(output.read_text())["response"]["body"]["choices"][0]["text"] == texts[0]


def test_other_files_come_first_and_code_that_spells_a_marker_stays_code(coder):
    files = [{"filename": "a.py", "text": "<|file_sep|>\n", "time": 1}]
    pieces = pieces_of(coder, input_prefix="<|fim_middle|>", input_suffix="<|im_end|>", input_extra=files)
    assert "".join(pieces) == (
        "<|repo_name|>project\n<|file_sep|>a.py\n<|file_sep|>\n<|file_sep|>current\n"
        "<|fim_prefix|><|fim_middle|><|fim_suffix|><|im_end|><|fim_middle|>"
    )
    assert [piece for piece in pieces if len(piece) > 1] == [QWEN[3], QWEN[4], QWEN[4], *QWEN[:3]]


def test_mistrals_models_take_the_suffix_first(start, tmp_path):
    server = start(folder=save_coder(tmp_path, ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], special=True))
    assert "".join(pieces_of(server, input_extra=[{"text": "x"}])) == f"x\n\n[SUFFIX]{SUFFIX}[PREFIX]{PREFIX}"


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|file_sep|>", "<|fim_prefix|>"])
def test_a_filling_ends_as_a_file_does(coder, writes, end):
    writes(f"return a{end}more")
    assert (infill(coder)["content"], infill(coder)["stop_type"]) == ("return a", "eos")


def test_a_filling_ends_where_an_editor_asks(coder, writes):
    writes("if a:\n        b\n    c\n  d\ne<|endoftext|>")
    assert infill(coder, n_indent=4)["content"] == "if a:\n        b\n    c\n  "
    assert infill(coder, n_indent=4, stop=["  dx"])["content"] == "if a:\n        b\n    c\n  "
    assert infill(coder, t_max_predict_ms=1e-6)["content"] == "if a:\n"
    assert infill(coder, t_max_predict_ms=1e9)["content"].endswith("e")
    assert infill(coder, stop=[":"])["stopping_word"] == ":"
    fields = ["content", "timings/predicted_n", "no/such"]
    reply = coder.call("POST", "/infill", GAP | {"n_predict": 2, "response_fields": fields}).body
    assert reply == {"content": "if", "timings/predicted_n": 2}


def test_what_cannot_be_filled_says_why(server, coder):
    def fault(server, path, body):
        response = server.call("POST", path, body)
        assert response.status == 400
        return response.body["error"]["message"]

    assert "has no markers" in fault(server, "/infill", GAP)
    assert "has no markers" in fault(server, "/v1/completions", {"prompt": "a", "suffix": "b"})
    assert "is text" in fault(coder, "/v1/completions", {"prompt": [1], "suffix": "b"})
    assert "maximum context length" in fault(coder, "/infill", GAP | {"input_suffix": "a" * 100_000})
