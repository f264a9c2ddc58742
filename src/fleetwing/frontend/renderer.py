"""From text, token ids or messages to the tokens and media that one model reads.

The renderer applies the chat template, loads images and tokenizes, on the caller's thread or a worker's. It
refuses a prompt that cannot fit as early as it can tell, so that an enormous one costs little.
"""

import json
import sys
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, Unpack

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.config import EngineConfig
from fleetwing.engine.memory import most_prompt_chars
from fleetwing.errors import RequestError
from fleetwing.frontend.boundaries import (
    NEXT_TURN,
    UNLIKE_TEXTS,
    BoundaryFinder,
    common_length,
    leading_system,
)
from fleetwing.frontend.cancellation import check_cancelled
from fleetwing.frontend.inputs import (
    EFFORTS,
    ChatOptions,
    PromptTooLongError,
    as_token_ids,
    check_chat_options,
    is_conversation,
    refuse_chat_options,
)
from fleetwing.frontend.text.chat_forms import with_images_at
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.control_tokens import ControlTokens
from fleetwing.frontend.text.infill import Infill, find_infill_format
from fleetwing.frontend.text.messages import ImagePart, clean_messages, image_parts
from fleetwing.frontend.text.tags import (
    HARMONY_MARKERS,
    HARMONY_REASONING,
    PLAIN_REASONING,
    THINKING_TAGS,
    ReasoningFormat,
    Tags,
)
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.frontend.tools.formats import HARMONY
from fleetwing.frontend.vision import load_processor
from fleetwing.models import Model
from fleetwing.models.media import MediaSpan
from fleetwing.params import SamplingParams

if TYPE_CHECKING:
    from fleetwing.frontend.tools.toolset import Toolset
    from fleetwing.frontend.vision.images import ImageHandle

# Tokenizing a megabyte takes about a second and 140 MB, so a long text is first counted in pieces.
_PIECE_CHARS = 32_768
_CUT_TOKENS = 64  # more than cutting a text in two can add


@dataclass(frozen=True)
class TokenPrompt:
    """A prompt as the engine takes it: token ids, some of which may stand for media."""

    answer_is_separate: ClassVar[bool] = False  # the answer is a text of its own, not more of this one
    ids: list[int]
    media: tuple[MediaSpan, ...] = ()
    shared_length: int = 0  # as in `EngineRequest`, like `boundaries`
    boundaries: tuple[int, ...] = ()

    @property
    def given_ids(self) -> list[int]:
        """The tokens of what the caller sent."""
        return self.ids

    @property
    def continued_ids(self) -> list[int]:
        """The last tokens, which the answer continues. Only they are penalized and scored."""
        return self.ids

    def has_text(self, special_ids: Set[int]) -> bool:
        """Whether there is any text for the answer to continue."""
        return not all(id in special_ids for id in self.ids)

    def check_scorable(self) -> None:
        """Raises if `prompt_logprobs` cannot be had."""

    def shared_with(self, other_ids: list[int]) -> "TokenPrompt":
        """Its longest prefix that also starts the other, and cuts no span of its media."""
        length = common_length(self.ids, other_ids)
        length = next((span.start for span in self.media if span.start < length < span.end), length)
        media = tuple(span for span in self.media if span.end <= length)
        return TokenPrompt(self.ids[:length], media).with_boundaries(*self.boundaries)

    def with_boundaries(self, *lengths: int) -> "TokenPrompt":
        """The same prompt, with those of these boundaries too that lie inside it."""
        inside = {length for length in (*self.boundaries, *lengths) if 0 < length < len(self.ids)}
        return replace(self, boundaries=tuple(sorted(inside)))


class Renderer:
    """Turns text, token ids or messages into one model's `TokenPrompt`s. Safe to share between threads."""

    fallback_template: ClassVar[str | None] = None  # for a model that has no chat template
    why_no_prefixes: ClassVar[str | None] = None  # if prompts that start alike have nothing to share
    _templates_add_special_tokens: ClassVar[bool] = True

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self.max_model_len = model.trained_context  # until the engine has settled it
        self.affordable_chars = sys.maxsize  # in a prompt, by the memory budget
        self.template = ChatTemplate(model.source, config.chat_template, self.fallback_template)
        # This holds the GIL throughout, so nothing is gained by loading it on another thread.
        self.tokenizer, self.reasoning = _tokenizer_and_reasoning(model, self.template, config.thinking_tags)
        self.vocab_size = model.vocab_size
        self._processor = load_processor(model, config.max_image_tokens)
        if self._processor and self._processor.is_marked_in_text:
            self.template.image_marker = self._processor.marker
        self.takes_images = self._processor is not None
        self.image_loader = self._processor.loader if self._processor else None
        self.why_no_images = model.why_no_images
        self._is_tower_optional = model.is_tower_optional
        self._separator = model.sequence_format.separator
        self._needs_boundaries = bool(model.program.recurrent_ops) and config.prefix_caching

    def refuse_images(self, why: str) -> None:
        self._processor, self.image_loader, self.takes_images, self.why_no_images = None, None, False, why

    @property
    def largest_span(self) -> int:
        """The most tokens that one run of the model's encoder gives."""
        return self._processor.largest_part if self._processor else 0

    @cached_property
    def controls(self) -> ControlTokens:
        marker = self._processor and self._processor.marker
        end = (self.reasoning or PLAIN_REASONING).tags.closing
        return ControlTokens(self.tokenizer, lambda text: text == marker or self.template.mentions(text), end)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, templated: bool = False, count_to: int = 0
    ) -> list[int]:
        """Tokenizes a raw prompt as it is written or, if `templated`, what `render` gave.

        One that is far longer than the context, and than `count_to`, is refused from its start alone.
        """
        encode = self.controls.encode if templated else self.tokenizer.encode
        most = max(self.max_model_len, count_to)
        most_chars = min(most_prompt_chars(self.max_model_len), self.affordable_chars)
        # Pieces only count: a cut can change the tokens near it. The last characters are too few to matter.
        fewest = 0
        for start in range(0, min(len(text) - max(most, _PIECE_CHARS), most_chars), _PIECE_CHARS):
            check_cancelled()
            fewest += len(encode(text[start : start + _PIECE_CHARS], add_special_tokens=False)) - _CUT_TOKENS
            if fewest >= most:
                raise self._too_long(f"at least {fewest}")
        if len(text) > most_chars:
            limit = f"a max_model_len of {self.max_model_len}"
            limit = limit if most_chars == most_prompt_chars(self.max_model_len) else "the server's memory"
            raise PromptTooLongError(
                f"The prompt exceeds the available context size: it has {len(text)} characters, and "
                f"{limit} allows {most_chars}"
            )
        check_cancelled()
        return encode(text, add_special_tokens=add_special_tokens)

    def toolset(self, options: ChatOptions, params: SamplingParams | None = None) -> "Toolset | None":
        check_chat_options(options)
        tools, choice = options.get("tools"), options.get("tool_choice")
        if tools is None and choice is None:
            return None
        from fleetwing.frontend.tools.toolset import read_tools

        format = self.template.tool_support(options).format
        toolset = read_tools(tools, choice, options.get("parallel_tool_calls"), format)
        if toolset and format is HARMONY and self.reasoning is not HARMONY_REASONING:
            raise RequestError(
                "tools cannot be used: this chat template writes calls in Harmony's format, which needs the "
                f"tokens {', '.join(HARMONY_MARKERS)} and no thinking_tags"
            )
        if toolset and params and isinstance(params.json_schema, str):
            return replace(toolset, answer_schema=json.loads(params.json_schema))
        return toolset

    def render(self, messages: object, options: ChatOptions, toolset: "Toolset | None" = None) -> str:
        """The prompt for some messages, with a marker for each image. `toolset` is that of the options.

        It may be escaped, so show only what `controls.unescape` makes of it.
        """
        messages = self._with_images_placed(messages)
        return self.template.render(messages, toolset or self.toolset(options), self.controls, **options)

    def join(self, messages: object) -> str:
        """The messages' contents, with no template. An image is written as the template writes it."""
        image = self.template.image_text if self._image_parts(messages) else ""
        chat = clean_messages(self._with_images_placed(messages))
        contents = (message.get("content", "") for message in chat)
        return "".join(
            content if isinstance(content, str) else "".join(part.get("text", image) for part in content)
            for content in contents
        )

    def load_images(self, messages: object) -> list["ImageHandle"]:
        futures = list(self.image_futures(messages))
        return [future.result() for future in futures]

    def image_futures(self, messages: object) -> Iterator["Future[ImageHandle]"]:
        """Loads the images one at a time, so that requests take turns, until the context is full."""
        parts = self._image_parts(messages)
        if not parts or self._processor is None:
            return
        from fleetwing.frontend.vision.image_loader import load_image_part

        tokens = 0
        for count, part in enumerate(parts):
            if tokens >= self.max_model_len:
                raise self._too_long(f"at least {tokens}", f" for its first {count} image(s)")
            try:
                yield (future := load_image_part(part, self._processor.loader))
                layout = self._processor.lay_out(future.result())
            except RequestError as error:
                # The future holds the error, whose frames would hold the future and every image, in a cycle.
                raise RequestError(f"{part.where}: {error}") from error.with_traceback(None)
            tokens += self._processor.count_tokens(layout)

    def tokenize(
        self, text: str, images: Sequence["ImageHandle"], *, templated: bool = True, count_to: int = 0
    ) -> TokenPrompt:
        """Tokenizes what `render` gave or, if not `templated`, what `join` did."""
        adds, processor = not (templated and self._templates_add_special_tokens), self._processor
        encode = partial(self.encode, templated=templated, count_to=count_to)
        # No answer to text may depend on whether an optional tower was loaded.
        if processor is None or (self._is_tower_optional and not images):
            return TokenPrompt(encode(text, add_special_tokens=adds))
        ids, media = processor.prepare(
            text, images, lambda part: encode(part, add_special_tokens=adds and part != processor.marker)
        )
        return TokenPrompt(ids, tuple(media))

    def tokenize_chat(
        self, messages: object, options: ChatOptions, toolset: "Toolset | None" = None, *, count_to: int = 0
    ) -> TokenPrompt:
        text = self.render(messages, options, toolset)
        return self.tokenize(text, self.load_images(messages), count_to=count_to)

    def chat_prompt(
        self, messages: object, options: ChatOptions, toolset: "Toolset | None", *, has_user: bool = False
    ) -> TokenPrompt:
        """A chat's prompt, with what the cache needs to know of it. `has_user`: it has a `cache_user`."""
        if self._needs_boundaries:
            text = self.render(messages, options, toolset)
            prompt = self.tokenize(text, self.load_images(messages))
            finder = self._boundary_finder(text, prompt.ids, options, toolset)
            prompt = prompt.with_boundaries(finder.system_end(messages), finder.next_turn(messages))
        else:
            prompt = self.tokenize_chat(messages, options, toolset)
        if not has_user:
            return prompt
        prompt = replace(prompt, shared_length=self._shared_length(prompt, messages, options, toolset))
        # Other users part from it here. That is before its system prompt ends, if that shows documents.
        is_apart = prompt.shared_length >= BLOCK_TOKENS and self._needs_boundaries
        return prompt.with_boundaries(prompt.shared_length) if is_apart else prompt

    def untemplated_prompt(self, messages: object) -> TokenPrompt:
        """The prompt of messages that are joined with no template."""
        text, images = self.join(messages), self.load_images(messages)
        prompt = self.tokenize(text, images, templated=False)
        if not (self._needs_boundaries and (system := leading_system(messages))):
            return prompt
        alone = self.tokenize(self.join(system), images[: len(image_parts(system))], templated=False)
        return prompt.with_boundaries(common_length(prompt.ids, alone.ids))

    def infill_prompt(self, infill: Infill) -> tuple[list[int], list[int]]:
        """The tokens that ask for the gap to be filled, and those by which the model ends the filling."""
        if (format := find_infill_format(self.tokenizer, self.controls)) is None:
            raise RequestError("This model cannot fill in the middle: its vocabulary has no markers for that")
        ids = self.encode(format.prompt(infill, self.controls), templated=True)
        return ids, sorted(id for id in self.tokenizer.ids_of(format.end_tokens) if id < self.vocab_size)

    def validate(self, prompt: object, *, answered: bool = True) -> TokenPrompt:
        """Checks text, ids or a `TokenPrompt`, and makes it ready for the engine. A pin is not `answered`."""
        ids = self._checked_ids(prompt)
        return replace(prompt, ids=ids) if isinstance(prompt, TokenPrompt) else TokenPrompt(ids)

    def prefix(self, given: object, **options: Unpack[ChatOptions]) -> TokenPrompt:
        """A prompt's tokens, or for messages those that any chat starting with them would start with."""
        if not is_conversation(given):
            refuse_chat_options(options)
            return self.validate(given, answered=False)
        if options.keys() & {"add_generation_prompt", "continue_final_message"}:
            return self.validate(self.chat_prompt(given, options, self.toolset(options)), answered=False)
        # A template may move a system message or close the last turn differently, so ask it: let the chat
        # go on in two ways, and keep what they share.
        assert isinstance(given, Sequence)
        if clean_messages(given)[-1]["role"] in ("user", "tool"):
            endings = [[], [*NEXT_TURN]]
        else:
            endings = [[{"role": "user", "content": text}] for text in UNLIKE_TEXTS]
        images = self.load_images(given)
        texts = [self.render([*given, *end], options) for end in endings]
        one, other = (self.tokenize(text, images) for text in texts)
        if self._needs_boundaries:
            finder = self._boundary_finder(texts[0], one.ids, options, self.toolset(options))
            one = one.with_boundaries(finder.system_end(given))
        return self.validate(one.shared_with(other.ids))

    def _boundary_finder(
        self, text: str, ids: list[int], options: ChatOptions, toolset: "Toolset | None"
    ) -> BoundaryFinder:
        opened = options | ChatOptions(continue_final_message=False, add_generation_prompt=True)
        marker = self._processor.marker if self._processor else None
        render = partial(self.render, options=opened, toolset=toolset)
        return BoundaryFinder(text, ids, render, self.controls, marker)

    def _shared_length(
        self, prompt: TokenPrompt, messages: object, options: ChatOptions, toolset: "Toolset | None"
    ) -> int:
        """How many tokens of a chat's prompt come from its leading system messages and its tools alone."""
        if self.why_no_prefixes:
            return 0
        system = leading_system(messages)
        # A template's other variables, such as documents, may be the user's own.
        variables = options.get("chat_template_kwargs") or {}
        switches: dict[str, object] = {
            name: value for name, value in variables.items() if isinstance(value, bool)
        }
        if variables.get("reasoning_effort") in EFFORTS:
            switches["reasoning_effort"] = variables["reasoning_effort"]
        options = options | ChatOptions(chat_template_kwargs=switches, continue_final_message=False)
        chats = ([*system, {"role": "user", "content": text}] for text in UNLIKE_TEXTS)
        try:
            return min(
                len(prompt.shared_with(self.tokenize_chat(chat, options, toolset).ids).ids) for chat in chats
            )
        except RequestError:  # The template takes no such chat, so nothing is known to be common.
            return 0

    def _checked_ids(self, prompt: object, following: int = 0) -> list[int]:
        """Its ids, if they are valid and leave room for so many `following` tokens and an answer."""
        given = prompt.ids if isinstance(prompt, TokenPrompt) else prompt
        if isinstance(prompt, list) and len(prompt) >= self.max_model_len:
            raise self._too_long(str(len(prompt)))  # before each id is checked
        # Text is checked too: a tokenizer can have added tokens that the model has no row for.
        ids = as_token_ids(self.encode(given) if isinstance(given, str) else given, self.vocab_size)
        if not ids:
            raise RequestError("The prompt is empty")
        if len(ids) + len(self._separator) + following >= self.max_model_len:
            of_images = sum(span.length for span in prompt.media) if isinstance(prompt, TokenPrompt) else 0
            detail = f", {of_images} of them for images" if of_images else ""
            raise self._too_long(str(len(ids) + following), detail)
        return ids

    def _image_parts(self, messages: object) -> list[ImagePart]:
        parts = image_parts(messages)
        if parts and self._processor is None:
            raise RequestError(f"{parts[0].where} is an image, but {self.why_no_images}")
        return parts

    def _with_images_placed(self, messages: object) -> object:
        """The messages, with their images where their text refers to them, if this model has such a way."""
        if self._image_parts(messages) and self._processor and (reference := self._processor.reference):
            return [with_images_at(message, reference) for message in clean_messages(messages)]
        return messages

    def _too_long(self, tokens: str, detail: str = "") -> PromptTooLongError:
        more = "two" if self._separator else "one"
        # Clients such as LiteLLM know this fault by OpenAI's words for it.
        return PromptTooLongError(
            f"This model's maximum context length is {self.max_model_len} tokens (max_model_len), which must "
            f"hold the prompt and at least {more} more. However, your prompt has {tokens} tokens{detail}. "
            "Please reduce the length of the messages."
        )


def _tokenizer_and_reasoning(
    model: Model, template: ChatTemplate, tags: tuple[str, str] | None
) -> tuple[Tokenizer, ReasoningFormat | None]:
    """How the model marks its reasoning, if it does, and a tokenizer in which a reply's markers have text."""
    reasoning = template.reasoning
    if tags is not None and (reasoning is None or reasoning.tags != tags):
        reasoning = ReasoningFormat(Tags(*tags))
    if reasoning is HARMONY_REASONING:
        tokenizer = Tokenizer(model.source, structure=HARMONY_MARKERS)
        return tokenizer, reasoning if tokenizer.structural_tokens else None
    tokenizer = Tokenizer(model.source, (*(reasoning or PLAIN_REASONING).tags, *template.call_markers))
    return tokenizer, reasoning or (PLAIN_REASONING if tokenizer.has_token(THINKING_TAGS.closing) else None)
