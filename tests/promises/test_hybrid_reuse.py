"""What a model with recurrent layers computes again, with Qwen3.5's real chat template."""

import itertools
import json
import random
from dataclasses import replace

import pytest
from server.conftest import live_server
from support.hybrid_chats import SYSTEM, Computed, LongChat, save_chatting_qwen, words
from support.real_templates import TOOLS

from fleetwing import LLM, SamplingParams
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cli.llm_inference import main as llm_inference

OPTIONS = {"quantization": "none", "max_model_len": 4200, "kv_cache_tokens": 16384}
SHORT = SamplingParams(max_tokens=3, temperature=0, logprobs=1, ignore_eos=True)
QUESTIONS = [[SYSTEM, {"role": "user", "content": f"{seed} {words(10, seed)}"}] for seed in range(5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chatting_qwen(tmp_path_factory.mktemp("qwen"))


def start(folder, **options):
    llm = LLM(folder, threads=1, **OPTIONS | options)
    llm.computed = Computed(llm._runtime.engine)
    return llm


def asking(llm):
    def ask(messages, tools):
        [result] = llm.chat(messages, SamplingParams(max_tokens=200), tools=tools)
        [output], computed = result.outputs, llm.computed.take()
        assert result.num_cached_tokens == computed[0]
        calls = [
            {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.arguments}}
            for each in output.tool_calls
        ]
        message = {"role": "assistant", "content": output.text, "reasoning_content": output.reasoning}
        return message | {"tool_calls": calls}, len(result.prompt_token_ids), computed

    return ask


def system_length(results):
    """How many tokens all the prompts start with."""
    columns = zip(*(result.prompt_token_ids for result in results), strict=False)
    return next(index for index, column in enumerate(columns) if len(set(column)) > 1)


@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_a_chat_computes_nothing_before_its_last_answer_again(folder, monkeypatch, keeps_reasoning):
    with start(folder, kv_cache_states=4) as llm:
        LongChat(monkeypatch, keeps_reasoning).take_turns(20, asking(llm))
        assert llm.cache_stats().held_blocks == 0


def test_nor_does_it_after_a_restart(folder, monkeypatch, tmp_path):
    chat, sent = LongChat(monkeypatch), itertools.count()
    engines = [start(folder, kv_cache_dir=tmp_path, kv_cache_states=4)]

    def ask(messages, tools):
        """Every fourth request finds a new engine, so some do in the midst of their tool calls."""
        if next(sent) % 4 == 3:
            engines[-1].close()
            engines.append(start(folder, kv_cache_dir=tmp_path, kv_cache_states=4))
        return asking(engines[-1])(messages, tools)

    try:
        chat.take_turns(20, ask)
        assert engines[-1].cache_stats().disk_hits
    finally:
        engines[-1].close()


@pytest.mark.parametrize("length", [4000, 4031, 4032])  # The last two lie on either side of a round length.
def test_a_long_prompt_whose_end_changes_is_mostly_reused(folder, length):
    rng = random.Random(length)
    prompt = rng.choices(range(2, 250), k=length)
    with start(folder, kv_cache_states=8) as llm:
        llm.generate(prompt, SHORT)
        llm.computed.take()
        [result] = llm.generate(prompt[:-50] + [token + 1 for token in prompt[-50:]], SHORT)
        rows = [position for position in llm.computed.take() if position < length]
        assert 50 <= len(rows) == length - result.num_cached_tokens <= 300


@pytest.mark.parametrize("users", [[None] * 5, list("abcde")], ids=["no users", "users"])
@pytest.mark.parametrize("together", [False, True], ids=["in turn", "together"])
def test_a_system_prompt_is_computed_once(folder, users, together):
    params = [replace(SHORT, cache_user=user) for user in users]
    with start(folder, prefix_caching=False) as cold, start(folder, kv_cache_states=8) as llm:
        if together:
            results = llm.chat(QUESTIONS, params, tools=TOOLS)
        else:
            results = [llm.chat(*each, tools=TOOLS)[0] for each in zip(QUESTIONS, params, strict=True)]
        expected = cold.chat(QUESTIONS, SHORT, tools=TOOLS)
        assert [result.outputs for result in results] == [result.outputs for result in expected]
        shared = system_length(results)
        assert shared > 300
        assert [position for position in llm.computed.take() if position < shared] == list(range(shared))


def test_a_pinned_chat_leaves_its_system_prompt_for_other_chats(folder):
    with start(folder) as llm, llm.pin_prefix(QUESTIONS[0]) as pin:
        results = llm.chat(QUESTIONS[:2], SHORT)
        assert [result.num_cached_tokens for result in results] == [pin.num_tokens, system_length(results)]


@pytest.mark.parametrize("applies_template", [True, False])
@pytest.mark.parametrize("saves", [True, False])
def test_the_requests_of_a_file_share_their_system_prompt(folder, tmp_path, applies_template, saves):
    reuse = {"save_system_prompt_kv_cache": True} if saves else {"context_cache_lookup_policy": "use_cache"}
    requests = [{"messages": messages} | reuse for messages in QUESTIONS[:3]]
    top = {"requests": requests, "max_generate_length": 2, "apply_chat_template": applies_template}
    (tmp_path / "in.json").write_text(json.dumps(top))
    files = {
        "engineDir": folder,
        "inputFile": "in.json",
        "outputFile": "out.json",
        "profileOutputFile": "p.json",
    }
    assert not llm_inference([f"--{flag}={tmp_path / path}" for flag, path in files.items()])
    reused = json.loads((tmp_path / "p.json").read_text())["prefill"]["reused_tokens"]
    assert reused >= (3 if saves else 2) * len(SYSTEM["content"].split())


def test_the_server_reuses_as_much_and_reports_whole_blocks(folder, monkeypatch):
    with live_server(folder, **OPTIONS) as server:
        computed = Computed(server.engine)

        def ask(messages, tools, user="one"):
            reply = server.client.chat.completions.create(
                model="tiny", messages=messages, tools=tools, max_tokens=200, user=user
            )
            positions = computed.take()
            assert (
                reply.usage.prompt_tokens_details.cached_tokens == positions[0] // BLOCK_TOKENS * BLOCK_TOKENS
            )
            return reply.choices[0].message.to_dict(), reply.usage.prompt_tokens, positions

        LongChat(monkeypatch).take_turns(20, ask)
        [system_end] = {
            ask(*each)[2][0] for each in zip(QUESTIONS, [TOOLS] * 3, ["one", "two", ""], strict=False)
        }
        ids = server.call("POST", "/tokenize", {"messages": QUESTIONS[0], "tools": TOOLS}).body["tokens"]
        rest = server.call("POST", "/detokenize", {"tokens": ids[system_end:]}).body["prompt"]
        assert rest.startswith(QUESTIONS[0][1]["content"])
