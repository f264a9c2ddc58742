"""A tab with the chat page in it, and what a user does there."""

import json

from playwright.sync_api import expect

# Answers come from the test, through a stream that stays open. All other requests go to the server.
_SCRIPTED_ANSWERS = """{
  const fetchFromServer = fetch;
  window.asked = [];
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return fetchFromServer(path, options);
    asked.push(JSON.parse(options.body));
    const start = (stream) => {
      window.stream = stream;
      options.signal.onabort = () => {
        stream.error(options.signal.reason);
        window.stream = null;
      };
    };
    return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
  };
}"""
_WRITE = """async ([pieces, isLast]) => {
  while (!window.stream) await new Promise((resolve) => setTimeout(resolve, 5));
  for (const piece of pieces) {
    if (piece === null) await new Promise(requestAnimationFrame);
    else stream.enqueue(piece);
  }
  if (isLast) window.stream = null;
}"""
NEXT_FRAME = None


def event(finish_reason=None, **delta):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish_reason}]})}\n\n"


class Tab:
    def __init__(self, context, url, *, is_scripted=False, init_script=None):
        self.page = page = context.new_page()
        for script in filter(None, [is_scripted and _SCRIPTED_ANSWERS, init_script]):
            page.add_init_script(script)
        self.box = page.get_by_label("Message", exact=True)
        self.picker = page.get_by_label("Model or adapter")
        self.questions = page.locator(".user .text")
        self.answers = page.locator(".assistant .text")
        self.remark = page.locator(".assistant .remark").last
        self.alert = page.get_by_role("alert")
        self.chats = page.get_by_role("navigation").get_by_role("link")
        page.goto(url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def say(self, text):
        expect(self.picker).to_be_visible()
        self.box.fill(text)
        self.box.press("Enter")

    def set(self, **fields):
        """Fills settings, named as they are labelled."""
        self.button("Settings").click()
        for label, value in fields.items():
            self.page.get_by_role("dialog").get_by_label(label.replace("_", " ")).fill(value)
        self.button("Done").click()

    def write(self, *pieces):
        """Streams pieces of server-sent events to a scripted tab."""
        self.page.evaluate(_WRITE, [pieces, False])

    def finish(self, text="", reason="stop"):
        self.page.evaluate(_WRITE, [[event(reason, content=text), "data: [DONE]\n\n"], True])
        self.wait_until_idle()

    def exchange(self, question, answer):
        self.say(question)
        self.finish(answer)

    def wait_until_idle(self):
        expect(self.page.locator("#transcript:not(.busy):has(.assistant)")).to_be_attached()

    def wait_until_formatted(self):
        expect(self.page.locator(".raw:not(:empty)")).to_have_count(0)

    def last_request(self):
        return self.page.evaluate("asked.at(-1)")

    def last_prompt(self):
        return [message["content"] for message in self.last_request()["messages"]]
