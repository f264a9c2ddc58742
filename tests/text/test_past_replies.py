"""Every reply that we give can be sent back, even where the model's template would refuse it."""

import pytest
from support.chat_models import save_chat_model, small_tokenizer

from fleetwing import LLM, SamplingParams

# Like Llama 3.1's: one call in a message, written with "parameters".
ONE_CALL = (
    "{% for m in messages %}({{ m.role }}){% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
# Like Gemma's: no tools and no system role, and the roles take turns.
TAKES_TURNS = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}({{ m.role }}){{ m.content }}{% endfor %}"
)
# Like Mistral's: calls and results do not count as turns. It also reads the arguments one by one.
SKIPS_CALLS = (
    "{% set seen = namespace(turns=0) %}{% for m in messages %}({{ m.role }})"
    "{% if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    "{{ {'name': call.function.name, 'arguments': dict(call.function.arguments | items)} | tojson }};"
    "{% endfor %}]"
    "{% else %}{{ m.content }}{% if m.role != 'tool' %}"
    "{% if (m.role == 'user') != (seen.turns is even) %}{{ raise_exception('Take turns') }}{% endif %}"
    "{% set seen.turns = seen.turns + 1 %}{% endif %}{% endif %}{% endfor %}"
)
NEEDS_WORDS = TAKES_TURNS.replace("{{ m.content }}", "{{ m.content or raise_exception('Empty') }}")

ASK, AGAIN = ({"role": "user", "content": text} for text in ("Q", "More"))
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "R"}
CALLED = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
RETURNED = "<tool_response>\nR\n</tool_response>"


def calling(*arguments):
    calls = [{"id": "call_1", "function": {"name": "f", "arguments": text}} for text in arguments]
    return {"role": "assistant", "content": None, "tool_calls": calls}


ONE, TWO, CUT = calling('{"x": 1}'), calling('{"x": 1}', '{"x": 2}'), calling('{"x": "a')
CASES = {
    "two calls": (
        ONE_CALL,
        [ASK, TWO, RESULT, RESULT],
        '(user)Q(assistant){"name": "f", "parameters": {"x": 1}}; {"name": "f", "parameters": {"x": 2}}'
        "(tool)R(tool)R",
    ),
    "no calls": (ONE_CALL, [ASK, calling() | {"content": "A"}, AGAIN], "(user)Q(assistant)A(user)More"),
    "user after result": (
        TAKES_TURNS,
        [ASK, ONE, RESULT, AGAIN],
        f"(user)Q(assistant){CALLED}(user){RETURNED}\n\nMore",
    ),
    "user after native result": (
        SKIPS_CALLS,
        [ASK, TWO, RESULT, RESULT, AGAIN],
        '(user)Q(assistant)[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}};'
        '{"name": "f", "arguments": {"x": 2}};](tool)R(tool)R(assistant)(user)More',
    ),
    "cut call": (
        SKIPS_CALLS,
        [ASK, CUT, AGAIN],
        '(user)Q(assistant)[TOOL_CALLS][{"name": "f", "arguments": {"x": "a}](user)More',
    ),
    "empty reply": (
        NEEDS_WORDS,
        [ASK, {"role": "assistant", "content": None, "reasoning_content": "Hm"}, AGAIN],
        "(user)Q\n\nMore",
    ),
    "long runs": (
        TAKES_TURNS,
        [ASK, AGAIN, ASK, ONE, RESULT, RESULT, RESULT],
        f"(user)Q\n\nMore\n\nQ(assistant){CALLED}(user){RETURNED}\n{RETURNED}\n{RETURNED}",
    ),
    "system": (TAKES_TURNS, [{"role": "system", "content": "S"}, ASK], "(user)S\n\nQ"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_chat_is_put_in_a_form_that_the_template_takes(tmp_path, case):
    template, messages, expected = CASES[case]
    with LLM(save_chat_model(tmp_path, template), threads=1, quantization="none") as llm:
        [result] = llm.chat(messages, SamplingParams(max_tokens=1))
    assert result.error is None
    assert result.prompt_token_ids == small_tokenizer().encode(expected).ids


def test_a_chat_that_fits_in_no_form_gets_the_templates_own_reason(tmp_path):
    with LLM(save_chat_model(tmp_path, TAKES_TURNS), threads=1, quantization="none") as llm:
        [result] = llm.chat([{"role": "assistant", "content": "A"}, ASK], SamplingParams(max_tokens=1))
    assert "Roles must alternate" in result.error
