"""The chat page's requests: what it sends, and what it does when the server cannot simply answer."""

import re
from contextlib import closing

from playwright.sync_api import expect
from support.chat_models import save_chat_model
from support.chat_page import event
from support.pictures import file_bytes, turn, url_part
from support.random_embedders import save_embedder
from support.random_vision_models import random_image, save_random_smolvlm
from support.real_templates import begin_every_reply_with

CHAT = "**/v1/chat/completions"
END = "<|im_end|>"
PASTE = """(box, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_a_chat_goes_on_with_an_adapter_and_shows_its_figures(open_tab, server):
    tab = open_tab(server.url)
    tab.set(Temperature="0", Max_tokens="8")
    messages = []
    for model, text in (("tiny", "Hello"), ("pirate", "Go on"), ("pirate", "More")):
        tab.picker.select_option(model)
        tab.say(text)
        tab.wait_until_idle()
        messages.append({"role": "user", "content": text})
        direct = server.client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=8
        )
        messages.append({"role": "assistant", "content": direct.choices[0].message.content})
        expect(tab.answers.last).to_have_text(messages[-1]["content"])
    expect(tab.page.locator(".model")).to_have_text(["tiny", "pirate", "pirate"])
    expect(tab.remark).to_contain_text("Reached the length limit")
    expect(tab.page.locator("#speed")).to_contain_text("tokens/s")
    expect(tab.page.locator("#cached")).to_have_text(re.compile(r"^[1-9]\d* of \d+ tokens"))
    expect(tab.page.locator("#filled")).to_contain_text("%")
    expect(tab.button("Add image")).to_be_hidden()


def test_reasoning_is_kept_apart_from_the_answer_and_from_the_next_prompt(open_tab, server, monkeypatch):
    begin_every_reply_with(monkeypatch, f"<think>It is **odd**.</think>Seven.{END}")
    tab = open_tab(server.url)
    tab.say("A prime?")
    expect(tab.answers).to_have_text(["Seven."])
    tab.wait_until_idle()
    tab.page.reload()
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.locator(".reasoning strong")).to_have_text("odd")
    with tab.page.expect_request(CHAT) as sent:
        tab.say("Another?")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Seven."}
    tab.wait_until_idle()


def test_images_are_chosen_pasted_removed_kept_and_sent(open_tab, start, tmp_path):
    models = {"seeing": save_random_smolvlm(tmp_path / "s"), 'a "chat"': save_chat_model(tmp_path / "c")}
    server = start(models=models | {"embedder": save_embedder(tmp_path / "e")})
    cat, dog = random_image(40, 30), random_image(30, 40)
    cat.save(tmp_path / "cat.png")
    (tmp_path / "broken.png").write_bytes(b"no picture")
    tab = open_tab(server.url)
    page = tab.page
    expect(tab.picker.locator("option")).to_have_text(list(models))
    tab.set(Max_tokens="4")
    with page.expect_file_chooser() as chooser:
        tab.button("Add image").click()
    chooser.value.set_files([tmp_path / "cat.png", tmp_path / "broken.png"])
    tab.box.evaluate(PASTE, list(file_bytes(dog)))
    expect(page.locator("#attached img")).to_have_count(3)
    page.reload()
    expect(page.get_by_alt_text("pasted.png")).to_have_js_property("naturalWidth", 30)
    tab.say("What?")
    expect(tab.alert).to_contain_text("The image is damaged")

    tab.button("Edit").click()
    tab.button("Remove broken.png").click()
    with page.expect_request(CHAT) as sent:
        tab.button("Save and send").click()
    [message] = sent.value.post_data_json["messages"]
    assert sorted(map(str, message["content"])) == sorted(
        map(str, turn(url_part(cat), url_part(dog), "What?")["content"])
    )
    expect(tab.remark).to_contain_text("Reached the length limit")
    expect(page.locator(".user img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(0)

    tab.picker.select_option('a "chat"')
    tab.say("And you?")
    expect(tab.remark).to_contain_text("did not see the images")
    expect(page.locator("#filled")).to_contain_text("%")


def test_editing_and_answering_again_keep_every_version(tab):
    tab.exchange("One", "1")
    tab.exchange("Two", "2")
    tab.button("Answer again").click()
    tab.finish("II")
    assert tab.last_prompt() == ["One", "1", "Two"]
    expect(tab.answers).to_have_text(["1", "II"])

    tab.page.get_by_role("button", name="Edit").first.click()
    tab.page.get_by_label("Edited text").fill("Uno")
    tab.page.keyboard.press("Enter")
    tab.finish("un")
    assert tab.last_prompt() == ["Uno"]
    expect(tab.answers).to_have_text(["un"])

    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["1", "II"])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["1", "2"])
    expect(tab.button("Previous version")).to_be_focused()
    tab.exchange("Three", "3")
    assert tab.last_prompt() == ["One", "1", "Two", "2", "Three"]


def test_heartbeats_comments_and_split_events_add_nothing(tab):
    tab.say("Hello")
    word = event(content="Hi")
    tab.write(": ping\n\n", event(), 'data: {"choices": []}\r\n\r\n', event(content=None), word[:9], word[9:])
    tab.finish()
    expect(tab.answers).to_have_text(["Hi"])
    expect(tab.alert).to_have_count(0)


def test_stop_keeps_the_text_so_far_and_cancels_the_request(open_tab, server):
    tab, cancelled = open_tab(server.url), server.metric("outputs_total", finish_reason="cancelled")
    server.gate.hold_after(4)
    tab.say("Hello")
    expect(tab.answers).not_to_have_text("")
    tab.button("Stop").click()
    expect(tab.remark).to_have_text("Stopped.")
    server.wait_until(lambda: all(processor.cancelled for processor, _ in server.service._open.values()))
    server.gate.open()
    server.wait_until(lambda: server.metric("outputs_total", finish_reason="cancelled") == cancelled + 1)
    expect(tab.answers).not_to_have_text("")


def test_a_question_waits_out_a_full_queue(open_tab, server, monkeypatch):
    begin_every_reply_with(monkeypatch, f"At last.{END}")
    tab = open_tab(server.url)
    server.gate.hold_after(0)
    with closing(server.send("POST", "/v1/completions", {"prompt": "Hi", "max_tokens": 1})) as other:
        server.wait_until(server.gate.holding.is_set)
        tab.say("Hello")
        expect(tab.remark).to_contain_text("queue is full")
        assert server.call("POST", "/page/markdown", "*Still* formatted").status == 200
        server.gate.open()
        assert other.getresponse().status == 200
    expect(tab.answers).to_have_text(["At last."])
    tab.wait_until_idle()


def test_a_failed_send_loses_neither_the_question_nor_what_was_typed_meanwhile(open_tab, server, monkeypatch):
    begin_every_reply_with(monkeypatch, f"Here.{END}")
    tab, held = open_tab(server.url), []
    tab.page.route(CHAT, lambda route: held.append(route), times=1)
    with tab.page.expect_request(CHAT):
        tab.say("First")
    tab.box.fill("Second")
    held[0].abort()
    expect(tab.alert).to_have_text("The server cannot be reached.")
    expect(tab.questions).to_have_text(["First"])
    tab.button("Answer again").click()
    expect(tab.answers).to_have_text(["Here."])
    expect(tab.box).to_have_value("Second")
    tab.wait_until_idle()


def test_a_shutdown_in_mid_answer_keeps_the_text_and_a_restart_brings_its_model(
    open_tab, start, tiny_folder, monkeypatch
):
    server = start(max_model_len=128)
    tab = open_tab(server.url)
    server.gate.hold_after(6)
    tab.say("Hello")
    expect(tab.answers).not_to_have_text("")
    so_far = tab.answers.text_content()
    server.uvicorn.abort()
    server.wait_until(lambda: all(processor.cancelled for processor, _ in server.service._open.values()))
    server.gate.open()
    expect(tab.alert).to_have_text("The server is shutting down")
    expect(tab.answers).to_contain_text(so_far)
    tab.say("Anyone?")
    expect(tab.alert.last).to_have_text("The server cannot be reached.")

    begin_every_reply_with(monkeypatch, f"Back again.{END}")
    start(models={"other": tiny_folder}, max_model_len=128, port=server.port)
    tab.button("Answer again").click()
    expect(tab.answers.last).to_have_text("Back again.")
    expect(tab.picker.locator("option")).to_have_text(["other"])
    expect(tab.alert.last).to_have_text("The server no longer offers tiny, so other answers.")


def test_a_chat_goes_on_past_the_context(open_tab, server, monkeypatch):
    begin_every_reply_with(monkeypatch, f"{'yes ' * 40}{END}")
    tab, prompts = open_tab(server.url), []
    tab.page.on("request", lambda sent: "/chat/" in sent.url and prompts.append(sent.post_data_json))
    tab.say("word " * 300)
    expect(tab.alert).to_contain_text("too long for this model, which reads at most 256 tokens")
    tab.say("one " * 80)
    tab.wait_until_idle()
    tab.say("two " * 80)
    expect(tab.remark).to_contain_text("context is full")
    tab.say("three " * 80)
    expect(tab.remark).to_contain_text("did not see the first")
    expect(tab.answers.last).to_contain_text("yes yes")
    assert prompts[-1]["messages"][-1]["content"].startswith("three")
    assert "one one" not in str(prompts[-1])


def test_a_key_is_cleaned_checked_shared_with_other_tabs_and_stored_only_if_asked(open_tab, start):
    server = start(api_keys=["sesame"], max_model_len=64)
    tab = open_tab(server.url)
    problem = tab.page.get_by_role("dialog").get_by_role("alert")
    for complaint, key in (("needs an API key", "ses’ame"), ("character ’", "open"), ("wrong", " “sesame” ")):
        expect(problem).to_contain_text(complaint)
        tab.page.get_by_label("API key").fill(key)
        tab.page.keyboard.press("Enter")
    expect(tab.picker).to_have_value("tiny")
    expect(tab.alert).to_have_count(0)
    assert server.call("POST", "/page/markdown", "Hello").status == 401

    second = open_tab(server.url)
    expect(second.picker).to_have_value("tiny")
    expect(second.page.get_by_role("dialog")).to_be_hidden()
    assert "sesame" not in str(tab.page.context.storage_state(indexed_db=True))
    second.button("Settings").click()
    second.page.get_by_label("Remember the key").check()
    second.button("Done").click()
    second.page.wait_for_function("() => localStorage.length")
    tab.page.close()
    second.page.close()
    expect(open_tab(server.url).picker).to_have_value("tiny")
