"""A request file's jobs and their outcomes as JSON, on their way to a replica and back."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fleetwing.batch.items import BatchItem, ChatPrompt, ItemError, ItemResult
from fleetwing.cluster.wire import Json, pack_params, unpack_params
from fleetwing.protocols.common.protocol import Vocabulary
from fleetwing.results import Metrics, Output, Result, ToolCall


def pack_job(job: BatchItem) -> Json:
    return {
        "prompt": vars(job.prompt) if isinstance(job.prompt, ChatPrompt) else job.prompt,
        "params": pack_params(job.params),
        "pin_system_prompt": job.pin_system_prompt,
        "bypass_cache": job.bypass_cache,
        "adapter_path": job.adapter_path and str(job.adapter_path),
    }


def unpack_job(fields: Json) -> BatchItem:
    prompt, path = fields["prompt"], fields["adapter_path"]
    unpacked: Json = {
        "prompt": ChatPrompt(**prompt) if isinstance(prompt, dict) else prompt,
        "params": unpack_params(fields["params"]),
        "adapter_path": path and Path(path),
    }
    return BatchItem(**fields | unpacked)


def pack_answer(outcome: ItemResult | ItemError) -> Json:
    if isinstance(outcome, ItemError):
        return {"error": outcome.error}
    result = outcome.result
    outputs = [vars(each) | {"tool_calls": list(map(vars, each.tool_calls))} for each in result.outputs]
    return {
        "result": vars(result) | {"outputs": outputs, "metrics": asdict(result.metrics)},
        "texts": [outcome.prompt_text, outcome.system_prompt_text],
        "origin": outcome.origin,
    }


def unpack_answer(fields: Json, model: str, vocabulary: Vocabulary) -> ItemResult | ItemError:
    if "error" in fields:
        return ItemError(fields["error"])
    result = fields["result"]
    unpacked: Json = {
        "outputs": [_unpack_output(output) for output in result["outputs"]],
        "prompt_top_logprobs": _by_token_id(result["prompt_top_logprobs"]),
        "metrics": Metrics(**result["metrics"]),
    }
    prompt_text, system_prompt_text = fields["texts"]
    return ItemResult(
        Result(**result | unpacked), prompt_text, system_prompt_text, model, vocabulary, fields["origin"]
    )


def _unpack_output(fields: Json) -> Output:
    calls = [ToolCall(**call) for call in fields["tool_calls"]]
    unpacked: Json = {"tool_calls": calls, "top_logprobs": _by_token_id(fields["top_logprobs"])}
    return Output(**fields | unpacked)


def _by_token_id(positions: list[Json | None] | None) -> Any:
    """JSON has made the keys text."""
    if positions is None:
        return None
    return [top and {int(token): logprob for token, logprob in top.items()} for top in positions]
