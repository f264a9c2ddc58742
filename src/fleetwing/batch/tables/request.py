"""`TableRequest`: what is asked of every row, with a table's defaults, and the records of its answers.

A record is JSON. That of a text has `text` and `tokens`, and perhaps `reasoning`, `probability` and `is_cut`.
That of an embedding has `vector`, as float32 in base64. Both have an `origin`. A failure has only `error`.
"""

import base64
import dataclasses
import json
import re
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetwing.batch.fingerprints import Setup, digest_json, params_in_effect
from fleetwing.batch.items import ORIGIN, BatchItem, ItemError, Outcome, PooledResult, Record, RowPrompt
from fleetwing.batch.tables.template import RowTemplate
from fleetwing.checks import is_list_of
from fleetwing.errors import RequestError
from fleetwing.frontend.inputs import ChatOptions, check_chat_options, template_variables
from fleetwing.frontend.pooling import PoolingRequest
from fleetwing.frontend.tasks import Task
from fleetwing.params import SamplingParams

# Greedy decoding can loop, and without a limit one such row would fill the context.
DEFAULT_MAX_TOKENS = 1024
_FOR_EMBEDDING_TOO = ("adapter", "priority", "cache_salt", "cache_user")
_BLACK_IMAGE = "data:;base64," + base64.b64encode(b"P5 32 32 255\n" + bytes(32 * 32)).decode()
_IMAGE_PART = re.compile(r"^messages\[\d\]\.content\[\d+\]")
_BRANCHES = ("allOf", "anyOf", "oneOf", "$ref", "if", "patternProperties", "unevaluatedProperties")


class TableRequest:
    """The prompt and the settings that all rows share. Call `choose_task` once the model is known."""

    def __init__(
        self,
        template: RowTemplate,
        params: SamplingParams,
        options: ChatOptions,
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        adapter_path: Path | None = None,
    ) -> None:
        check_chat_options(options)
        _refuse_what_has_no_column(params)
        self.template, self._adapter_path = template, adapter_path
        self.task: Task = "generate"
        fields = (each for each in dataclasses.fields(params) if each.name not in _FOR_EMBEDDING_TOO)
        self._for_text = [  # the settings that were given, and that only generating reads
            *(each.name for each in fields if getattr(params, each.name) != each.default),
            *(name for name in ("system", "image") if getattr(template, name) is not None),
            *options,
        ]
        self._asks_for_vectors = dimensions is not None or truncate
        if self._for_text and self._asks_for_vectors:
            raise RequestError(
                "dimensions and truncate are for embedding, and the other settings for generating"
            )
        shared = {name: getattr(params, name) for name in _FOR_EMBEDDING_TOO}
        self._pooling = PoolingRequest(
            texts=(), dimensions=dimensions, truncate=truncate, field="the text", **shared
        )
        self.params = _with_defaults(params)
        variables = template_variables(options)
        self.thinks = bool(variables.get("enable_thinking", params.thinking_budget))
        self._options = (
            options if "enable_thinking" in variables else options | ChatOptions(enable_thinking=self.thinks)
        )

    @property
    def is_sampled(self) -> bool:
        return self.params.temperature != 0

    def choose_task(self, tasks: Set[Task]) -> None:
        """A model that can embed does, unless a setting asks for text."""
        embeds = self._asks_for_vectors or ("embed" in tasks and not self._for_text)
        self.task = "embed" if embeds else "generate"
        if not embeds and tasks == {"embed"}:
            raise RequestError(f"{self._for_text[0]} is for generating text, and this is an embedding model")

    def item(self, values: Sequence[str], key: str = "") -> BatchItem:
        """The row's `key` varies the seed, or all rows would draw the same numbers and lean alike."""
        params = self.params
        if params.seed is not None:
            params = replace(params, seed=int(digest_json([params.seed, key])[:16], 16))
        prompt: PoolingRequest | RowPrompt
        if self.task == "embed":
            prompt = replace(self._pooling, texts=[self.template.text(values)])
        else:
            prompt = RowPrompt(self.template.messages(values), self._options)
        return BatchItem(prompt, params, adapter_path=self._adapter_path)

    def probe(self) -> BatchItem:
        """An item that can fail only for what all rows share."""
        places = range(len(self.template.names))
        return self.item([_BLACK_IMAGE if place == self.template.image_place else "x" for place in places])

    def digest(self, setup: Setup, adapter_digest: str | None) -> str:
        """A name for all that decides the answers, besides each row's values."""
        if self.task == "embed":
            asked: Any = [self._pooling.dimensions, self._pooling.truncate]
        else:
            params = params_in_effect(self.params)
            if not (self.params.searches_beams or self.params.best_of):
                del params["max_tokens"]  # It only cuts an answer short, which `holds` allows for.
            asked = [params | {"adapter": None}, self._options]
        return digest_json([setup, adapter_digest, self.template.shape, self.task, asked])

    def holds(self, record: Record, max_model_len: int) -> bool:
        """Whether a stored record is intact, and what this run would give under its limits."""
        origin, most = record.get(ORIGIN), self.params.max_tokens or 0
        cut_at = origin.get("cut_at", max_model_len) if isinstance(origin, dict) else None
        if not isinstance(cut_at, int) or cut_at < max_model_len:
            return False
        match self.task, record:
            case "embed", {"vector": str(vector)}:
                return _is_vector(vector)
            case "generate", {"text": str(), "tokens": int(tokens)}:
                is_at_limit = record.get("is_cut") and "cut_at" not in record[ORIGIN]
                return tokens == most if is_at_limit else tokens <= most
        return False

    def record(self, outcome: Outcome) -> Record:
        if isinstance(outcome, ItemError):
            return {"error": in_a_rows_words(outcome.error)}
        if isinstance(outcome, PooledResult):
            vector = base64.b64encode(outcome.call.vectors[0].astype("<f4").tobytes()).decode()
            return {"vector": vector, ORIGIN: outcome.origin}
        [output] = outcome.result.outputs
        text, probability = outcome.choice or (output.text, None)
        extras = {"reasoning": output.reasoning, "probability": probability}
        extras["is_cut"] = output.finish_reason == "length" or None
        filled = {key: value for key, value in extras.items() if value is not None}
        return {"text": text, "tokens": len(output.token_ids), **filled, ORIGIN: outcome.origin}


def in_a_rows_words(error: str) -> str:
    """An error without the messages that a row was made into, which the user never wrote."""
    return _IMAGE_PART.sub("the prompt" if "is an image" in error else "the image", error).replace(
        "prompt is an image", "prompt has an image"
    )


def _is_vector(text: str) -> bool:
    try:
        return len(base64.b64decode(text, validate=True)) % 4 == 0
    except ValueError:
        return False


def _refuse_what_has_no_column(params: SamplingParams) -> None:
    asked = {
        "n": params.n > 1,
        "logprobs": params.logprobs is not None,
        "prompt_logprobs": params.prompt_logprobs is not None,
    }
    if name := next((name for name, is_asked in asked.items() if is_asked), None):
        raise RequestError(f"{name} cannot be used for a table, which has one answer a row; use chat")


def _with_defaults(params: SamplingParams) -> SamplingParams:
    defaults: dict[str, Any] = {}
    if params.max_tokens is None:
        defaults["max_tokens"] = max(DEFAULT_MAX_TOKENS + (params.thinking_budget or 0), params.min_tokens)
    if (params.temperature, params.top_k, params.top_p) == (None, None, None) and not params.min_p:
        defaults["temperature"] = 0.0
    if params.choice and params.repetition_penalty is None:
        defaults["repetition_penalty"] = 1.0  # A model's own would count against the choices in the prompt.
    if isinstance(params.json_schema, str):
        schema = json.loads(params.json_schema)
        names, required = schema.get("properties"), schema.get("required", [])
        lists_all = isinstance(names, dict) and is_list_of(required, str) and set(required) <= names.keys()
        if names and lists_all and not any(key in schema for key in _BRANCHES):
            defaults["json_schema"] = {"additionalProperties": False} | schema  # Others would have no column.
    return replace(params, **defaults)
