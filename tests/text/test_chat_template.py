import copy
import json

import pytest
from transformers import AutoTokenizer

from fleetwing import ConfigError, ModelError, RequestError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources.huggingface import HuggingFaceSource

STYLES = {
    "brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content.strip() }}"
        "{{ eos_token }}{% else %}[{{ m.role }}] {{ m.content | trim }} [/]{% endif %}{% endfor %}"
    ),
    "indented": """
{{- bos_token }}
{% set state = namespace(turns=0) %}
Year {{ strftime_now('%Y') }}
{% for m in messages %}
    {% if m.role == 'system' %}
        {% continue %}
    {% elif loop.index > 9 %}
        {% break %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ state.turns ~ '/' ~ loop.length }} {{ '%s:' % m.role }} {{ '{}'.format(m.content) }}
{% endfor %}
{% if add_generation_prompt %}
    {{ '-' * 3 }} assistant{{ ' (quiet)' if enable_thinking is false }}:
{% endif %}
""",
    "generation": (
        "{% macro head(role) %}<{{ role | upper }}>{% endmacro %}{% for m in messages %}{{ head(m.role) }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
        "{% else %}{% set body %}{{ m.content | indent(2) }}{% endset %}{{ body }}{% endif %}{% endfor %}"
    ),
    "tools": (
        "{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}{% for m in messages %}"
        "{% if m.content is string %}{{ m.content }}{% elif m.content is defined %}"
        "{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}|{% endfor %}"
    ),
}
USER = {"role": "user", "content": "Héllo <b> & 'you'\n🦜"}
CHAT = [{"role": "system", "content": " be brief "}, USER, {"role": "assistant", "content": "the answer is "}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]}]
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "f", "arguments": {"z": "<é>", "a": None}}}],
}


def set_templates(folder, value):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": value}))


def assert_same_as_transformers(folder, messages, variables=None, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    theirs = AutoTokenizer.from_pretrained(folder)
    before = copy.deepcopy(messages)
    text = ChatTemplate(HuggingFaceSource(folder)).render(messages, chat_template_kwargs=variables, **options)
    assert messages == before
    options |= variables or {}
    assert text == theirs.apply_chat_template(messages, tokenize=False, **options)
    ids = theirs.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
    assert Tokenizer(HuggingFaceSource(folder)).encode(text, add_special_tokens=False) == ids


@pytest.mark.parametrize("style", STYLES)
def test_styles_render_as_in_transformers(sentencepiece_folder, style):
    set_templates(sentencepiece_folder, STYLES[style])
    assert_same_as_transformers(sentencepiece_folder, [USER])
    assert_same_as_transformers(sentencepiece_folder, [*CHAT, USER], {"enable_thinking": False})
    assert_same_as_transformers(sentencepiece_folder, CHAT, add_generation_prompt=False)
    assert_same_as_transformers(sentencepiece_folder, CHAT, continue_final_message=True)


def test_a_real_template_renders_as_in_transformers(smol_folder):
    assert_same_as_transformers(smol_folder, [USER])
    assert_same_as_transformers(smol_folder, CHAT, continue_final_message=True)


def test_tools_parts_and_null_content_render_as_in_transformers(sentencepiece_folder):
    set_templates(sentencepiece_folder, STYLES["tools"])
    assert_same_as_transformers(sentencepiece_folder, [USER, CALL], {"tools": [{"z": "<é>", "a": [1.5]}]})
    assert_same_as_transformers(sentencepiece_folder, PARTS)
    assert_same_as_transformers(sentencepiece_folder, PARTS, continue_final_message=True)


@pytest.mark.parametrize("source", [None, STYLES["brackets"]])
def test_a_template_made_for_strings_is_given_strings(smol_folder, source):
    render = ChatTemplate(HuggingFaceSource(smol_folder), source).render
    assert render(PARTS) == render([{"role": "user", "content": "one \ntwo"}])
    assert render([USER, CALL]) == render([USER, CALL | {"content": ""}])


def test_named_templates_and_template_files(sentencepiece_folder):
    folder = sentencepiece_folder
    set_templates(folder, [{"name": name, "template": name} for name in ("default", "tool_use", "rag")])
    assert_same_as_transformers(folder, [USER])
    assert_same_as_transformers(folder, [USER], {"tools": [{}]})
    assert ChatTemplate(HuggingFaceSource(folder), "rag").render([USER]) == "rag"

    (folder / "chat_template.jinja").write_text("from a file")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools from a file")
    assert_same_as_transformers(folder, [USER])
    assert_same_as_transformers(folder, [USER], {"tools": [{}]})


def test_special_tokens_may_come_from_their_own_file(sentencepiece_folder):
    set_templates(sentencepiece_folder, "{{ unk_token }}")
    (sentencepiece_folder / "special_tokens_map.json").write_text('{"unk_token": "<unk>"}')
    assert_same_as_transformers(sentencepiece_folder, [USER])


def test_an_override_is_text_or_a_file(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text("é{{ messages | length }}", encoding="utf-8-sig")
    for override in (path, str(path), "é{{ messages | length }}"):
        assert ChatTemplate(HuggingFaceSource(tmp_path), override).render(CHAT) == "é3"
    with pytest.raises(ConfigError, match=r"missing\.jinja"):
        ChatTemplate(HuggingFaceSource(tmp_path), "missing.jinja")
    with pytest.raises(ConfigError, match="line 2"):
        ChatTemplate(HuggingFaceSource(tmp_path), "\n{% for %}")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has no {{"), ("{{ m }} é".encode("cp1252"), "save it as UTF-8"), (None, "the model's own")],
)
def test_an_override_that_is_no_template_is_refused_at_once(tmp_path, content, message):
    path = tmp_path / "mine.jinja"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        ChatTemplate(HuggingFaceSource(tmp_path), path if content is not None else "~no-such-user/chatml")


def test_a_missing_or_broken_template_fails_only_when_used(sentencepiece_folder):
    for value, error, message in [
        (None, RequestError, "no chat template"),
        ([{"name": "rag", "template": "x"}], RequestError, "one of: rag"),
        ("{% if %}", ModelError, "not valid at line 1"),
        ("{{ raise_exception('roles must alternate') }}", RequestError, "roles must alternate"),
    ]:
        set_templates(sentencepiece_folder, value)
        template = ChatTemplate(HuggingFaceSource(sentencepiece_folder))
        with pytest.raises(error, match=message):
            template.render([USER])


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "one or more messages"),
        ("Hi", {}, "one or more messages"),
        ([USER, "Hi"], {}, r"messages\[1\] must be a dict"),
        ([{"content": "Hi"}], {}, "needs a 'role'"),
        ([{"role": "user", "Content": "Hi"}], {}, "has no 'content'"),
        ([{"role": "user", "content": 7}], {}, "must be a string or a list"),
        ([{"role": "user", "content": ["Hi"]}], {}, r"content\[0\] must be a dict"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "needs a 'text'"),
        ([{"role": "user", "content": [{"type": "image", "image": object()}]}], {}, "no place for an image"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "'input_audio'"),
        ([USER | {"extra": object()}], {}, "not JSON data"),
        ([USER | {"extra": nested(100)}], {}, "nested"),
        ([{"role": "user", "content": None}], {"continue_final_message": True}, "no content"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "both"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "argument of its own"),
        (CHAT, {"chat_template_kwargs": "x"}, "must be a dict"),
    ],
)
def test_bad_messages_are_named(smol_folder, messages, options, message):
    with pytest.raises(RequestError, match=message):
        ChatTemplate(HuggingFaceSource(smol_folder)).render(messages, **options)
