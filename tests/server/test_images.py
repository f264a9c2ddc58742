"""Images and T5 through the server, with OpenAI's client."""

import base64
import json
import os

import openai
import pytest
import transformers
from support.pictures import file_bytes, sign, turn, url_part
from support.random_vision_models import TOKEN_IDS, random_image, save_random_smolvlm

from fleetwing import LLM, SamplingParams
from fleetwing.cli.main import main
from fleetwing.sources import open_source

CAT, DOG = random_image(48, 48, 1), random_image(90, 30, 2)
CHAT = [turn(url_part(CAT), "What?"), {"role": "assistant", "content": "A cat."}, turn("And?", url_part(DOG))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_smolvlm(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def seeing(serve, folder):
    with serve(folder=folder) as server:
        yield server


def test_images_across_turns_get_the_python_apis_answer(seeing, folder):
    with LLM(folder, threads=1) as llm:
        [result] = llm.chat(CHAT, SamplingParams(max_tokens=12, logprobs=0))
    reply = seeing.chat_both_ways(CHAT, max_tokens=12, logprobs=True)
    assert [each.logprob for each in reply.choices[0].logprobs.content] == result.outputs[0].logprobs
    assert reply.usage.prompt_tokens == len(result.prompt_token_ids)
    assert seeing.call("POST", "/tokenize", {"messages": CHAT}).body["tokens"] == result.prompt_token_ids
    assert seeing.client.models.retrieve("tiny").input_modalities == ["text", "image"]


def test_low_detail_is_one_tile_for_that_image_alone(seeing, folder):
    def detailed(detail):
        return turn({"type": "image_url", "image_url": url_part(CAT)["image_url"] | {"detail": detail}})

    def prompt(*messages):
        return seeing.call("POST", "/tokenize", {"messages": messages}).body["tokens"]

    with LLM(folder, threads=1, max_image_tokens=16) as llm:
        [result] = llm.chat([detailed("high")], SamplingParams(max_tokens=6, logprobs=0))
    reply = seeing.chat_both_ways([detailed("low")], max_tokens=6, logprobs=True)
    assert [each.logprob for each in reply.choices[0].logprobs.content] == result.outputs[0].logprobs
    assert prompt(detailed("low"), detailed("high")).count(TOKEN_IDS["<image>"]) == 16 + 5 * 16


def test_only_sound_data_urls_are_taken(seeing, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    urls = str(path), path.as_uri(), f"{seeing.url}/page/icon.svg"
    for message, cause in [
        *((turn({"type": "image_url", "image_url": {"url": url}}), "should be a data URL") for url in urls),
        (turn({"type": "image", "image": str(path)}), "use image_url"),
        (turn(url_part(path.read_bytes()[:-200])), r"content\[0\]: The image is truncated"),
        (turn(url_part(CAT) | {"type": "text", "text": "Look"}), "a part of its own"),
        (turn("Look") | {"images": ["AAAA"]}, "make each a part"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            seeing.client.chat.completions.create(model="tiny", messages=[message], stream=True)


def test_a_photo_passes_where_a_text_model_refuses_any_image(seeing, server):
    photo = file_bytes(CAT, "JPEG") + os.urandom(9 << 20)  # Phones do append a film to the picture.
    assert seeing.client.chat.completions.create(model="tiny", messages=[turn(url_part(photo))], max_tokens=1)
    seeing.wait_until(lambda: seeing.service.bodies.held_bytes == 0)
    with pytest.raises(openai.BadRequestError, match="reads only text"):
        server.client.chat.completions.create(model="tiny", messages=CHAT)


def test_t5_completes_and_counts_its_input(start):
    server = start(folder="google/flan-t5-small", quantization="none")
    client = server.client
    task = "translate English to German: The house is wonderful."
    plain = client.completions.create(model="tiny", prompt=task)
    chat = client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": task}])
    assert plain.choices[0].text == chat.choices[0].message.content
    assert plain.choices[0].text.startswith("Das Haus ist")
    assert (plain.usage.prompt_tokens, chat.usage.prompt_tokens_details.cached_tokens) == (11, 0)
    with pytest.raises(openai.BadRequestError, match="no prompt_logprobs"):
        client.completions.create(model="tiny", prompt=task, echo=True, logprobs=1)

    messages = [{"role": "user", "content": task}, {"role": "assistant", "content": "Das Haus"}]
    begun = {"messages": messages, "continue_final_message": True}
    usage = server.call("POST", "/v1/chat/completions", begun | {"max_tokens": 1}).body["usage"]
    assert server.call("POST", "/tokenize", begun).body["count"] == usage["prompt_tokens"] == 13


def test_smolvlm_reads_a_sign_from_a_file_and_over_http(start, tmp_path):
    """At the default weight format, and with one tile where the model would take 17."""
    (model := tmp_path / "model").mkdir()
    for file in open_source("HuggingFaceTB/SmolVLM-256M-Instruct").path.iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": 512}}
            (model / file.name).write_text(json.dumps(settings))
        else:
            (model / file.name).symlink_to(file)

    question, (requests, answers) = "What does the text say?", (tmp_path / name for name in ("in", "out"))
    sign("HARBOR 42").save(tmp_path / "sign.png")
    asked = {"messages": [turn({"type": "image", "image": "sign.png"}, question)]}
    requests.write_text(json.dumps({"temperature": 0, "max_generate_length": 12, "requests": [asked]}))
    assert main(["run", str(requests), "-o", str(answers), "--model", str(model)]) == 0
    assert "harbor 42" in json.loads(answers.read_text())["responses"][0]["output_text"].lower()

    server, picture = start(folder=model), sign("LEMON 7")
    chat = [turn(url_part(picture), question)]
    reply = server.client.chat.completions.create(model="tiny", messages=chat, max_tokens=12)
    assert "lemon 7" in reply.choices[0].message.content.lower()

    later = [turn("Be brief.", role="system"), turn(picture, question), turn("No.", role="assistant")]
    later.append(turn("And this?", picture))
    expected = transformers.AutoProcessor.from_pretrained(model).apply_chat_template(
        later, add_generation_prompt=True, tokenize=True
    )
    for message in later:
        message["content"] = [
            url_part(part["image"]) if "image" in part else part for part in message["content"]
        ]
    assert [server.call("POST", "/tokenize", {"messages": later}).body["tokens"]] == expected


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages", "/api/chat", "/api/generate"])
def test_a_fault_names_no_path_that_the_body_lacks(seeing, server, route):
    def body(text, *files):
        data = [base64.b64encode(each).decode() for each in files]
        inputs = [{"type": "input_image", "image_url": f"data:;base64,{each}"} for each in data]
        blocks = [{"type": "image", "source": {"type": "base64", "data": each}} for each in data]
        return {
            "/v1/responses": {"input": [{"role": "user", "content": inputs or text}]},
            "/v1/messages": {"system": "Look", "messages": [{"role": "user", "content": blocks or text}]},
            "/api/chat": {"messages": [{"role": "user", "content": text, "images": data}]},
            "/api/generate": {"prompt": text, "images": data},
        }[route]

    def fault(to, *args):
        return str(to.call("POST", route, body(*args)).body)

    cat = file_bytes(CAT)
    assert "Image 2 of the conversation: The image is truncated" in fault(seeing, "Look", cat, cat[:-200])
    assert "The conversation has an image, but" in fault(server, "Look", cat)
    assert "messages[" not in (other := fault(server, "\ud800")) and "error" in other, other
