"""The tokens and strings that end a reply, from all the places where a model or a request names them."""

from collections.abc import Set
from functools import cached_property
from typing import NamedTuple

from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.control_tokens import ControlTokens
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.frontend.text.stops import StopStrings
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams


class Stops(NamedTuple):
    """Of one request."""

    eos_ids: frozenset[int]
    strings: StopStrings


class Ends:
    """Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        generation: GenerationConfig,
        template: ChatTemplate,
        controls: ControlTokens,
        vocab_size: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._controls = controls
        self._vocab_size = vocab_size
        self._stop_strings = generation.defaults.stop_strings
        self._eos_ids = self._in_vocabulary(generation.eos_token_ids | tokenizer.eos_ids)

    @cached_property
    def chat_eos_ids(self) -> frozenset[int]:
        """With the token by which the chat template ends the assistant's turn."""
        tokens = (self._controls.first_in(text.lstrip()) for text in self._template.texts_after_reply())
        end = next((token for token in tokens if token is not None), None)
        if end is None:
            return self._eos_ids
        # One token may close each part of a reply, and then the answer is still to come.
        text = self._tokenizer.added_tokens[end]
        if text in self._tokenizer.markers or text in self._template.text_after_reasoning():
            return self._eos_ids
        return self._eos_ids | self._in_vocabulary({end})

    def for_request(self, prompt: list[int], params: SamplingParams, *, is_chat: bool) -> Stops:
        """A raw prompt counts as a chat if it has a control token other than a BOS."""
        if params.ignore_eos:
            eos_ids, strings = frozenset[int](), params.stop_strings
        else:
            is_chat = is_chat or not self._controls.ids.isdisjoint(prompt[1:])
            eos_ids = self.chat_eos_ids if is_chat else self._eos_ids
            strings = params.stop_strings + self._stop_strings
        added = self._tokenizer.added_tokens
        special = {
            token: added[token]
            for text in strings
            for token in self._tokenizer.encode(text, add_special_tokens=False)
            if token in self._tokenizer.special_ids and token < self._vocab_size and token not in eos_ids
        }
        return Stops(eos_ids, StopStrings(strings, special))

    def _in_vocabulary(self, ids: Set[int]) -> frozenset[int]:
        return frozenset(token for token in ids if 0 <= token < self._vocab_size)
