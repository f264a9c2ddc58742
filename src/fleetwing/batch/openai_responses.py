"""An answer as the body of an OpenAI response."""

import time
from itertools import accumulate

from fleetwing.batch.jobs import Answer, Record
from fleetwing.results import Output


def chat_completion(answer: Answer, fingerprint: str) -> Record:
    [output] = answer.result.outputs
    choice = {
        "message": {"role": "assistant", "content": output.text, "refusal": None},
        "logprobs": _chat_logprobs(answer, output),
    }
    return {"id": f"chatcmpl-{fingerprint}", "object": "chat.completion", **_common(answer, choice)}


def text_completion(answer: Answer, fingerprint: str) -> Record:
    [output] = answer.result.outputs
    choice = {"text": output.text, "logprobs": _text_logprobs(answer, output)}
    return {"id": f"cmpl-{fingerprint}", "object": "text_completion", **_common(answer, choice)}


def _common(answer: Answer, choice: Record) -> Record:
    [output] = answer.result.outputs
    prompt_tokens, completion_tokens = len(answer.result.prompt_token_ids), len(output.token_ids)
    return {
        "created": int(time.time()),
        "model": answer.model,
        "choices": [{"index": 0, **choice, "finish_reason": output.finish_reason}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.result.num_cached_tokens},
        },
    }


def _positions(output: Output) -> list[tuple[int, float, list[tuple[int, float]]]]:
    """Each token's id, its log-probability, and its alternatives, best first."""
    assert output.logprobs is not None
    alternatives = output.top_logprobs or [{}] * len(output.token_ids)
    return [
        (token_id, logprob, list(others.items()))
        for token_id, logprob, others in zip(output.token_ids, output.logprobs, alternatives, strict=True)
    ]


def _chat_logprobs(answer: Answer, output: Output) -> Record | None:
    if output.logprobs is None:
        return None

    def scored(token_id: int, logprob: float) -> Record:
        return {
            "token": answer.vocabulary.token_text(token_id),
            "logprob": logprob,
            "bytes": list(answer.vocabulary.token_bytes(token_id)),
        }

    content = [
        scored(token_id, logprob) | {"top_logprobs": [scored(*other) for other in others]}
        for token_id, logprob, others in _positions(output)
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(answer: Answer, output: Output) -> Record | None:
    if output.logprobs is None:
        return None
    text_of = answer.vocabulary.token_text
    tokens = [text_of(token_id) for token_id in output.token_ids]
    return {
        "tokens": tokens,
        "token_logprobs": output.logprobs,
        # This older endpoint lists the chosen token among the alternatives, even when it is not a top one.
        "top_logprobs": [
            {text_of(each): score for each, score in (*others, (token_id, logprob))}
            for token_id, logprob, others in _positions(output)
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=len(answer.prompt_text)))[:-1],
    }
