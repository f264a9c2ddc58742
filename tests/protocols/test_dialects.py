"""What clients of OpenAI, of Anthropic and of other servers send: honoured, or refused by name."""

import re
import types
import typing
from collections.abc import Iterable

import pytest
from anthropic.types import message_create_params as message_types
from openai.types import completion_create_params as completion_types
from openai.types.chat import completion_create_params as chat_types
from openai.types.responses import response_create_params as response_types
from typing_extensions import get_type_hints, is_typeddict

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import image_parts
from fleetwing.protocols.anthropic.body import MessagesBody, messages_validator
from fleetwing.protocols.common.protocol import HttpError, arguments_of
from fleetwing.protocols.ollama.bodies import OllamaChatBody, ollama_validator
from fleetwing.protocols.openai.bodies import ChatBody, CompletionBody, body_validator
from fleetwing.protocols.responses.body import ResponsesBody, responses_validator
from fleetwing.results import ToolCall

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "integer"}
FUNCTION = {"name": "now", "parameters": {"type": "object"}}
LARK = "tools: the format of 'now' cannot be enforced: it does not define 'now'"
TOOLS = [{"type": "function", "function": FUNCTION}]


def chat(**fields):
    return body_validator().validate(ChatBody, {"messages": HELLO} | fields).request()


def completion(**fields):
    return body_validator().validate(CompletionBody, {"prompt": "Once"} | fields).request()


def response(**fields):
    return responses_validator().validate(ResponsesBody, {"input": "Hello"} | fields).request()


def anthropic_message(**fields):
    return messages_validator().validate(MessagesBody, {"messages": HELLO} | fields).request()


def ollama_chat(**fields):
    return ollama_validator().validate(OllamaChatBody, {"messages": HELLO} | fields).request()


def examples(kind, key):
    """Values of a type, among which every key, every literal and every member of a union appears."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return list(arguments)
    if origin in (typing.Union, types.UnionType):
        return [value for each in arguments for value in examples(each, key)]
    if origin is dict or kind is object:
        return [{"5": 1} if key == "logit_bias" else {"type": "object"}]
    if origin is not None and issubclass(origin, Iterable) and arguments != (bytes,):
        return [[value] for value in examples(arguments[0], key)]
    if is_typeddict(kind):
        fields = {name: examples(each, name) for name, each in get_type_hints(kind).items()}
        marked = get_type_hints(kind, include_extras=True)
        least = {name: fields[name][0] for name in fields if "Required[" in str(marked[name])[:30]}
        return [least, *(least | {name: value} for name, values in fields.items() for value in values)]
    text = "data:image/png;base64," if key.endswith("url") else "now"
    plain = {str: [text], bool: [False, True], int: [1], float: [0.0, 1.0], type(None): [None]}
    return plain.get(kind, [])  # The rest are files, and replies that a client turns back into these types.


@pytest.mark.parametrize(
    ("read", "kind", "cannot_be_done"),
    [
        (
            chat,
            chat_types.CompletionCreateParamsStreaming,
            {"audio", "attached files", "moderation", "output other than text", "web search", LARK},
        ),
        (completion, completion_types.CompletionCreateParamsStreaming, set()),
    ],
)
def test_every_value_that_the_openai_package_declares_is_read(read, kind, cannot_be_done):
    refusals = set()
    for key, declared in get_type_hints(kind).items():
        for value in examples(declared, key):
            if (key, value) == ("prompt", None):
                continue
            try:
                read(**{key: value}, **({"logprobs": True} if key == "top_logprobs" else {}))
            except RequestError as error:
                refusals.add(str(error).partition("does not support ")[2].partition(";")[0] or str(error))
    assert refusals == cannot_be_done


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (response, response_types.ResponseCreateParamsStreaming),
        (anthropic_message, message_types.MessageCreateParamsStreaming),
    ],
)
def test_the_newer_apis_refuse_a_declared_value_only_for_what_it_asks_or_lacks(read, kind):
    """Their packages gain kinds of tools and items with each release, so those are not listed here."""
    reasons = r"does not support|type: should be one of|missing|has nothing|keeps only|does not define"
    refusals, taken = set(), 0
    for key, declared in get_type_hints(kind).items():
        for value in examples(declared, key):
            try:
                taken += bool(read(**{key: value}).messages)
            except (RequestError, HttpError) as error:
                refusals.add(str(error))
    assert [each for each in refusals if not re.search(reasons, each)] == [] and taken > 200


@pytest.mark.parametrize("read", [response, anthropic_message, ollama_chat])
@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "low", "max_tokens": 5, "exclude": True}},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}, "documents": ["a"]},
        {"include_reasoning": False, "thinking": {"type": "adaptive"}},
    ],
)
def test_every_chat_api_reads_the_fields_for_thinking_alike(read, fields):
    theirs, ours = read(**fields), chat(**fields)
    assert (theirs.chat_options, theirs.params) == (ours.chat_options, ours.params)
    assert theirs.hides_reasoning or not ours.hides_reasoning


OTHER_FORMAT = {"type": "json_schema", "schema": {"type": "string"}}
FORMAT = OTHER_FORMAT | {"schema": SCHEMA}


@pytest.mark.parametrize(
    ("read", "fields", "problem"),
    [
        (response, {"text": {"format": FORMAT}, "response_format": OTHER_FORMAT}, "differs from text.format"),
        (response, {"reasoning": {"effort": "low"}, "think": "high"}, "differs from reasoning.effort"),
        (response, {"tool_choice": {"type": "function"}}, '"type": "function", "name"'),
        (anthropic_message, {"output_config": {"format": FORMAT}, "output_format": OTHER_FORMAT}, "differs"),
        (anthropic_message, {"thinking": {"type": "enabled"}, "think": False}, "differs from thinking"),
        (anthropic_message, {"continue_final_message": True}, "use /v1/chat/completions"),
        (ollama_chat, {"prompt": "Hello"}, "use /api/generate"),
    ],
)
def test_the_newer_apis_let_no_field_lose_in_silence(read, fields, problem):
    with pytest.raises(RequestError, match=problem):
        read(**fields)


def test_only_the_line_of_the_billing_header_is_left_out():
    joined = anthropic_message(system="x-anthropic-billing-header: cch=1;\nBe brief.")
    assert joined.messages == [{"role": "system", "content": "Be brief."}, *HELLO]


def test_a_number_beyond_a_float_costs_a_call_nothing():
    call = ToolCall(index=0, name="now", arguments='{"days": 1e999, "hours": 0.5}')
    assert arguments_of(call) == {"days": "1e999", "hours": 0.5}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_tokens": -1}, {}),
        ({"n_predict": 5, "max_tokens": 5}, {"max_tokens": 5}),
        ({"max_new_tokens": 5, "min_new_tokens": 2}, {"max_tokens": 5, "min_tokens": 2}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"seed": -1}, {}),
        ({"random_seed": 3}, {"seed": 3}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"use_beam_search": True, "n": 3}, {"beam_width": 3, "n": 3, "temperature": 0}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"n_probs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"logprobs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": '{"type": "integer"}', "regex": None}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"structured_outputs": {"choice": ["a"], "json_object": False}}, {"choice": ["a"]}),
        ({"guided_regex": "a+", "guided_decoding_backend": "outlines"}, {"regex": "a+"}),
        ({"extra_body": {"guided_choice": ["yes"]}}, {"choice": ["yes"]}),
        ({"format": "json"}, {"json_schema": {"type": "object"}}),
        ({"format": SCHEMA, "keep_alive": "5m"}, {"json_schema": SCHEMA}),
        ({"options": {"num_predict": 7, "top_k": 2, "num_ctx": 4096}}, {"max_tokens": 7, "top_k": 2}),
        ({"options": ["A", "B"], "format": "essay"}, {}),
        ({"think": False}, {"enable_thinking": False}),
        ({"thinking": "off"}, {"enable_thinking": False}),
        ({"reasoning_effort": "auto", "thinking": {}, "reasoning": ""}, {}),
        ({"guided_json": {}, "guided_regex": "", "guided_choice": [], "lora_path": ""}, {}),
        (
            {"promptCacheKey": "a", "reasoningEffort": "low"},
            {"prompt_cache_key": "a", "reasoning_effort": "low"},
        ),
        ({"repetition_penalty_range": 64}, {"repeat_last_n": 64}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"enable_thinking": True, "thinking_budget": 9},
        ),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"thinking_token_budget": 9}, {"thinking_budget": 9}),
        (
            {"reasoning_effort": "medium"},
            {"enable_thinking": True, "chat_template_kwargs": {"reasoning_effort": "medium"}},
        ),
        (
            {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
            {"chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": False}},
        ),
        ({"documents": [{"text": "A"}]}, {"chat_template_kwargs": {"documents": [{"text": "A"}]}}),
        ({"tools": TOOLS, "tool_choice": "any"}, {"tools": TOOLS, "tool_choice": "required"}),
        ({"messages": [HELLO[0] | {"prefix": True}]}, {"continue_final_message": True}),
    ],
    ids=lambda fields: "+".join(fields),
)
def test_another_servers_field_asks_for_the_same_as_ours(theirs, ours):
    assert chat(**theirs) == chat(**ours)


def test_a_completion_can_run_to_the_end_of_the_context():
    request = completion(max_tokens=-1)
    assert (request.params.max_tokens, request.prompt_only) == (None, False)


def test_a_request_that_wants_no_cache_shares_a_salt_with_no_other():
    assert len({chat(cache_prompt=False).params.cache_salt for _ in range(2)} - {None}) == 2


def test_the_defaults_of_vllm_and_llama_server_change_nothing():
    vllm = {"echo": False, "add_special_tokens": False, "use_beam_search": False, "include_reasoning": True}
    vllm |= {"skip_special_tokens": True, "spaces_between_special_tokens": True, "bad_words": []}
    vllm |= {"include_stop_str_in_output": False, "request_id": "a", "session_id": "b", "stream_interval": 1}
    vllm |= {"return_token_ids": False, "truncation_side": "left", "kv_transfer_params": {}}
    llama = {"n_predict": -1, "n_keep": 0, "n_discard": 0, "n_indent": 0, "n_probs": 0, "n_cache_reuse": 0}
    llama |= {"dynatemp_range": 0, "dynatemp_exponent": 1, "xtc_probability": 0, "xtc_threshold": 0.1}
    llama |= {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1}
    llama |= {"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "typ_p": 1, "top_n_sigma": -1}
    llama |= {"adaptive_target": -1, "adaptive_decay": 0.9, "min_keep": 0, "repeat_last_n": -1, "lora": []}
    llama |= {"reasoning_format": "auto", "timings_per_token": True, "return_progress": True, "id_slot": -1}
    llama |= {"samplers": ["top_k", "temperature"], "t_max_predict_ms": -1, "backend_sampling": False}
    assert chat(**vllm, **llama) == chat(repeat_last_n=-1)


def test_a_request_can_have_the_models_own_penalty_count_every_token():
    assert chat(repeat_last_n=-1).params.repeat_last_n == -1
    assert chat(repetition_penalty_range=0).params.repeat_last_n == -1


def test_sillytaverns_completion_with_every_sampler_off_is_read():
    ours = {"max_tokens": 9, "stop": ["A:"], "repetition_penalty": 1.1}
    names = {"max_new_tokens": 9, "n_predict": 9, "stopping_strings": ["A:"], "repeat_penalty": 1.1}
    off = {"typical": 1, "tfs": 1, "top_a": 0, "adaptive_target": -0.01, "repetition_penalty_range": 0}
    off |= {"include_reasoning": True, "skip_special_tokens": True, "banned_strings": [], "nsigma": 0}
    off |= {"mirostat_mode": 0, "max_tokens_second": 0, "truncation_length": 8192, "trim_stop": True}
    assert completion(**ours, **names, **off) == completion(**ours)


def test_a_user_may_be_an_object():
    users = [chat(user={"id": id}).params.cache_user for id in (1, 1, 2)]
    assert users[0] == users[1] != users[2]


CALL = {"type": "function", "function": {"name": "now", "arguments": '{"zone": "é"}'}}


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (
            {"content": None, "reasoning": "Hm", "refusal": None, "annotations": None, "function_call": None},
            {"reasoning_content": "Hm"},
        ),
        ({"content": "", "reasoning": "Hm", "reasoning_content": "Hm"}, {"reasoning_content": "Hm"}),
        ({"reasoning": "Hm", "reasoning_content": ""}, {"reasoning_content": "Hm"}),
        ({"reasoning": "Hm\n", "reasoning_content": "Hm"}, {"reasoning_content": "Hm"}),
        ({"content": None, "reasoning": None, "tool_calls": [], "model": "m", "user": "u"}, {}),
        ({"content": None, "refusal": "No"}, {"content": "No"}),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, {"content": "No"}),
        ({"content": [{"type": "output_text", "text": "Hi", "annotations": []}]}, {"content": "Hi"}),
        ({"function_call": CALL["function"]}, {"tool_calls": [CALL]}),
        (
            {"tool_calls": [{"index": 0, "function": {"name": "now", "arguments": {"zone": "é"}}}]},
            {"tool_calls": [CALL]},
        ),
    ],
)
def test_a_reply_of_another_server_can_be_sent_back(sent, read):
    role = {"role": "assistant"}
    assert chat(messages=[role | sent]).messages == [role | {"content": ""} | read]


def test_an_image_at_its_original_size_gets_all_the_tokens_that_the_model_gives():
    image = {"type": "image_url", "image_url": {"url": "data:,", "detail": "original"}}
    [part] = image_parts(chat(messages=[{"role": "user", "content": [image]}]).messages)
    assert not part.low_detail


def test_text_parts_that_follow_each_other_get_a_line_break():
    texts = [{"type": "text", "text": text} for text in ("Add 12", "", "34")]
    image = {"type": "image_url", "image_url": {"url": "data:,", "detail": "auto"}}
    plain, mixed = chat(messages=[{"role": "user", "content": c} for c in (texts, [*texts, image])]).messages
    assert plain["content"] == "Add 12\n34"
    assert mixed["content"] == [{"type": "text", "text": "Add 12\n34"}, image]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": 5, "options": {"num_predict": 6}}, "options: differs from max_tokens"),
        ({"options": {"mirostat": 2}}, "does not support Mirostat"),
        ({"dynatemp_range": 0.5}, "does not support dynamic temperature"),
        ({"web_search_options": {}}, "does not support web search"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "does not support structural tags"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "set only one"),
        ({"structured_outputs": {"schema": SCHEMA}}, "structured_outputs"),
        ({"structured_outputs": "json"}, "structured_outputs"),
        ({"structured_output": {"json": SCHEMA}}, "did you mean 'json_schema'"),
        ({"guided_choices": ["a"]}, "did you mean 'choice'"),
        ({"thinking": 3}, "^thinking: should be true, false"),
        ({"logit_bias": [["12", 1]]}, "keys should be token ids"),
        ({"functions": [FUNCTION], "tools": TOOLS}, "keep one"),
    ],
)
def test_what_is_ambiguous_or_cannot_be_done_is_refused(fields, message):
    with pytest.raises(RequestError, match=message):
        chat(**fields)
