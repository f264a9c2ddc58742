"""One conversation through each official client, which sends back what it was given, as an agent would."""

import base64
import json
from contextlib import contextmanager
from typing import NamedTuple

import anthropic
import ollama
import openai
import openai.lib.streaming.chat
from support.gates import PATIENCE


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list  # names and parsed arguments


class Chat:
    """`tools` are in OpenAI's form. `thinks` asks for reasoning, and `schema` binds the answer."""

    def __init__(self, url, *, key="unused", system=None, tools=(), thinks=False, schema=None, most=300):
        self.client, self.history, self.call_ids = self.connect(url, key), [], []
        self.system, self.thinks, self.schema, self.most = system, thinks, schema, most
        self.functions = [tool["function"] for tool in tools]

    def __enter__(self):
        self.client.__enter__()
        return self

    def __exit__(self, *error):
        self.client.__exit__(*error)

    @staticmethod
    def connect(url, key):
        return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def _with_system(self):
        return [{"role": "system", "content": self.system}] * bool(self.system) + self.history


class Completions(Chat):
    error = openai.APIError

    def say(self, text, image=None):
        shown = [{"type": "image_url", "image_url": {"url": _url(image)}}] if image else []
        self.history.append({"role": "user", "content": [*shown, {"type": "text", "text": text}]})

    def give(self, result):
        self.history += ({"role": "tool", "tool_call_id": id, "content": result} for id in self.call_ids)

    def ask(self, stream):
        body = _given(
            messages=self._with_system(),
            tools=[{"type": "function", "function": each} for each in self.functions],
            reasoning_effort=self.thinks and "high",
            response_format=self.schema and {"type": "json_schema", "json_schema": {"schema": self.schema}},
            max_tokens=self.most,
        )
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(**body, stream=True):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**body)
        message = reply.choices[0].message
        self.history.append(message.model_dump(exclude_none=True, exclude={"parsed"}))
        self.call_ids = [call.id for call in message.tool_calls or ()]
        calls = [
            (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        return Said(getattr(message, "reasoning_content", ""), message.content or "", calls)


class Responses(Chat):
    error = openai.APIError

    def say(self, text, image=None):
        shown = [{"type": "input_image", "image_url": _url(image)}] if image else []
        self.history.append({"role": "user", "content": [*shown, {"type": "input_text", "text": text}]})

    def give(self, result):
        self.history += (
            {"type": "function_call_output", "call_id": id, "output": result} for id in self.call_ids
        )

    def ask(self, stream):
        body = _given(
            instructions=self.system,
            tools=[{"type": "function", **each} for each in self.functions],
            reasoning=self.thinks and {"effort": "high"},
            text=self.schema and {"format": {"type": "json_schema", "name": "x", "schema": self.schema}},
            max_output_tokens=self.most,
            **self._conversation(),
        )
        if stream:
            with self.client.responses.stream(**body) as events:
                *_, last = events
            response = last.response
        else:
            response = self.client.responses.create(**body)
        self._keep(response)
        calls = [item for item in response.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        return Said(
            reasoning, response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
        )

    def _conversation(self):
        return {"input": self.history}

    def _keep(self, response):
        self.history += response.output


class StoredResponses(Responses):
    """It leaves the history to the server."""

    previous = None

    def _conversation(self):
        return {"input": self.history, "previous_response_id": self.previous}

    def _keep(self, response):
        self.history, self.previous = [], response.id


class Messages(Chat):
    error = anthropic.APIError

    @staticmethod
    def connect(url, key):
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE)

    def say(self, text, image=None):
        source = image and {
            "type": "base64",
            "media_type": "image/png",
            "data": base64.b64encode(image).decode(),
        }
        shown = [{"type": "image", "source": source}] if image else []
        self.history.append({"role": "user", "content": [*shown, {"type": "text", "text": text}]})

    def give(self, result):
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in self.call_ids]
        self.history.append({"role": "user", "content": results})

    def ask(self, stream):
        format = self.schema and {"type": "json_schema", "schema": self.schema}
        body = _given(
            system=self.system,
            messages=self.history,
            tools=[
                {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                for each in self.functions
            ],
            thinking=self.thinks and {"type": "adaptive"},
            output_config={"effort": "high"} if self.thinks else format and {"format": format},
            max_tokens=self.most,
        )
        if stream:
            with self.client.messages.stream(**body) as events:
                message = events.get_final_message()
        else:
            message = self.client.messages.create(**body)
        self.history.append({"role": "assistant", "content": message.content})
        thinking, texts, calls = (
            [block for block in message.content if block.type == kind]
            for kind in ("thinking", "text", "tool_use")
        )
        self.call_ids = [call.id for call in calls]
        said = "".join(block.thinking for block in thinking), "".join(block.text for block in texts)
        return Said(*said, [(call.name, call.input) for call in calls])


class Ollama(Chat):
    error = ollama.ResponseError

    @staticmethod
    def connect(url, key):
        return ollama.Client(url, headers={"Authorization": f"Bearer {key}"}, timeout=PATIENCE)

    def say(self, text, image=None):
        self.history.append({"role": "user", "content": text, "images": image and [image]})

    def give(self, result):
        calls = self.history[-1]["tool_calls"]
        self.history += (
            {"role": "tool", "tool_name": call.function.name, "content": result} for call in calls
        )

    def ask(self, stream):
        body = _given(
            messages=self._with_system(),
            tools=[{"type": "function", "function": each} for each in self.functions],
            think=self.thinks and "high",
            format=self.schema,
            options={"num_predict": self.most},
        )
        parts = list(self.client.chat(**body, stream=True)) if stream else [self.client.chat(**body)]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        thinking, text = (
            "".join(getattr(part.message, key) or "" for part in parts) for key in ("thinking", "content")
        )
        calls = [call for part in parts for call in part.message.tool_calls or ()]
        self.history.append({"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls})
        return Said(thinking, text, [(call.function.name, call.function.arguments) for call in calls])


CHATS = (Completions, Responses, StoredResponses, Messages, Ollama)


@contextmanager
def submissions(runtime):
    """A list that gets the handle of each request that the runtime is given."""
    handles, submit = [], runtime.submit
    runtime.submit = lambda given: (handles.extend(given), submit(given))[1]
    try:
        yield handles
    finally:
        del runtime.submit


def tokens_of(handles):
    """Each one's prompt and reply."""
    results = (handle.future.result() for handle in handles)
    return [(result.prompt_token_ids, list(result.outputs[0].token_ids)) for result in results]


def _given(**fields):
    return {"model": "tiny"} | {name: value for name, value in fields.items() if value}


def _url(image):
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"
