"""The chat page by keyboard, by mouse and on a phone."""

from playwright.sync_api import expect
from support.chat_page import event

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


def test_a_double_click_only_sends_and_stopping_keeps_the_focus(tab):
    expect(tab.picker).to_be_visible()
    tab.box.fill("Hello")
    tab.button("Send").dblclick()
    tab.write(event(content="Going"))
    expect(tab.answers).to_have_text(["Going"])
    tab.page.keyboard.press("Tab")
    expect(tab.button("Stop")).to_be_focused()
    tab.page.keyboard.press("Enter")
    expect(tab.remark).to_have_text("Stopped.")
    expect(tab.box).to_be_focused()


def test_keys_break_lines_stop_edit_and_start_a_chat_but_an_ime_sends_nothing(tab):
    keys = tab.page.keyboard
    expect(tab.picker).to_be_visible()
    keys.type("a")
    keys.press("Shift+Enter")
    keys.type("b")
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        tab.box.dispatch_event("keydown", {"key": "Enter", **composing})
    expect(tab.box).to_have_value("a\nb")
    keys.press("Enter")
    tab.write(event(content="Going"))
    keys.press("Escape")
    expect(tab.remark).to_have_text("Stopped.")
    keys.press("ArrowUp")
    expect(tab.page.get_by_label("Edited text")).to_have_value("a\nb")
    keys.press("Escape")
    expect(tab.button("Edit")).to_be_focused()
    keys.press("Control+Shift+O")
    expect(tab.questions).to_have_count(0)
    expect(tab.box).to_be_focused()


def test_a_decimal_comma_is_read_and_a_mistyped_number_is_not_sent(tab):
    tab.set(Temperature="0,7", Max_tokens="1,000")
    expect(tab.alert).to_contain_text("Max tokens must be a whole number")
    tab.page.keyboard.press("Escape")
    tab.say("Hello")
    expect(tab.page.get_by_label("Max tokens")).to_be_focused()
    tab.page.get_by_label("Max tokens").fill("1000")
    tab.page.keyboard.press("Enter")
    expect(tab.box).to_have_value("Hello")
    tab.box.press("Enter")
    tab.finish("Hi")
    assert tab.last_request().items() >= {"temperature": 0.7, "max_tokens": 1000}.items()


def test_a_phone_has_room_for_everything(profile, server):
    tab = profile(**PHONE)(server.url, is_scripted=True)
    tab.say("Hello")
    expect(tab.box).to_have_value("Hello\n")
    tab.button("Send").tap()
    tab.finish("A line.\n\n" * 40 + f"```\n{'wide ' * 60}\n```\n\n|{'a|' * 30}\n|{'-|' * 30}", "length")
    tab.wait_until_formatted()
    expect(tab.remark).to_be_in_viewport(ratio=1)
    assert tab.page.get_by_role("main").evaluate("main => main.scrollWidth") == 360

    tab.page.locator("#attach").evaluate("button => button.hidden = false")
    assert tab.box.bounding_box()["width"] > 240
    place = tab.button("Send").bounding_box()
    tab.button("Settings").tap()
    expect(tab.button("Done")).to_be_in_viewport(ratio=1)
    assert tab.page.locator("#send").bounding_box() == place
    tab.button("Done").tap()

    tab.button("New chat").tap()
    tab.button("Chats").tap()
    tab.chats.tap()
    expect(tab.questions).to_have_text(["Hello"])
    expect(tab.page.get_by_role("navigation")).to_be_hidden()
