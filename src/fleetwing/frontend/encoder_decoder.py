"""Prompts for an encoder-decoder model, such as T5.

What the caller sends is the encoder's input, the source. The engine gets it as one span of media, followed
by the decoder's start token and any text that the answer is to begin with. Each row of a source depends on
all of it, so two prompts share nothing unless their sources are equal.
"""

from array import array
from collections.abc import Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Unpack

from fleetwing.cache.hashing import hash_fields
from fleetwing.checks import check_unicode
from fleetwing.errors import RequestError
from fleetwing.frontend.inputs import ChatOptions, as_token_ids, is_conversation
from fleetwing.frontend.renderer import Renderer, TokenPrompt
from fleetwing.frontend.text.messages import clean_messages
from fleetwing.models import Model
from fleetwing.models.t5 import EncoderDecoderFormat, source_span

if TYPE_CHECKING:
    from fleetwing.frontend.tools.toolset import Toolset


@dataclass(frozen=True)
class EncoderDecoderPrompt(TokenPrompt):
    """A source, and what its answer has `begun` with. Until it is validated, `ids` are the source alone."""

    answer_is_separate = True
    begun: list[int] = field(default_factory=list)

    @property
    def given_ids(self) -> list[int]:
        return self.ids[: self.media[0].end if self.media else None] + self.begun

    @property
    def continued_ids(self) -> list[int]:
        return self.ids[self.media[0].end :]

    def has_text(self, special_ids: Set[int]) -> bool:
        return bool(self.begun) and super().has_text(special_ids)

    def check_scorable(self) -> None:
        if not self.begun:
            raise RequestError(
                "An encoder-decoder model does not predict its input: it has no prompt_logprobs. To score "
                "an answer, send it as the assistant's final message, with continue_final_message"
            )


class EncoderDecoderRenderer(Renderer):
    """Makes `EncoderDecoderPrompt`s. A final message that is to be continued goes to the decoder."""

    # The model takes one text, and has no notion of turns.
    fallback_template = "{{ messages | selectattr('content') | map(attribute='content') | join('\\n\\n') }}"
    why_no_prefixes = "this model encodes each input whole"
    _templates_add_special_tokens = False  # They know nothing of the one that ends a source.

    @property
    def largest_span(self) -> int:
        return self.max_model_len

    def render(self, messages: object, options: ChatOptions, toolset: "Toolset | None" = None) -> str:
        if options.get("continue_final_message"):
            self._image_parts(messages)
            messages, _ = self._split_answer(messages)
            options = options | ChatOptions(continue_final_message=False)
        return super().render(messages, options, toolset)

    def tokenize_chat(
        self, messages: object, options: ChatOptions, toolset: "Toolset | None" = None, *, count_to: int = 0
    ) -> TokenPrompt:
        prompt = super().tokenize_chat(messages, options, toolset, count_to=count_to)
        if not options.get("continue_final_message"):
            return prompt
        _, answer = self._split_answer(messages)
        check_unicode("The prompt", answer)
        begun = self.encode(self.controls.escape(answer), add_special_tokens=False, templated=True)
        return EncoderDecoderPrompt(prompt.ids, begun=begun)

    def validate(self, prompt: object, *, answered: bool = True) -> TokenPrompt:
        begun = prompt.begun if isinstance(prompt, EncoderDecoderPrompt) else []
        source = self._checked_ids(prompt, len(begun))
        span = source_span(source, hash_fields(source=array("Q", source).tobytes()))
        own = [*self._separator, *as_token_ids(begun, self.vocab_size)] if answered or begun else []
        return EncoderDecoderPrompt([*source, *own], (span,), begun=begun)

    def prefix(self, given: object, **options: Unpack[ChatOptions]) -> TokenPrompt:
        if is_conversation(given):
            return self.validate(self.tokenize_chat(given, options), answered=False)
        return super().prefix(given, **options)

    def _split_answer(self, messages: object) -> tuple[list[object], str]:
        """The messages for the encoder, and the text that the decoder goes on from."""
        *earlier, last = clean_messages(messages)
        if not earlier or last["role"] != "assistant":
            raise RequestError(
                "With an encoder-decoder model, continue_final_message needs messages that are its input, "
                "and then one from the assistant that starts its answer"
            )
        return [*earlier], self.join([last])


def renderer_class(model: Model) -> type[Renderer]:
    return EncoderDecoderRenderer if isinstance(model.sequence_format, EncoderDecoderFormat) else Renderer
