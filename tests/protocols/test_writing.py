"""Responses and chunks for replies that a random model would not give."""

import math

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from fleetwing import SamplingParams
from fleetwing.protocols.openai.bodies import OpenAIRequest
from fleetwing.protocols.openai.chat import ChatProtocol
from fleetwing.protocols.openai.completions import CompletionProtocol
from fleetwing.results import Delta, Output, Result, ToolCall


class Bytes:
    special_ids = frozenset()

    def token_bytes(self, token_id):
        return bytes([token_id])

    def token_text(self, token_id):
        return self.token_bytes(token_id).decode(errors="replace")


def test_parallel_tool_calls_join_to_the_plain_reply():
    calls = [ToolCall(index=i, id=f"call_{i}", name=f"tool{i}", arguments='{"a": 1}') for i in range(2)]
    output = Output(text="On it", reasoning="Hm", tool_calls=calls, token_ids=[1], finish_reason="tool_calls")
    result = Result(outputs=[output], prompt_token_ids=[1])
    deltas = [Delta(text="", reasoning="Hm", token_ids=[1]), Delta(text="On it", token_ids=[1])]
    for call in calls:
        head = ToolCall(index=call.index, id=call.id, name=call.name, arguments='{"a"')
        deltas += [
            Delta(text="", tool_calls=[part], token_ids=[1])
            for part in (head, ToolCall(index=call.index, arguments=": 1}"))
        ]
    deltas.append(Delta(text="", token_ids=[], finish_reason="tool_calls", result=result))

    request = OpenAIRequest(params=SamplingParams(), messages=[{}], stream_usage=True)
    writer, state = ChatProtocol(request, "id", "m", Bytes()), ChatCompletionStreamState()
    updates = request.stream_updates((0, delta) for delta in deltas)
    middle = (piece for update in updates for piece in writer.stream_update(*update))
    ending = writer.stream_end(request.whole_updates([result]), request.usage([result]))
    text = "".join([*writer.stream_start(), *middle, *ending])
    *events, done, _ = text.split("\n\n")
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")))

    assert done == "data: [DONE]"
    for completion in (
        state.current_completion_snapshot,
        ChatCompletion.model_validate(writer.reply_object([result])),
    ):
        message = completion.choices[0].message
        assert (message.content, message.reasoning_content, completion.usage.total_tokens) == (
            "On it",
            "Hm",
            2,
        )
        joined = [(each.id, each.function.name, each.function.arguments) for each in message.tool_calls]
        assert joined == [(call.id, call.name, call.arguments) for call in calls]


def test_scores_are_strict_json_and_the_best_of_lookalike_tokens_stays():
    top = {0x80: -1.0, 0x81: -2.0}
    output = Output(
        text="a", token_ids=[97], logprobs=[-math.inf], top_logprobs=[top], finish_reason="length"
    )
    writer = CompletionProtocol(
        OpenAIRequest(params=SamplingParams(logprobs=2), prompts=["xy"]), "id", "m", Bytes()
    )
    body = writer.reply_object([Result(outputs=[output], prompt_token_ids=[1])])
    assert body["choices"][0]["logprobs"] == {
        "tokens": ["a"],
        "token_logprobs": [-9999],
        "top_logprobs": [{"\ufffd": -1, "a": -9999}],
        "text_offset": [2],
    }
