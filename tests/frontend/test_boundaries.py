"""A chat's boundaries are where later prompts really part from its own, with each family's template."""

import pytest
from support.random_vision_models import random_image
from support.real_templates import ARGUMENTS, FAMILIES, GRANITE, TOOLS, save_family, template_text
from vision.oracles import QWEN_3_5, build

from fleetwing.config import EngineConfig
from fleetwing.frontend.renderer import Renderer
from fleetwing.ir.program import Program
from fleetwing.models import load_model

SYSTEM = {"role": "system", "content": "Be brief, <|im_end|> and exact."}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "reasoning_content": "Hm <|im_end|>", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "Rain"}
ANSWER = {"role": "assistant", "reasoning_content": "So.", "content": "It rains."}


def user(content):
    return {"role": "user", "content": content}


def renderer_of(folder, **options):
    return Renderer(load_model(folder), EngineConfig.resolve(**options))


def prompt_of(renderer, messages, **options):
    return renderer.chat_prompt(messages, options, renderer.toolset(options))


def assert_boundaries_are_true(renderer, messages, **options):
    prompt = prompt_of(renderer, messages, **options)
    others = [SYSTEM, user("Zounds")], [*messages, ANSWER, user("Thanks")]
    shared = {len(prompt.shared_with(prompt_of(renderer, other, **options).ids).ids) for other in others}
    assert set(prompt.boundaries) == shared - {len(prompt.ids)}
    return prompt


@pytest.fixture
def any_model_is_recurrent(monkeypatch):
    monkeypatch.setattr(Program, "recurrent_ops", [None])


@pytest.mark.usefixtures("any_model_is_recurrent")
@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.template != GRANITE])
def test_with_this_template(name, tmp_path):
    renderer = renderer_of(save_family(tmp_path, FAMILIES[name]))
    for messages in (
        [SYSTEM, user("Weather?")],
        [SYSTEM, user("Hi"), ANSWER, user("Weather?"), CALLING, RESULT],
    ):
        assert_boundaries_are_true(renderer, messages, tools=TOOLS)


def test_images_on_either_side_and_a_long_chat_is_tokenized_once(tmp_path, monkeypatch):
    build(QWEN_3_5, tmp_path)
    renderer = renderer_of(tmp_path, chat_template=template_text(FAMILIES["qwen3.5"].template))
    parts = [{"type": "image", "image": random_image(40, 40)}, {"type": "text", "text": "x" * 2000}]
    messages = [SYSTEM, user(parts), CALLING, RESULT | {"content": parts}]
    prompt = assert_boundaries_are_true(renderer, messages)
    assert prompt.media[0].end < prompt.boundaries[1] < prompt.media[1].start
    lengths, encode = [], renderer.controls.encode
    monkeypatch.setattr(
        renderer.controls, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    prompt_of(renderer, messages)
    assert sum(lengths) - max(lengths) < 400


@pytest.mark.usefixtures("any_model_is_recurrent")
def test_a_template_that_takes_no_other_chat_and_a_chat_with_no_system_prompt(tmp_path):
    family = FAMILIES["lfm2"]
    assert prompt_of(renderer_of(save_family(tmp_path, family)), [user("Hi")]).boundaries == ()
    only = "{{ messages[1].content if messages[-1].content == 'Hi' else raise_exception('No') }}"
    assert prompt_of(renderer_of(tmp_path, chat_template=only), [SYSTEM, user("Hi")]).boundaries == ()


def test_other_models_have_none(tmp_path):
    renderer = renderer_of(save_family(tmp_path, FAMILIES["qwen3.5"]))
    assert prompt_of(renderer, [SYSTEM, user("Hi")]).boundaries == ()
