"""Markdown: the tree that the server makes of it, and what the page builds from that."""

from typing import ClassVar

import pytest
from playwright.sync_api import expect
from pygments.lexer import RegexLexer
from pygments.token import Keyword
from support.chat_page import NEXT_FRAME, event

from fleetwing.server.page import markdown_tree, renderer
from fleetwing.server.page.routes import MAX_MARKDOWN_BYTES

CODE = 'def greet(name):\n\n\treturn f"<b>{name}</b>"  # 🙂'
SAMPLE = f"""# Title 🙂\r\n\r
Some *text*, `code`, ~~old~~ and [a link][defined].
#hashtag

3. Three

4. Four
   - Nested

Before
| City | Size |
|:--|--:|
| Oslo<br>Norway | 1 |

```python
{CODE}
```

> Quoted

Heading
---
"""
COUNT_CHANGES = """() => {
  window.changes = 0;
  const options = { subtree: true, childList: true, characterData: true };
  const observer = new MutationObserver((records) => (changes += records.length));
  observer.observe(document.querySelector("main"), options);
}"""


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2]))


def test_what_is_settled_never_changes():
    whole = markdown_tree.render(SAMPLE)["blocks"]
    for end in range(len(SAMPLE)):
        tree = markdown_tree.render(SAMPLE[:end])
        rest = "".join(SAMPLE.splitlines(keepends=True)[tree["settled_lines"] :])
        assert tree["blocks"][: tree["settled_blocks"]] + markdown_tree.render(rest)["blocks"] == whole
    assert tree["settled_blocks"] == len(whole) - 2


@pytest.mark.parametrize("language", ["python", "console", "robotframework", "raw", "no-such", ""])
def test_highlighting_changes_no_character(language):
    code = f"\n\ufeff$ {CODE}\n\n"
    [(_, _, lines)] = markdown_tree.render(f"```{language}\n{code}\n```")["blocks"]
    assert "\n".join(map(text_of, lines)) == code


def test_code_that_takes_too_long_is_left_plain(monkeypatch):
    class Backtracking(RegexLexer):
        tokens: ClassVar = {"root": [("pass", Keyword), ("(a+)+b", Keyword)]}

    monkeypatch.setattr(markdown_tree, "_lexer", lambda _: Backtracking())
    monkeypatch.setattr(markdown_tree, "_HIGHLIGHT_SECONDS", 0.1)
    quick, slow = markdown_tree.render(f"```\npass\n```\n```\n{'a' * 99}\n```")["blocks"]
    assert quick[2] == [("div", {}, [("span", {"kind": "keyword"}, ["pass"])])]
    assert slow[2] == [("div", {}, ["a" * 99])]


def test_the_route_is_bounded_and_outlives_its_child(server, monkeypatch, caplog):
    assert server.call("POST", "/page/markdown", "a" * (MAX_MARKDOWN_BYTES + 1)).status == 413
    repeats = f"[a]: mailto:{'a' * 10_000}\n\n{'[a] ' * 200}"
    assert server.call("POST", "/page/markdown", repeats).status == 422
    with monkeypatch.context() as patch:
        patch.setattr(renderer, "_DEADLINE_SECONDS", 0)
        assert server.call("POST", "/page/markdown", "*a* " * 20_000).status == 422
    caplog.set_level("INFO", "fleetwing")
    assert server.call("POST", "/page/markdown", b"\xff").body["blocks"] == [["p", {}, ["\ufffd"]]]
    server.wait_until_idle()
    assert " 200 " not in caplog.text
    assert server.call("GET", "/page/index.html").status == 404


def test_tables_and_code_are_built_and_copied(tab):
    page = tab.page
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.say("Show me")
    text = f"{SAMPLE}\n[defined]: mailto:someone"
    for end in range(0, len(text), 60):
        tab.write(event(content=text[end : end + 60]), NEXT_FRAME)
        tab.wait_until_formatted()
    tab.finish()
    expect(page.get_by_role("link", name="a link")).to_have_attribute("href", "mailto:someone")
    expect(page.get_by_role("cell", name="1")).to_have_css("text-align", "right")
    expect(page.locator("ol")).to_have_attribute("start", "3")
    expect(page.locator('[data-kind="keyword"]')).to_have_text(["def", "return"])
    for button, copied in (("Copy code", CODE), ("Copy table", "City\tSize\nOslo Norway\t1"), ("Copy", text)):
        tab.button(button).click()
        assert page.evaluate("navigator.clipboard.readText()") == copied
    # Over plain HTTP from another machine, there is only the old way.
    page.evaluate("navigator.clipboard.writeText = undefined")
    tab.button("Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE

    streamed = tab.answers.inner_text()
    page.reload()
    expect(page.get_by_role("table")).to_be_visible()
    assert tab.answers.inner_text() == streamed


def test_a_copied_table_gives_a_spreadsheet_no_formula(tab):
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.exchange("Sum", '| =1+1 | @SUM(A1) | -2+A1 | "=A1" |\n|-|-|-|-|\n| -1.5 | +3% | a=b | 7 |')
    tab.wait_until_formatted()
    tab.button("Copy table").click()
    copied = tab.page.evaluate("navigator.clipboard.readText()")
    assert copied == "'=1+1\t'@SUM(A1)\t'-2+A1\t'\"=A1\"\n-1.5\t+3%\ta=b\t7"


def test_hostile_markdown_loads_nothing_and_runs_nothing(tab, server):
    bait, requested = f"{server.url}/bait", []
    tab.page.context.route("**/bait*", lambda route: (requested.append(route.request.url), route.abort()))
    hostile = [
        f'<img src="{bait}" onerror="alert(1)"><script src="{bait}"></script><link rel=prefetch href={bait}>',
        f"<style>@import '{bait}';</style><iframe src={bait}></iframe><br onload=alert(1)>",
        f"![secret]({bait}?q=1) ![][ref] ![x](data:image/png;base64,AAAA)\n\n[ref]: {bait}?q=2",
        "[a](javascript:alert(1)) [b](JaVa&#83;cript:alert(1)) <vbscript:x> [c](data:text/html,x) [d](/bait)",
        f'[e]({bait} "x\\" onmouseover=\\"alert(1)")',
        f'```"><img/src={bait}>\n</code><img src={bait}>\n```',
        f"{'>' * 500} deep",
    ]
    tab.exchange(hostile[0] + " **plain**", "\n\n".join(hostile))
    tab.wait_until_formatted()
    expect(tab.questions).to_have_text([hostile[0] + " **plain**"])
    expect(tab.answers).to_contain_text(hostile[0])
    expect(tab.answers.locator("img, script, link, style, iframe, [onload], [onmouseover]")).to_have_count(0)
    links = tab.answers.locator("a").evaluate_all("links => links.map((link) => [link.href, link.rel])")
    assert links == [[f"{bait}{query}", "noreferrer"] for query in ("?q=1", "?q=2", "")]
    assert requested == []


def test_the_page_builds_only_listed_elements_whatever_the_server_says(tab):
    blocks = [["script", {}, ["1"]], ["a", {"href": "javascript:1", "onclick": "1"}, ["2"]]]
    tree = {"blocks": blocks, "settled_blocks": 0, "settled_lines": 0, "seconds": 0}
    tab.page.route("**/page/markdown", lambda route: route.fulfill(json=tree))
    tab.exchange("Hello", "Hi")
    tab.wait_until_formatted()
    assert tab.answers.inner_html().startswith("<span>1</span><a>2</a>")


def test_text_shows_while_it_cannot_be_formatted(tab):
    tab.page.route("**/page/markdown", lambda route: route.abort())
    tab.exchange("Hello", "**One**\n\nTwo")
    expect(tab.answers).to_have_text("**One**\n\nTwo")
    tab.page.unroute("**/page/markdown")
    tab.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(tab.answers.locator("strong")).to_have_text("One")


def test_a_long_answer_costs_by_the_frame_and_not_by_the_token(tab):
    page, sizes = tab.page, []
    paragraph = [*[event(content="word ")] * 99, event(content="end.\n\n")]
    tab.say("Go on")
    tab.write(*paragraph * 50)
    expect(tab.answers.locator("p:not(.raw)")).to_have_count(50)
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    page.on("request", lambda sent: sent.url.endswith("/markdown") and sizes.append(len(sent.post_data)))
    page.evaluate(COUNT_CHANGES)
    tab.write(*[*paragraph * 2, NEXT_FRAME] * 25)
    expect(tab.answers.locator("p:not(.raw)")).to_have_count(100)
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
    assert metrics["LayoutCount"] < 200 and page.evaluate("changes") < 500
    assert max(sizes) <= 52 * len("word " * 99 + "end.\n\n")
    expect(tab.answers.locator("p:not(.raw)").last).to_be_in_viewport()

    page.get_by_role("main").evaluate("main => main.scrollTop = 0")
    tab.finish("The very end.")
    tab.wait_until_formatted()
    expect(tab.questions).to_be_in_viewport()
    tab.button("Go to the end").click()
    expect(page.get_by_text("The very end.")).to_be_in_viewport()
