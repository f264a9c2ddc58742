"""Images through `LLM`, on random models with tiles and with three-axis positions."""

import asyncio
import base64
import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from speculation.drafts import save_random_head
from support.pictures import file_bytes, turn, url_part
from support.random_models import save_random_llama
from support.random_vision_models import (
    VOCAB_SIZE,
    random_image,
    save_random_qwen_vl,
    save_random_smolvlm,
    save_tokenizer,
)

from fleetwing import LLM, AsyncLLM, ConfigError, RequestError, SamplingParams
from fleetwing.frontend.vision import image_loader
from fleetwing.sources.vocab_map import write_vocab_map
from fleetwing.speculation.drafters.model import DraftModel

CAT, DOG, WIDE = random_image(48, 48, 1), random_image(48, 48, 2), random_image(90, 30, 3)
GREEDY = SamplingParams(max_tokens=24, temperature=0, logprobs=2, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=1.0, seed=1)
FEW_TOKENS = [20, 21, 22, 23]
FIRST = [turn(CAT, "What is this?")]
LATER = [*FIRST, {"role": "assistant", "content": "A cat."}, turn("And these?", WIDE, DOG)]
REQUESTS = [
    (FIRST, GREEDY),
    ([turn(DOG, "What is this?")], GREEDY),
    (LATER, replace(SAMPLED, n=2)),
    ([{"role": "user", "content": "No picture."}], SAMPLED),
    ([turn(WIDE)], replace(GREEDY, beam_width=3, max_tokens=8)),
    (FIRST, replace(SAMPLED, adapter="tower")),
    (FIRST, replace(GREEDY, prompt_logprobs=0)),
]
TREE = {"draft_top_k": 4, "draft_steps": 3, "draft_tree_size": 16}


@pytest.fixture(scope="module", params=["smolvlm", "qwen3_vl"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smolvlm":
        save_random_smolvlm(folder)
        layer = "model.vision_model.encoder.layers.0.self_attn.out_proj"
    else:
        save_random_qwen_vl(folder, version="3")
        layer = "model.visual.blocks.0.attn.proj"
    rng, shapes = np.random.default_rng(0), {"lora_A": (4, 32), "lora_B": (32, 4)}
    factors = {f"base_model.model.{layer}.{n}.weight": rng.normal(0, 0.3, s) for n, s in shapes.items()}
    (folder / "tower").mkdir()
    save_file(
        {n: v.astype(np.float32) for n, v in factors.items()}, folder / "tower/adapter_model.safetensors"
    )
    (folder / "tower/adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    )
    return folder


def start(folder, **options):
    return LLM(folder, threads=1, adapters={"tower": folder / "tower"}, **{"speculation": "off"} | options)


def answers(results):
    assert [result.error for result in results] == [None] * len(results)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def ask_all(llm):
    return llm.chat(*map(list, zip(*REQUESTS, strict=True)))


@pytest.fixture(scope="module")
def llm(folder):
    with start(folder, prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    return answers([llm.chat(*request)[0] for request in REQUESTS])


def test_the_answer_follows_the_image_and_the_towers_adapter(llm, alone):
    assert alone[0] != alone[1]
    assert answers(llm.chat(FIRST, SAMPLED)) != [alone[5]]


@pytest.mark.parametrize("step_tokens", [7, 512])
def test_batches_chunks_and_the_cache_change_nothing(folder, alone, step_tokens):
    with start(folder, max_step_tokens=step_tokens) as llm:
        assert answers(ask_all(llm)) == alone
        encoded = llm.profile()["multimodal"]
        again = ask_all(llm)
        assert llm.profile()["multimodal"] == encoded
    assert answers(again) == alone
    assert again[2].num_cached_tokens == len(again[2].prompt_token_ids) - 1
    assert encoded["total_images"] == 4  # The cat is seen once more, through the adapter.


def test_preemption_changes_nothing(folder, llm):
    chats, params = [[turn(each, "Go on")] for each in (CAT, DOG, WIDE)], replace(SAMPLED, max_tokens=130)
    with start(folder, kv_cache_tokens=416, prefix_caching=False) as tight:
        assert answers(tight.chat(chats, params)) == answers(llm.chat(chats, params))
        assert tight.cache_stats().preemptions


def test_equal_placeholders_share_no_block_in_memory_or_on_disk(folder, alone, tmp_path):
    with start(folder, kv_cache_dir=tmp_path) as llm:
        [cat] = llm.chat(*REQUESTS[0])
    with start(folder, kv_cache_dir=tmp_path) as llm:
        [dog], [cat_again] = llm.chat(*REQUESTS[1]), llm.chat(*REQUESTS[0])
    assert answers([cat_again, dog]) == alone[:2]
    assert dog.prompt_token_ids == cat.prompt_token_ids
    assert dog.num_cached_tokens == 0
    assert cat_again.num_cached_tokens == (len(cat.prompt_token_ids) - 1) // 32 * 32


def test_the_disk_keeps_apart_towers_that_differ_only_in_what_the_processor_reads(tmp_path):
    def cached_tokens(folder):
        with LLM(folder, threads=1, speculation="off", kv_cache_dir=tmp_path / "kv") as llm:
            return llm.chat(FIRST, replace(GREEDY, max_tokens=1))[0].num_cached_tokens

    windowed, placed = (save_random_qwen_vl(tmp_path / version, version=version) for version in ("2.5", "3"))
    assert [cached_tokens(each) > 0 for each in (windowed, placed, placed)] == [False, False, True]
    config = windowed / "config.json"
    config.write_text(config.read_text().replace('"window_size": 16', '"window_size": 24'))
    tensors = load_file(placed / "model.safetensors")
    tensors["model.visual.pos_embed.weight"] *= 2
    save_file(tensors, placed / "model.safetensors")
    assert [cached_tokens(each) for each in (windowed, placed)] == [0, 0]


def test_blocks_that_wait_for_a_later_tile_are_counted_once(llm):
    [result] = llm.chat(LATER, replace(GREEDY, max_tokens=1))
    assert result.metrics.allocated_blocks == result.metrics.new_blocks == result.metrics.missed_blocks


def test_a_pinned_image_is_not_encoded_again(folder, alone):
    with start(folder) as llm, llm.pin_prefix(FIRST) as pin:
        encoded = llm.profile()["multimodal"]
        [result] = llm.chat(*REQUESTS[0])
        assert result.num_cached_tokens >= pin.num_tokens - 1 > encoded["total_image_tokens"]
        assert (answers([result]), llm.profile()["multimodal"]) == (alone[:1], encoded)


@pytest.fixture(scope="module")
def drafts(folder):
    text = save_random_llama(folder / "text", vocab_size=VOCAB_SIZE)
    save_tokenizer(text, "smolvlm")
    layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
    head = save_random_head(folder / "head", text, FEW_TOKENS, **layers)
    return {"lookup": None, "draft": folder, "eagle": head}


@pytest.mark.parametrize("drafter", ["lookup", "draft", "eagle"])
def test_drafts_are_accepted_and_change_nothing(folder, drafts, drafter, tmp_path):
    """With so few tokens to choose from, even a random draft is often right."""
    (few := tmp_path / "few.safetensors").write_bytes(write_vocab_map(FEW_TOKENS))
    with (
        start(folder, vocab_map=few) as plain,
        start(folder, vocab_map=few, speculation=drafter, draft_model=drafts[drafter], **TREE) as fast,
    ):
        assert answers(results := ask_all(fast)) == answers(ask_all(plain))
    assert results[2].metrics.tokens_per_step > 1


def test_a_head_does_not_reuse_what_it_made_of_another_image(folder, drafts, monkeypatch):
    reused, follow = [], DraftModel._follow

    def spy(self, track):
        follower = follow(self, track)
        reused.append(follower.blocks.reused)
        return follower

    monkeypatch.setattr(DraftModel, "_follow", spy)
    with start(folder, speculation="eagle", draft_model=drafts["eagle"], **TREE) as llm:
        found = []
        for picture in CAT, DOG, CAT:
            llm.chat([turn(picture, "What is this?")], GREEDY)
            found.append(reused[-1])
    assert found[1] < 10 < 40 < found[2]


def test_every_form_of_one_image_gives_one_answer(llm, alone, tmp_path):
    CAT.save(path := tmp_path / "a cat.png")
    data = path.read_bytes()
    urls = [
        f"data:image/png;base64,{base64.encodebytes(data).decode()}",
        f"DATA:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
    ]
    forms = [path, data, url_part(CAT), {"type": "image_url", "image_url": urls[0], "text": None}]
    forms += [{"type": "image", "image": named} for named in (str(path), path.as_uri(), urls[1])]
    question = {"type": "text", "text": "What is this?", "image": None}
    assert answers(llm.chat([[turn(form, question)] for form in forms], GREEDY)) == alone[:1] * len(forms)
    assert list(llm.stream(*REQUESTS[0]))[-1].result.outputs == alone[0][0]


def test_a_bad_image_fails_its_own_request_with_the_cause(llm, alone, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    bad = [
        (tmp_path / "none.png", "none.png does not exist"),
        (file_bytes(CAT)[:-200], "truncated"),
        (url_part(b"not a picture"), "none of these formats"),
        (file_bytes(CAT.convert("1").resize((70_000, 1))), "too large"),
        ({"type": "image", "image": "https://example.invalid/cat.png"}, "never fetched"),
        ({"type": "image_url", "image_url": {"url": str(path)}}, "must be a data URL"),
        ({"type": "image_url", "image_url": {"url": path.as_uri()}}, "must be a data URL"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,@@"}}, "not valid base64"),
        ({"type": "image"}, "needs an 'image'"),
        ({"type": "text", "text": "Look", "image": path}, "a part of its own"),
        (7, "not int"),
    ]
    *failed, good = llm.chat([*([turn(DOG, each)] for each, _ in bad), FIRST], GREEDY)
    for result, (_, cause) in zip(failed, bad, strict=True):
        assert cause in result.error
        assert result.error.startswith("messages[0].content[1]")
    assert answers([good]) == alone[:1]
    with pytest.raises(RequestError, match="'images'"):
        llm.stream([{"role": "user", "content": "Look", "images": [path]}])


def test_images_beyond_the_context_are_not_even_read(folder, tmp_path):
    with start(folder, max_model_len=100) as llm:
        [result] = llm.chat([turn(*[CAT] * 4, tmp_path / "none.png")])
    assert "maximum context length is 100" in result.error


def test_a_tool_may_answer_with_an_image(llm):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}
    chats = [[turn("Look"), call, turn("Seen:", each, role="tool")] for each in (CAT, DOG)]
    cat, dog = answers(llm.chat(chats, GREEDY))
    assert cat != dog


def test_a_template_that_takes_only_parts_gets_strings_as_parts(folder):
    template = "{% for m in messages %}{% for part in m.content %}{{ part['text'] }}{% endfor %}{% endfor %}"
    with start(folder, chat_template=template) as llm:
        [chat], [plain] = llm.chat([{"role": "user", "content": "Hi"}], GREEDY), llm.generate("Hi", GREEDY)
        assert chat.prompt_token_ids == plain.prompt_token_ids
        assert "left an image out" in llm.chat(FIRST)[0].error


def test_the_event_loop_reads_no_image(folder, alone, monkeypatch):
    threads, read = set(), image_loader.load_image
    monkeypatch.setattr(
        image_loader, "load_image", lambda *given: threads.add(threading.current_thread()) or read(*given)
    )

    async def ask():
        async with AsyncLLM(folder, threads=1) as llm, await llm.pin_prefix(FIRST):
            return [
                *await llm.chat(*REQUESTS[0]),
                [each async for each in llm.stream(*REQUESTS[1])][-1].result,
            ]

    assert answers(asyncio.run(ask())) == alone[:2]
    assert threads and threading.main_thread() not in threads


def test_sinks_are_refused_only_with_three_axes(folder):
    if "qwen" in folder.name:
        with pytest.raises(ConfigError, match=r"sink_tokens.*three axes"):
            start(folder, attention_window=48, sink_tokens=4)
    window = {"attention_window": 48, "sink_tokens": 0 if "qwen" in folder.name else 4}
    with start(folder, **window) as whole, start(folder, max_step_tokens=9, **window) as chunked:
        assert answers(whole.chat(LATER, GREEDY)) == answers(chunked.chat(LATER, GREEDY))
