"""What the chat page keeps in the browser, and its exported files."""

import json

from playwright.sync_api import expect
from support.chat_page import event
from support.gates import wait_until

UPGRADE = """() => new Promise((resolve) => {
  const request = indexedDB.open("fleetwing", 2);
  request.onupgradeneeded = () => request.result.createObjectStore("future").put("precious", "key");
  request.onsuccess = () => resolve(request.result.close());
})"""
# The page asks for the write, and the browser refuses it as it would with a full disk.
FULL_DISK = """{
  const { put } = IDBObjectStore.prototype;
  IDBObjectStore.prototype.put = function (...args) {
    if (window.isFull) throw new DOMException("", "QuotaExceededError");
    return put.apply(this, args);
  };
}"""
NO_STORAGE = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""


def exported(tab, button="Export all"):
    with tab.page.expect_download() as download:
        tab.button(button).click()
    return json.loads(download.value.path().read_text(encoding="utf-8"))


def texts_in(archive):
    return [[message["text"] for message in chat["messages"]] for chat in archive["chats"]]


def import_file(tab, archive):
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": json.dumps(archive).encode()}
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Import").click()
    chooser.value.set_files(file)


def test_a_reload_and_a_new_chat_keep_chats_drafts_and_settings(tab):
    tab.set(System_prompt="Be brief.", Temperature="0.5", Max_tokens="9")
    tab.picker.select_option("pirate")
    tab.exchange("One", "**1**")
    tab.box.fill("A draft")
    tab.page.reload()
    expect(tab.answers.locator("strong")).to_have_text("1")
    expect(tab.box).to_have_value("A draft")

    tab.button("New chat").click()
    expect(tab.box).to_have_value("")
    tab.exchange("Two", "2")
    assert tab.last_prompt() == ["Be brief.", "Two"]
    assert tab.last_request().items() >= {"model": "pirate", "temperature": 0.5, "max_tokens": 9}.items()
    expect(tab.chats).to_have_text(["Two", "One"])
    tab.chats.last.click()
    expect(tab.questions).to_have_text(["One"])
    expect(tab.box).to_have_value("A draft")


def test_an_answer_goes_on_behind_another_chat_and_outlives_a_reload(tab):
    tab.say("Hello")
    tab.write(event(content="Half"))
    tab.button("New chat").click()
    tab.write(event(content=" of it"))
    tab.chats.click()
    expect(tab.answers).to_have_text(["Half of it"])
    wait_until(lambda: "Half of it" in str(tab.page.context.storage_state(indexed_db=True)))
    tab.page.reload()
    expect(tab.answers).to_have_text(["Half of it"])
    expect(tab.remark).to_have_text("Not finished.")


def test_two_tabs_that_write_in_one_chat_keep_both_answers(tab, open_tab):
    tab.exchange("Hello", "Hi")
    other = open_tab(tab.page.url, is_scripted=True)
    for each in (tab, other):
        each.button("Answer again").click()
    tab.finish("From one")
    other.finish("From the other")
    expect(tab.answers).to_have_text(["From one"])
    tab.box.fill("Mine")
    other.box.fill("Theirs")
    tab.page.reload()
    expect(tab.box).to_have_value("Mine")
    assert texts_in(exported(tab)) == [["Hello", "Hi", "From one", "From the other"]]

    other.say("More")
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.chats.hover()
    tab.button("Delete Hello").click()
    expect(tab.questions).to_have_count(0)
    other.finish("A chat that is being written comes back whole")
    wait_until(lambda: "From one" in str(tab.page.context.storage_state(indexed_db=True)))
    tab.chats.click()
    expect(tab.questions).to_have_text(["Hello", "More"])


def test_chats_are_exported_deleted_and_imported(tab):
    tab.exchange("One", "1")
    tab.button("New chat").click()
    tab.exchange("Two <b>猫</b>", "2")
    archive = exported(tab)
    assert (archive["format"], archive["version"]) == ("fleetwing-chats", 1)
    assert texts_in(archive) == [["Two <b>猫</b>", "2"], ["One", "1"]]
    tab.chats.last.hover()
    assert texts_in(exported(tab, "Export One")) == [["One", "1"]]

    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.chats.first.hover()
    tab.button("Delete Two <b>猫</b>").click()
    expect(tab.questions).to_have_count(0)
    assert "猫" not in json.dumps(tab.page.context.storage_state(indexed_db=True), ensure_ascii=False)

    remote = archive["chats"][0]["messages"][0] | {"images": [{"name": "a", "url": f"{tab.page.url}a.png"}]}
    for damaged, complaint in (
        ([], "not a file of exported chats"),
        (archive | {"version": 2}, "from a newer Fleetwing"),
        (archive | {"chats": [archive["chats"][0] | {"messages": [remote]}]}, "damaged"),
    ):
        import_file(tab, damaged)
        expect(tab.alert).to_contain_text(complaint)
    expect(tab.chats).to_have_text(["One"])
    import_file(tab, archive)
    expect(tab.alert).to_have_text("Imported 2 chats.")
    assert exported(tab) == archive


def test_what_a_newer_page_stored_is_left_alone(tab):
    tab.exchange("Old", "1")
    tab.page.evaluate(UPGRADE)
    before = tab.page.context.storage_state(indexed_db=True)
    tab.page.reload()
    tab.exchange("New", "2")
    expect(tab.alert).to_contain_text("from a newer Fleetwing")
    assert "precious" in str(before) and tab.page.context.storage_state(indexed_db=True) == before


def test_a_full_store_loses_nothing_and_catches_up(open_tab, server):
    tab = open_tab(server.url, is_scripted=True, init_script=FULL_DISK)
    tab.page.evaluate("window.isFull = true")
    tab.exchange("One", "1")
    expect(tab.alert).to_contain_text("storage is full")
    tab.page.evaluate("window.isFull = false")
    tab.exchange("Two", "2")
    expect(tab.alert).to_have_count(0)
    tab.page.reload()
    expect(tab.answers).to_have_text(["1", "2"])


def test_with_no_store_chats_last_as_long_as_the_tab(open_tab, server):
    tab = open_tab(server.url, is_scripted=True, init_script=NO_STORAGE)
    expect(tab.alert).to_contain_text("does not let this page store")
    tab.exchange("One", "1")
    tab.box.fill("A draft")
    tab.button("New chat").click()
    tab.chats.click()
    expect(tab.box).to_have_value("A draft")
    assert texts_in(exported(tab)) == [["One", "1"]]
