"""A model's sampling defaults, and the tokens and strings that end a reply."""

import logging
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from fleetwing.errors import ModelError, RequestError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.control_tokens import ControlTokens
from fleetwing.frontend.text.detokenizer import StopStrings
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams
from fleetwing.sources.base import ModelSource

logger = logging.getLogger("fleetwing")

# Dividing logits by less than this can overflow, and could only ever pick the best token.
_GREEDY_BELOW = 1e-5

# Settings that would change the output and that we do not apply, each with the value that does nothing.
_NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "sequence_bias": [],
    "typical_p": 1,
}


class SamplingSettings(NamedTuple):
    """A request's sampling parameters, with the model's defaults filled in."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    repetition_penalty: float
    repeat_last_n: int | None = None  # None is all


@dataclass(frozen=True)
class GenerationConfig:
    """What a model's own files say about sampling and about where a reply ends."""

    eos_token_ids: frozenset[int]
    do_sample: bool
    defaults: SamplingParams
    suppressed_ids: frozenset[int]  # never generated

    @classmethod
    def load(cls, source: ModelSource) -> Self:
        found = source.generation_settings()
        eos_token_ids = frozenset[int]().union(
            *(_token_ids(settings.get("eos_token_id"), "eos_token_id", path) for path, settings in found)
        )
        path, settings = found[-1]
        sampling: dict[str, Any] = {name: settings.get(name) for name in SamplingSettings._fields}
        try:
            defaults = SamplingParams(**sampling, stop=settings.get("stop_strings") or None)
        except RequestError as error:
            raise ModelError(f"{path}: {error}") from None
        suppressed = _token_ids(settings.get("suppress_tokens"), "suppress_tokens", path)
        if isinstance(words := settings.get("bad_words_ids"), list):
            singles = [word for word in words if isinstance(word, list) and len(word) == 1]
            suppressed |= _token_ids([word[0] for word in singles], "bad_words_ids", path) - eos_token_ids
            settings = settings | {"bad_words_ids": [word for word in words if word not in singles]}
        skipped = [
            f"{name}={settings[name]}"
            for name, neutral in _NOT_APPLIED.items()
            if settings.get(name) not in (None, neutral)
        ]
        if skipped:
            logger.warning("%s sets %s, which Fleetwing does not apply", path.name, ", ".join(skipped))
        return cls(eos_token_ids, bool(settings.get("do_sample")), defaults, suppressed)

    def sampling_for(self, params: SamplingParams) -> SamplingSettings:
        """Fills what the request left unset. Without `do_sample`, a request that sets nothing is greedy."""
        asks_to_sample = any(getattr(params, name) is not None for name in ("temperature", "top_k", "top_p"))
        samples = (self.do_sample or asks_to_sample or bool(params.min_p)) and not params.searches_beams
        temperature = _first_set(params.temperature, self.defaults.temperature, 1.0)
        top_p = _first_set(params.top_p, self.defaults.top_p, 1.0)
        penalty, window = self._penalty_and_window(params)
        # A nucleus always holds the best token, so one of no mass holds that alone.
        if temperature < _GREEDY_BELOW or top_p == 0 or not samples:
            return SamplingSettings(0.0, 0, 1.0, 0.0, penalty, window)
        top_k = max(0, _first_set(params.top_k, self.defaults.top_k, 0))
        min_p = _first_set(params.min_p, self.defaults.min_p, 0.0)
        return SamplingSettings(temperature, top_k, top_p, min_p, penalty, window)

    def _penalty_and_window(self, params: SamplingParams) -> tuple[float, int | None]:
        """The model's window holds only while its own penalty acts, as it would limit the request's too."""
        penalty = _first_set(params.repetition_penalty, self.defaults.repetition_penalty, 1.0)
        window = params.repeat_last_n
        if window is None and params.repetition_penalty is None and penalty != 1:
            window = self.defaults.repeat_last_n
            if window == 0:
                return 1.0, None
        return penalty, None if window == -1 else window


def _first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _token_ids(value: object, name: str, path: Path) -> frozenset[int]:
    if value is None:
        return frozenset()
    ids: list[Any] = value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise ModelError(f"{path}: {name} must be an integer or a list of integers, not {value!r}")
    return frozenset(ids)


@dataclass
class StopResolver:
    """Gathers stop conditions from the model, its chat template and a request. Threads may share it."""

    tokenizer: Tokenizer
    generation: GenerationConfig
    template: ChatTemplate
    controls: ControlTokens
    vocab_size: int

    def __post_init__(self) -> None:
        ids = self.generation.eos_token_ids | self.tokenizer.eos_ids
        ids |= self.tokenizer.ids_of(self.template.end_tokens)
        # Some files list the end of a Harmony message, after which the answer is still to come.
        self._eos_ids = self._in_vocabulary(ids.difference(self.tokenizer.structural_tokens))

    @cached_property
    def chat_eos_ids(self) -> frozenset[int]:
        """The EOS ids, with the token by which the chat template ends the assistant's turn."""
        tokens = (self.controls.first_in(text.lstrip()) for text in self.template.texts_after_reply())
        end = next((token for token in tokens if token is not None), None)
        if end is None or end in self.tokenizer.structural_tokens:
            return self._eos_ids
        # One token may close each part of a reply, and then the answer is still to come.
        text = self.tokenizer.added_tokens[end]
        if text in self.tokenizer.markers or text in self.template.text_after_reasoning():
            return self._eos_ids
        return self._eos_ids | self._in_vocabulary({end})

    def for_request(
        self, prompt: list[int], params: SamplingParams, *, is_chat: bool
    ) -> tuple[frozenset[int], StopStrings]:
        """A request's EOS ids and stop strings. A raw prompt with control tokens after its BOS is a chat."""
        if params.ignore_eos:
            eos_ids, strings = frozenset[int](), params.stop_strings
        else:
            is_chat = is_chat or not self.controls.ids.isdisjoint(prompt[1:])
            eos_ids = self.chat_eos_ids if is_chat else self._eos_ids
            strings = params.stop_strings + self.generation.defaults.stop_strings
        added = self.tokenizer.added_tokens
        special = {
            token: added[token]
            for text in strings
            for token in self.tokenizer.encode(text, add_special_tokens=False)
            if token in self.tokenizer.special_ids and token < self.vocab_size and token not in eos_ids
        }
        return eos_ids, StopStrings(strings, special)

    def _in_vocabulary(self, ids: Set[int]) -> frozenset[int]:
        return frozenset(token for token in ids if 0 <= token < self.vocab_size)
