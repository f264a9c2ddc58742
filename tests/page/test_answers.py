"""The chat page in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.chat_models import save_chat_model
from support.pictures import file_bytes, turn, url_part
from support.random_embedders import save_embedder
from support.random_vision_models import random_image, save_random_smolvlm

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if path is None and not os.environ.get("CI"):
        pytest.skip("chromium is not on PATH")
    assert path, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*QUIET, "--disable-gpu", "--no-first-run"]
        )


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_the_picker_offers_only_models_that_generate(page, start, tmp_path):
    folders = {"embedder": save_embedder(tmp_path / "e"), 'a "chat"': save_chat_model(tmp_path / "c")}
    page.goto(start(models=folders, max_model_len=64).url)
    expect(page.get_by_label("Model or adapter").locator("option")).to_have_text(['a "chat"'])
    say(page, "Hello")
    expect(page.locator("#filled")).to_contain_text("%")


def test_a_chat_with_an_adapter_shows_the_reply_and_its_figures(page, server):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    page.get_by_label("Model or adapter").select_option("pirate")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")

    messages = []
    for earlier, text in enumerate(("Hello", "Go on")):
        say(page, text)
        expect(page.locator('.assistant[aria-busy="false"]')).to_have_count(earlier + 1)
        shown = page.locator(".assistant .text").last.text_content()
        messages.append({"role": "user", "content": text})
        direct = server.client.chat.completions.create(
            model="pirate", messages=messages, temperature=0, max_tokens=8
        )
        assert shown == direct.choices[0].message.content
        messages.append({"role": "assistant", "content": shown})
    expect(page.locator("#speed")).to_contain_text("tokens/s")
    expect(page.locator("#cached")).to_have_text(re.compile(r"^[1-9]\d* of \d+ tokens"))
    expect(page.locator("#filled")).to_contain_text("%")
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()
    assert all(url.startswith(server.url) for url in requested)


PASTE = """(box, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_images_are_chosen_pasted_removed_and_sent(page, start, tmp_path):
    server, cat, dog = start(folder=save_random_smolvlm(tmp_path)), random_image(40, 30), random_image(30, 40)
    cat.save(tmp_path / "cat.png")
    (tmp_path / "broken.png").write_bytes(b"no picture")
    page.goto(server.url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Max tokens").fill("8")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files([tmp_path / "cat.png", tmp_path / "broken.png"])
    expect(page.locator("#attached img")).to_have_count(2)
    say(page, "What?")
    expect(page.get_by_role("alert")).to_contain_text("The image is damaged")

    page.get_by_role("button", name="Remove broken.png").click()
    page.get_by_label("Message").evaluate(PASTE, list(file_bytes(dog)))
    expect(page.get_by_alt_text("pasted.png")).to_have_js_property("naturalWidth", 30)
    with page.expect_request("**/chat/completions") as sent:
        say(page, "What?")
    assert sent.value.post_data_json["messages"] == [turn(url_part(cat), url_part(dog), "What?")]
    expect(page.locator(".assistant small")).to_have_text("Reached the length limit")
    expect(page.locator(".user img")).to_have_count(2)
    expect(page.locator("#attached img")).to_have_count(0)


def test_stop_keeps_the_text_so_far_and_cancels_the_request(page, server):
    page.goto(server.url)
    server.gate.hold_after(4)
    say(page, "Hello")
    expect(page.locator(".assistant .text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    server.wait_until(lambda: all(processor.cancelled for processor, _ in server.service._open.values()))
    server.gate.open()
    server.wait_until(lambda: server.metric("outputs_total", finish_reason="cancelled") == 1)
    expect(page.locator(".assistant .text")).not_to_be_empty()


def test_markup_from_the_model_stays_text(page, server):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"

    def force_the_reply(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"choice": [markup]}))

    page.route("**/chat/completions", force_the_reply)
    page.goto(server.url)
    say(page, markup)
    expect(page.locator("article .text")).to_have_text([markup, markup])
    expect(page.locator("article .text *")).to_have_count(0)


def test_the_page_asks_for_a_key_and_shows_errors(page, start):
    page.goto(start(api_keys=["sesame"], max_model_len=64).url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Model or adapter")).to_have_value("tiny")

    say(page, "word " * 99 + "word")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 64")
    expect(page.get_by_label("Message")).to_have_value("word " * 99 + "word")
