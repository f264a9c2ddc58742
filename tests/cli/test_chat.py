import io

import pytest

from fleetwing import LLM, SamplingParams


@pytest.fixture
def chat(fleetwing, tiny_folder, monkeypatch):
    def chat(typed, *args):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return fleetwing("chat", "--model", tiny_folder, "--max-tokens", 6, *args)

    return chat


def test_turns_build_on_each_other_until_cleared(chat, tiny_folder):
    params = SamplingParams(max_tokens=6, temperature=0.9, top_k=40, top_p=0.9, seed=3)
    messages = [{"role": "system", "content": "Be brief."}]
    with LLM(tiny_folder) as llm:
        for turn in ("One", "Two"):
            messages.append({"role": "user", "content": turn})
            [result] = llm.chat([messages], params)
            messages.append({"role": "assistant", "content": result.outputs[0].text})
    first, second = messages[2]["content"], messages[4]["content"]

    sampling = ("--temperature", 0.9, "--top-k", 40, "--top-p", 0.9, "--seed", 3)
    ran = chat("One\r\n\nTwo\n/clear\nOne", "--system", "Be brief.", *sampling)
    assert (ran.code, ran.out) == (0, f"{first}\n{second}\n{first}\n")


def test_ctrl_c_keeps_the_reply_so_far_and_the_chat_goes_on(chat, monkeypatch):
    stream, conversations, shown = LLM.stream, [], []

    def interrupted_stream(llm, messages, params, **options):
        conversations.append(messages)
        for delta in stream(llm, messages, params, **options):
            shown.append(delta.text)
            yield delta
            raise KeyboardInterrupt

    monkeypatch.setattr(LLM, "stream", interrupted_stream)
    assert chat("One\nTwo\n").code == 0
    assert [message["content"] for message in conversations[1]] == ["One", shown[0], "Two"]


def test_a_turn_that_does_not_fit_is_dropped(chat):
    args = ("--max-model-len", 64, "--temperature", 0)
    ran = chat("word " * 100 + "\nHello\n", *args)
    assert "/clear" in ran.error
    assert ran.out.strip() == chat("Hello\n", *args).out.strip() != ""


def test_a_bad_sampling_flag_is_named_before_the_model_loads(chat, no_model):
    assert "--top-p must be" in chat("", "--top-p", 2).error


def test_an_adapter_is_chosen_by_path_or_by_name(chat, save_adapter):
    def reply(*args):
        return chat("Hello\n", "--temperature", 0, *args).out

    folder = save_adapter("folder")
    assert reply("--adapter", folder) == reply("--adapters", f"mine={folder}", "--adapter", "mine") != reply()
    assert "no adapter at missing" in chat("", "--adapter", "missing").error
    assert "choose one with --adapter" in chat("", "--adapters", f"mine={folder}").error


def test_reasoning_goes_to_standard_error(chat, thinking_flags, tiny_folder):
    with LLM(tiny_folder, thinking_tags=thinking_flags[1], chat_template=thinking_flags[3]) as llm:
        params = SamplingParams(max_tokens=12, temperature=0, thinking_budget=3)
        [result] = llm.chat([{"role": "user", "content": "Hello"}], params, enable_thinking=True)
    args = (*thinking_flags, "--max-tokens", 12, "--temperature", 0, "--thinking-budget", 3)
    ran = chat("Hello\n", *args, "--thinking")
    assert ran.out == f"{result.outputs[0].text}\n"
    assert ran.err.endswith(f"Thinking: {result.outputs[0].reasoning}\n\n")
    assert "Thinking:" not in chat("Hello\n", *args, "--no-thinking").err
