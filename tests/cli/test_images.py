"""Images and T5 through request files and the commands."""

import json
from pathlib import Path

import pytest
from support.pictures import turn, url_part
from support.random_vision_models import random_image, save_random_qwen_vl

from fleetwing import LLM, SamplingParams
from fleetwing.batch.edge_llm import FAILURE_TEXT

CAT, DOG = random_image(48, 48, 1), random_image(48, 48, 2)
FLAN = "google/flan-t5-small"


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return save_random_qwen_vl(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def answer(tiny_folder):
    with LLM(tiny_folder, threads=1) as llm:
        params = SamplingParams(max_tokens=12, temperature=0)
        yield lambda *messages: llm.chat(messages, params)[0].outputs[0].text


def about(image, **keys):
    return {"messages": [turn({"type": "image", "image": image}, "What?")], **keys}


def test_paths_are_found_and_a_bad_one_fails_alone(fleetwing, tiny_folder, write_requests, responses, answer):
    Path("job/photos").mkdir(parents=True)
    CAT.save("job/photos/cat.png")
    DOG.save("dog.png")
    Path("broken.png").write_bytes(Path("dog.png").read_bytes()[:300])
    names = ["photos/cat.png", "photos\\cat.png", "dog.png", "none.png", "broken.png"]
    write_requests(*map(about, names), {"messages": [turn(url_part(DOG), "What?")]}, max_generate_length=12)
    Path("in.json").rename("job/in.json")
    assert fleetwing("run", "job/in.json", "-o", "out.json", "--model", tiny_folder).code == 1

    cat, dog = answer(turn(CAT, "What?")), answer(turn(DOG, "What?"))
    assert cat != dog
    assert [each["output_text"] for each in responses()] == [cat, cat, dog, FAILURE_TEXT, FAILURE_TEXT, dog]
    assert "none.png does not exist" in responses()[3]["error"]
    assert "broken.png is truncated" in responses()[4]["error"]
    assert responses()[0]["messages"] == about(names[0])["messages"]


def test_resuming_goes_by_a_pictures_content(run, write_requests, responses, answer):
    CAT.save("a.png")
    DOG.save("b.png")
    write_requests(about("a.png"), about("b.png"), max_generate_length=12)
    assert run().code == 0
    Path("a.png").rename("moved.png")
    (other := random_image(48, 48, 3)).save("b.png")
    write_requests(about("moved.png"), about("b.png"), max_generate_length=12)
    assert "1 of them kept" in run("--resume").out
    assert [each["output_text"] for each in responses()] == [answer(turn(it, "What?")) for it in (CAT, other)]


@pytest.mark.parametrize(("policy", "runs"), [(None, 2), ("use_cache", 1)])
def test_llm_inference_profiles_the_tower_after_a_warm_up(llm_inference, write_requests, policy, runs):
    CAT.save("cat.png")
    write_requests(about("cat.png"), about("cat.png"), context_cache_lookup_policy=policy)
    ran = llm_inference(
        "--multimodalEngineDir=vit", "--warmup=1", "--dumpProfile", "--profileOutputFile=p.json"
    )
    profile = json.loads(Path("p.json").read_text())
    assert ran.code == 0 and "multimodal_processing" in ran.out
    assert f"Images       {runs}, of {36 * runs} tokens" in ran.out
    assert profile["multimodal"].pop("average_time_per_token_ms") > 0
    assert profile["multimodal"] == {
        "total_runs": runs,
        "total_images": runs,
        "total_image_tokens": 36 * runs,
        "total_multimodal_tokens": 36 * runs,
    }


def test_without_the_template_a_picture_keeps_its_place_and_can_be_pinned(run, write_requests, responses):
    CAT.save("cat.png")
    messages = [turn("See ", {"type": "image", "image": "cat.png"}, role="system"), turn(" now")]
    write_requests({"messages": messages, "save_system_prompt_kv_cache": True}, apply_chat_template=False)
    assert "46 prompt tokens, 42 of them cached" in run("--debug").err
    assert (
        responses()[0]["formatted_complete_request"] == "See <|vision_start|><|image_pad|><|vision_end|> now"
    )


def test_openai_batch_files_take_only_data_urls(run, answer):
    CAT.save("cat.png")
    bodies = [{"messages": [turn(url_part(CAT), "What?")], "max_tokens": 12}, about("cat.png")]
    lines = [{"custom_id": str(i), "url": "/v1/chat/completions", "body": b} for i, b in enumerate(bodies)]
    Path("in.json").write_text("\n".join(map(json.dumps, lines)))
    assert run().code == 1
    good, bad = map(json.loads, Path("out.json").read_text().splitlines())
    assert good["response"]["body"]["choices"][0]["message"]["content"] == answer(turn(CAT, "What?"))
    assert "use image_url, with a data URL" in bad["error"]["message"]


def test_chat_attaches_pictures_to_the_next_turn(fleetwing, tiny_folder, stdin, answer):
    CAT.save("cat.png")
    DOG.save("my dog.png")
    stdin("One\n/image none.png\nLost\n/image 'my dog.png'\nTwo\n")
    ran = fleetwing("chat", "--model", tiny_folder, "--max-tokens", 12, "--image", "cat.png")
    first = answer(turn(CAT, "One"))
    second = answer(turn(CAT, "One"), turn(first, role="assistant"), turn(DOG, "Two"))
    assert ran.out.replace("\n>>> ", "") == f"{first}\n{second}\n\n"
    assert "none.png does not exist" in ran.err


def test_bench_times_a_vision_models_text(fleetwing, tiny_folder):
    sizes = ("--prompt-tokens", 32, "--context-tokens", 64, "--batch-sizes", 2)
    ran = fleetwing("bench", "--model", tiny_folder, "--seconds", 0, "--threads", 1, *sizes)
    assert ran.code == 0 and "Decode 2 x 128" in ran.out


def test_t5_answers_a_file_and_is_measured(fleetwing, write_requests, responses):
    write_requests("translate English to German: The house is wonderful.", max_generate_length=16)
    assert fleetwing("run", "in.json", "-o", "out.json", "--model", FLAN, "--quantization", "none").code == 0
    assert responses()[0]["output_text"].startswith("Das Haus ist")
    sizes = ("--prompt-tokens", 32, "--context-tokens", 64, "--batch-sizes", 2, "--seconds", 0)
    ran = fleetwing("bench", "--model", FLAN, "--quantization", "none", "--threads", 1, *sizes)
    assert ran.code == 0 and "Decode 2 x 128" in ran.out and "encoder attention" in ran.out
    Path("text.txt").write_text("The house is wonderful. " * 8)
    ran = fleetwing("eval", "text.txt", "--model", FLAN, "--quantization", "none", "--chunk-tokens", 16)
    assert ran.code == 0 and "tokens scored" in ran.out
