import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import fleetwing as package
from fleetwing import LLM, SamplingParams
from fleetwing.cli.flags import ENGINE_KEYWORDS

ROOT = Path(__file__).parents[2]
SYSTEM = {"role": "system", "content": "Answer briefly."}
USER = {"role": "user", "content": "Hello"}


def test_the_examples_are_answered_by_a_real_model(fleetwing, smol_folder, responses):
    # Its first token is near a tie, which int8 settles differently on each instruction set.
    model = ("--model", smol_folder, "--quantization", "none")
    ran = fleetwing("run", ROOT / "examples/requests.json", "-o", "out.json", *model, "--show")
    assert ran.code == 0
    assert "Lisbon" in responses()[0]["output_text"]
    assert responses()[0]["finish_reason"] == "end-of-sequence"
    assert responses()[0]["output_text"] in ran.out
    assert "tokens/s" in ran.out
    assert "reference" in ran.err


def test_responses_match_the_python_api(run, write_requests, responses, tiny_folder):
    write_requests({"messages": [SYSTEM, USER], "num_logprobs": 2}, "Two", "Three", batch_size=2)
    assert run("--profile", "profile.json").code == 0
    with LLM(tiny_folder) as llm:
        [result] = llm.chat([[SYSTEM, USER]], SamplingParams(temperature=0, max_tokens=4, logprobs=2))

    first, second, _ = responses()
    assert [(r["request_idx"], r["batch_idx"]) for r in responses()] == [(0, 0), (0, 1), (1, 0)]
    assert (first["output_text"], first["finish_reason"]) == (result.outputs[0].text, "max-length")
    assert first["messages"][1] == {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    assert first["formatted_system_prompt"] == "<|im_start|>system\nAnswer briefly.<|im_end|>\n"
    assert first["formatted_complete_request"] == (
        first["formatted_system_prompt"] + "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    for listed, expected in zip(first["logprobs"], result.outputs[0].top_logprobs, strict=True):
        assert [each["token_id"] for each in listed] == list(expected)
        assert [each["logprob"] for each in listed] == pytest.approx(list(expected.values()), abs=1e-3)
        assert all(bytes(each["bytes"]).decode(errors="replace") == each["token"] for each in listed)
    assert second["formatted_system_prompt"] == ""
    assert "logprobs" not in second
    assert json.loads(Path("out.json").read_bytes())["input_file"] == "in.json"
    assert json.loads(Path("profile.json").read_bytes())["version"] == 1
    assert sorted(path.name for path in Path().iterdir()) == ["in.json", "out.json", "profile.json"]


def test_without_the_template_contents_are_joined(run, write_requests, responses):
    write_requests({"messages": [SYSTEM, USER]}, apply_chat_template=False)
    assert run().code == 0
    assert responses()[0]["formatted_complete_request"] == "Answer briefly.Hello"
    assert responses()[0]["formatted_system_prompt"] == "Answer briefly."


def test_a_system_prompt_is_found_where_the_template_folds_it_into_a_turn(run, write_requests, responses):
    write_requests({"messages": [SYSTEM, USER]})
    template = "[INST] {{ messages | map(attribute='content') | join(' / ') }} [/INST]"
    assert run("--chat-template", template).code == 0
    assert responses()[0]["formatted_system_prompt"] == "[INST] Answer briefly."


def test_a_stop_string_ends_the_text(run, write_requests, responses):
    write_requests("Hello", max_generate_length=8)
    run()
    text = responses()[0]["output_text"]
    write_requests({"messages": [USER], "stop": text[3:6]}, max_generate_length=8)
    run()
    assert responses()[0]["output_text"] == text.partition(text[3:6])[0]
    assert responses()[0]["finish_reason"] == "stop-words"


def test_bad_requests_fail_alone(run, write_requests, responses):
    write_requests("Hello", {"messages": [USER], "lora_name": "x"}, "word " * 200, "\ud800", 7, "Hello")
    ran = run("--max-model-len", 64)
    assert ran.code == 1
    first, adapter, too_long, surrogate, number, last = responses()
    assert first["output_text"] == last["output_text"] != ""
    assert [r["finish_reason"] for r in (adapter, too_long, surrogate, number)] == ["error"] * 4
    assert "no adapter is named 'x'" in adapter["error"]
    assert "64" in too_long["error"]
    assert surrogate["messages"][0]["content"][0]["text"] == "\ud800"
    assert "requests[1]: no adapter" in ran.err


def test_a_reply_cut_by_the_context_is_warned_of(run, write_requests, responses):
    write_requests("Hello", max_generate_length=500)
    ran = run("--max-model-len", 48)
    assert (ran.code, responses()[0]["finish_reason"]) == (0, "max-length")
    assert "warning: A prompt of 31 tokens leaves room for 17" in ran.err


def test_a_file_can_echo_and_score_a_prompt_and_resuming_notices_that(run):
    def choice(*flags, **fields):
        body = {"prompt": "The ferry left", "temperature": 0, "logprobs": 0, "max_tokens": 1} | fields
        Path("in.json").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
        assert run(*flags).code == 0
        return json.loads(Path("out.json").read_text())["response"]["body"]["choices"][0]

    plain = choice(prompt_logprobs=0)
    echoed, scored = choice("--resume", echo=True), choice("--resume", echo=True, max_tokens=0)
    assert (echoed["text"], scored["text"]) == ("The ferry left" + plain["text"], "The ferry left")
    assert scored["logprobs"]["token_logprobs"] == [token["logprob"] for token in plain["prompt_logprobs"]]


def test_openai_answers_are_valid_by_openais_types(run):
    scored = {"messages": [USER], "model": "gpt", "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    extra = json.dumps({"custom_id": "scored", "url": "/v1/chat/completions", "body": scored})
    lines = (ROOT / "examples/openai_batch.jsonl").read_text("utf-8") + extra + '\n{"custom_id": \n'
    Path("in.json").write_text(lines, "utf-16", newline="\r\n")
    ran = run()
    assert ran.code == 1
    assert "'gpt'" in ran.err

    records = [json.loads(line) for line in Path("out.json").read_text().splitlines()]
    assert [record["custom_id"] for record in records] == ["planet", "cafe", "boiling", "scored", None]
    assert len({record["id"] for record in records}) == 5
    assert [record["response"]["status_code"] for record in records] == [200, 200, 200, 200, 400]
    assert records[4]["error"]["message"].startswith("line 5, column 15")
    bodies = [record["response"]["body"] for record in records]
    plain, scored = (ChatCompletion.model_validate(bodies[i], strict=True) for i in (0, 3))
    assert plain.choices[0].logprobs is None
    assert scored.usage.total_tokens - scored.usage.prompt_tokens == 3
    tokens = scored.choices[0].logprobs.content
    assert [len(token.top_logprobs) for token in tokens] == [2, 2, 2]
    spelled = b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")
    assert spelled == scored.choices[0].message.content
    logprobs = Completion.model_validate(bodies[2], strict=True).choices[0].logprobs
    assert logprobs.text_offset[0] == len("At sea level, water boils at")
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-o", "missing/out.json"], "there is no folder"),
        (["-o", "."], "it is a folder"),
        (["-o", "in.json/out.json"], "there is no folder"),
        (["-o", "x" * 252], "too long"),
        (["-o", "./in.json"], "it is also the input"),
        (["--profile", "missing/profile.json"], "there is no folder"),
        (["--profile", "in.json"], "it is also the input"),
        (["--profile", "out.json"], "it is also the output"),
        (["--resume", "--restart"], "pass only one"),
        (["--quantization", "int3"], "--quantization must be one of"),
        (["--max-model-len", "1"], "--max-model-len must be"),
        (["--threads", "two"], "--threads"),
        (["--prefill-replicas", "2"], "--prefill-replicas"),
    ],
)
def test_a_bad_argument_is_one_line_before_the_model_loads(run, write_requests, no_model, args, message):
    write_requests("Hello")
    assert message in run(*args).error
    assert [path.name for path in Path().iterdir()] == ["in.json"]


def test_a_model_that_cannot_load_leaves_no_files(run, write_requests, tmp_path):
    write_requests("Hello")
    assert "model.safetensors" in run("--model", tmp_path).error
    assert [path.name for path in Path().iterdir()] == ["in.json"]


def test_every_engine_keyword_is_a_documented_flag(fleetwing, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    flags = {"--" + name.replace("_", "-") for name in ENGINE_KEYWORDS}
    for text in (fleetwing("run", "--help").out, (ROOT / "docs/options.md").read_text("utf-8")):
        assert flags <= set(re.findall(r"--[a-z-]+", text))


def test_version_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fleetwing", "--version"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ran.stdout == f"fleetwing {package.__version__}\n"
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "tokenizers", "jinja2", "huggingface_hub", "rich"}


def test_a_custom_tools_call_is_written_and_shown(run):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "pwd"}}
    body = {
        "messages": [{"role": "user", "content": "Where am I?"}],
        "tools": [{"type": "custom", "custom": {"name": "shell", "format": grammar}}],
        "tool_choice": {"type": "custom", "custom": {"name": "shell"}},
    }
    Path("in.json").write_text(json.dumps({"custom_id": "a", "body": body}))
    assert "shell(pwd)" in run("--show").out
    [call] = json.loads(Path("out.json").read_text())["response"]["body"]["choices"][0]["message"][
        "tool_calls"
    ]
    assert call["custom"] == {"name": "shell", "input": "pwd"}


def test_a_batch_of_responses_is_answered_as_chats_are_and_resumes(fleetwing, tiny_folder):
    def run(**own):
        asked = {"input": "Hello", "max_output_tokens": 5, "temperature": 0}
        image = {"type": "input_image", "image_url": "data:;base64,AAAA"}
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "temperature": 0}
        bodies = [
            asked | own,
            asked | {"previous_response_id": "resp_1"},
            {"input": [{"role": "user", "content": [image]}]},
        ]
        lines = [*(("/v1/responses", body) for body in bodies), ("/v1/chat/completions", chat)]
        texts = (
            json.dumps({"custom_id": i, "url": url, "body": body}) for i, (url, body) in enumerate(lines)
        )
        Path("in.jsonl").write_text("\n".join(texts))
        return fleetwing("run", "in.jsonl", "-o", "out.jsonl", "-m", tiny_folder, "--resume", "--show").out

    shown = run()
    answer, later, seeing, chat = map(json.loads, Path("out.jsonl").read_text().splitlines())
    response = Response.model_validate(answer["response"]["body"])
    assert response.output_text == chat["response"]["body"]["choices"][0]["message"]["content"] != ""
    assert f"--- line 1\n{response.output_text}\n" in shown
    assert "body.previous_response_id: a file stores no responses" in later["error"]["message"]
    assert seeing["error"]["message"].startswith("The conversation has an image, but")
    assert "2 of them kept" in run()
    assert "1 of them kept" in run(metadata={"run": "2"})  # A response repeats that.
