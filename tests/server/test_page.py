"""The chat page in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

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


def test_a_chat_with_an_adapter_shows_the_reply_and_its_figures(page, server):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    page.get_by_label("Model or adapter").select_option("pirate")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")

    messages = []
    for turn, text in enumerate(("Hello", "Go on")):
        say(page, text)
        expect(page.locator('.assistant[aria-busy="false"]')).to_have_count(turn + 1)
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
    assert all(url.startswith(server.url) for url in requested)


def test_stop_keeps_the_text_so_far_and_cancels_the_request(page, server):
    page.goto(server.url)
    server.gate.hold_after(4)
    say(page, "Hello")
    expect(page.locator(".assistant .text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    server.wait_until(lambda: all(job.cancelled for job in server.service._open.values()))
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
    page.goto(start(api_key="sesame", max_model_len=64).url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Model or adapter")).to_have_value("tiny")

    say(page, "word " * 99 + "word")
    expect(page.get_by_role("alert")).to_contain_text("max_model_len is 64")
    expect(page.get_by_label("Message")).to_have_value("word " * 99 + "word")
