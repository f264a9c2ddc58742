"""From texts, or a query and documents, to the tokens that an embedding model or a reranker reads.

It follows sentence-transformers: a prompt goes before the text or the query, special tokens go around, and a
pair that is too long loses tokens from the longer text first. A model with a template for pairs gets that
instead. Unlike there, no text can spell a control token, and none is cut unless that was asked for.
"""

import logging
import reprlib
import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fleetwing.checks import check_unicode
from fleetwing.config import EngineConfig
from fleetwing.engine.memory import most_prompt_chars
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.boundaries import common_length
from fleetwing.frontend.cancellation import check_cancelled
from fleetwing.frontend.inputs import PromptTooLongError
from fleetwing.frontend.renderer import Renderer
from fleetwing.frontend.text.bound_template import PROBE
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.control_tokens import ControlTokens
from fleetwing.frontend.text.plain_tokenizer import CONTROL_TAGS, PlainTokenizer
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.models import Model
from fleetwing.sources.pooling import PoolingConfig

logger = logging.getLogger("fleetwing")

# A longer text is tokenized only as far as is needed. Tokenizing a megabyte takes a second and 140 MB.
WHOLE_CHARS = 32_768
_CUT_TOKENS = 128  # more than a cut through a word can change
_CHARS_PER_TOKEN = 6  # a little more than in prose
_ROLE_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class PoolingPrompt(NamedTuple):
    """The tokens of one text or pair. A million may wait their turn, so they are packed."""

    ids: "array[int]"
    types: bytes = b""
    is_cut: bool = False


@dataclass(frozen=True)
class CallLayout:
    """What the texts of one call share."""

    prompt: str
    query: str | None
    limit: int  # the most tokens of one text or pair
    truncates: bool
    text_limit: int | None = None  # Each text is first cut to so many tokens.


Encode = Callable[[Sequence[str], int], list[PoolingPrompt]]
"""Tokenizes some of a call's texts. It also takes the index of the first, for errors."""


class PoolingRenderer(ABC):
    """Turns texts into one model's `PoolingPrompt`s. Safe to share between threads."""

    def __init__(self, model: Model, files: PoolingConfig) -> None:
        self.files = files
        self.max_tokens = model.trained_context  # in one text or pair, until the engine has settled it
        self.affordable_chars = sys.maxsize  # in a text, by the memory budget
        self._vocab_size = model.vocab_size
        # A decoder's classifier reads the last token that is not padding, and its EOS may be that too.
        skips_padding = files.has_classifier and not model.program.is_encoder_only
        self._padding = model.config.text().as_dict().get("pad_token_id") if skips_padding else None
        self._id_type = "H" if model.vocab_size <= 1 << 16 else "i"

    def prompt(self, name: str | None, role: str | None = None) -> str:
        """The model's prompt of this name, or else that for a query or a document, or else its default."""
        prompts = self.files.prompts
        if name is not None and name not in prompts:
            known = f"one of {', '.join(map(repr, prompts))}"
            advice = known if prompts else "unset, as this model's files have no prompts"
            raise RequestError(
                f"prompt_name must be {advice}, not {reprlib.repr(name)}. Any other prompt goes in the text"
            )
        if name is None and role is not None:
            return next(filter(None, map(prompts.get, _ROLE_PROMPTS[role])), "")
        return prompts.get(name or self.files.default_prompt_name or "", "")

    def pool_from(self, prompt: str) -> int:
        """The first position that is pooled."""
        return 0

    @abstractmethod
    def encoder(self, layout: CallLayout, name_of: Callable[[int], str]) -> Encode:
        """The function for one call's texts. `name_of` is how errors name the text at an index."""

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A lone text's ids, with no prompt. They may be more than the model takes."""
        if len(text) > self._most_chars:
            raise PromptTooLongError(
                f"The prompt has {len(text)} characters, and the limit is {self._most_chars}"
            )
        check_unicode("The prompt", text)
        return self._tokenize(text, add_special_tokens)

    @abstractmethod
    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @property
    def _most_chars(self) -> int:
        return min(most_prompt_chars(self.max_tokens), self.affordable_chars)

    def _encode_enough(
        self,
        encode: Callable[[str], list[int]],
        text: str,
        name: str,
        layout: CallLayout,
        chars: int,
        left: bool,
    ) -> tuple[list[int], bool]:
        """A text's ids, or those of enough of its start (with `left`, its end). And whether that is all."""
        while True:
            check_cancelled()
            chars = min(chars, self._most_chars)
            ids = encode(text[-chars:] if left else text[:chars])
            if len(text) <= chars or len(ids) > layout.limit + _CUT_TOKENS:
                return ids, len(text) <= chars
            if chars == self._most_chars:
                if layout.truncates and chars == most_prompt_chars(self.max_tokens):
                    return ids, False
                raise PromptTooLongError(f"{name} has {len(text)} characters, and the limit is {chars}")
            chars *= 4

    def _too_long(self, name: str, count: int, is_exact: bool, layout: CallLayout) -> PromptTooLongError:
        tokens = count if is_exact else f"at least {max(count - _CUT_TOKENS, layout.limit + 1)}"
        beside = "" if layout.query is None else " together with the query"
        # Clients such as LiteLLM know this fault by OpenAI's words for it.
        return PromptTooLongError(
            f"{name} has {tokens} tokens{beside}, but this model's maximum context length is {layout.limit} "
            "tokens. Split it, or set truncate to cut it."
        )

    def _packed(self, ids: list[int], name: Callable[[], str], first: int = 0) -> "array[int]":
        if len(ids) <= first:
            raise RequestError(f"{name()} has no tokens, so there is nothing to pool")
        if max(ids) >= self._vocab_size:  # A tokenizer can have added tokens that the model has no row for.
            raise RequestError(f"{name()} has the token {max(ids)}, for which the model has no embedding")
        while len(ids) > 1 and ids[-1] == self._padding:
            ids = ids[:-1]
        return array(self._id_type, ids)


class FramedRenderer(PoolingRenderer):
    """The renderer of a model whose tokenizer puts the special tokens around a text or a pair."""

    def __init__(self, model: Model, files: PoolingConfig) -> None:
        super().__init__(model, files)
        prompts = ["", *files.prompts.values()]
        self._tokenizer = PlainTokenizer(model.source, prompts, lowercases=files.lowercases)
        self._single = self._tokenizer.frame(1)
        self._frame = self._tokenizer.frame(2) if files.task == "rerank" else self._single
        self._has_types = model.config.as_dict().get("type_vocab_size", 0) > 1

    def pool_from(self, prompt: str) -> int:
        if self.files.includes_prompt or not prompt:
            return 0
        lead, rest = self._tokenizer.prompts[prompt]
        return len(self._single.around(lead + self._encode(rest))) - bool(self._single.runs[-1])

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._single.around(self._encode(text)) if add_special_tokens else self._encode(text)

    def encoder(self, layout: CallLayout, name_of: Callable[[int], str]) -> Encode:
        frame, left, first = self._frame, self._tokenizer.truncates_left, self.pool_from(layout.prompt)
        room = layout.limit - frame.size
        if room < len(frame.text_types):
            raise RequestError(f"A limit of {layout.limit} tokens leaves no room beside the special tokens")
        lead, start = self._tokenizer.prompts[layout.prompt]
        query, is_query_whole, chars = None, True, WHOLE_CHARS
        if layout.query is not None:
            given = start + layout.query
            query, is_query_whole = self._encode_enough(self._encode, given, "The query", layout, chars, left)
            query, lead, start = lead + query, [], ""
        if layout.truncates and len(query or ()) <= room // 2:  # Then no text's full length matters.
            chars = _CHARS_PER_TOKEN * (layout.limit + _CUT_TOKENS)
        chars = min(chars, WHOLE_CHARS, self.affordable_chars)

        def kept(ids: list[int], count: int) -> list[int]:
            return ids[len(ids) - count :] if left else ids[:count]

        def encode(texts: Sequence[str], offset: int) -> list[PoolingPrompt]:
            encoded = self._tokenizer.encode([start + text if len(text) <= chars else "" for text in texts])
            prompts = []
            for index, (text, ids) in enumerate(zip(texts, encoded, strict=True), offset):
                is_whole = True
                if len(text) > chars:
                    name = name_of(index)
                    ids, is_whole = self._encode_enough(self._encode, start + text, name, layout, chars, left)
                if layout.text_limit and len(ids) > layout.text_limit:
                    ids = kept(ids, layout.text_limit)
                parts = [lead + ids] if query is None else [query, ids]
                lengths = [*map(len, parts)]
                if is_cut := sum(lengths) > room:
                    if not layout.truncates:
                        count = sum(lengths) + frame.size
                        raise self._too_long(name_of(index), count, is_whole and is_query_whole, layout)
                    lengths = [room] if query is None else _longest_first(len(query), len(ids), room)
                    parts = [*map(kept, parts, lengths)]
                packed = self._packed(frame.around(*parts), partial(name_of, index), first)
                types = bytes(frame.types(*lengths)) if query is not None and self._has_types else b""
                prompts.append(PoolingPrompt(packed, types, is_cut or not (is_whole and is_query_whole)))
            return prompts

        return encode

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode([text])[0]


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """The lengths to which a pair is cut. Of two long texts, the longer has any odd token."""
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]


class TemplatedRenderer(PoolingRenderer):
    """The renderer of a model whose texts go through its chat template. A prompt is the system message."""

    def __init__(
        self, model: Model, files: PoolingConfig, config: EngineConfig, chats: Renderer | None
    ) -> None:
        super().__init__(model, files)
        if files.lowercases:
            raise ModelError(f"{model.source.path} asks for both do_lower_case and a chat template")
        self._template = chats.template if chats else ChatTemplate(model.source, config.chat_template)
        tokenizer = chats.tokenizer if chats else Tokenizer(model.source, CONTROL_TAGS, decodes=False)
        self._controls = chats.controls if chats else ControlTokens(tokenizer, self._template.mentions)
        self._variables: Mapping[str, object] = {"add_generation_prompt": False, **files.template_options}
        query = PROBE + "_query" if files.task == "rerank" else None
        for self._has_parts in (False, True):
            try:
                text = self._render("", query, PROBE + "_text")
            except RequestError:
                continue
            if (query or "") in text and PROBE + "_text" in text and f"'{PROBE}_text'}}" not in text:
                return
        roles = "'query' and 'document'" if query else "'user'"
        raise (ModelError if config.chat_template is None else ConfigError)(
            f"The chat template must print the messages with the role {roles}, and does not. Set "
            "chat_template to the one that the model was trained with"
        )

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if add_special_tokens and self.files.task == "embed":
            return self._encode("", None, text)
        return self._controls.encode(self._controls.escape(text), add_special_tokens=False)

    def encoder(self, layout: CallLayout, name_of: Callable[[int], str]) -> Encode:
        prompt, query, limit = layout.prompt, layout.query, layout.limit
        one, other = (self._encode(prompt, query and text, text)[::-1] for text in ("0", "1 2 3 4"))
        tail = one[: common_length(one, other)][::-1]  # The answer is read there, so no cut may take it.
        with_query = partial(self._encode, prompt, text="")
        without_text, is_whole = self._encode_enough(
            lambda part: with_query(query and part), query or "", "The query", layout, WHOLE_CHARS, False
        )
        if len(without_text) >= limit or not is_whole:
            raise PromptTooLongError(
                f"The {'template takes' if query is None else 'query and the template take'} "
                f"{'' if is_whole else 'about '}{len(without_text)} tokens{'' if is_whole else ' or more'}, "
                f"which leaves none of this model's maximum context length of {limit} for a text"
            )
        with_text = partial(self._encode, prompt, query)

        def encode_one(index: int, text: str) -> PoolingPrompt:
            ids, is_whole = self._encode_enough(with_text, text, name_of(index), layout, WHOLE_CHARS, False)
            if layout.text_limit and len(ids) > (most := len(without_text) + layout.text_limit):
                ids = ids[: most - len(tail)] + tail
            if is_cut := len(ids) > limit:
                if not layout.truncates:
                    raise self._too_long(name_of(index), len(ids), is_whole, layout)
                ids = ids[: limit - len(tail)] + tail
            return PoolingPrompt(self._packed(ids, partial(name_of, index)), is_cut=is_cut or not is_whole)

        return lambda texts, offset: [encode_one(*each) for each in enumerate(texts, offset)]

    def _encode(self, prompt: str, query: str | None, text: str) -> list[int]:
        escaped = self._render(prompt, self._controls.escape(query), self._controls.escape(text))
        safe = self._controls.safe_prompt(self._render(prompt, query, text), escaped)
        return self._controls.encode(safe, add_special_tokens=False)

    def _render(self, prompt: str, query: str | None, text: str) -> str:
        contents = {"system": prompt} if prompt else {}
        contents |= {"user": text} if query is None else {"query": query, "document": text}
        chat = [
            {"role": role, "content": [{"type": "text", "text": content}] if self._has_parts else content}
            for role, content in contents.items()
        ]
        return self._template.render_as_is(chat, self._variables)


def open_pooling_renderer(model: Model, config: EngineConfig, chats: Renderer | None) -> PoolingRenderer:
    """`chats` is the renderer of a model that also generates.

    A `chat_template` that does not suit the texts is taken to be for its chats, or a server's other models.
    """
    files = model.source.pooling()
    assert files
    if config.chat_template is not None and files.takes_chat_template:
        try:
            return TemplatedRenderer(model, files, config, chats)
        except ConfigError:
            if not (chats or config.is_served):
                raise
        logger.info("chat_template does not print the texts to %s, so they go without it", files.task)
        config, chats = replace(config, chat_template=None), None
    if files.uses_chat_template:
        return TemplatedRenderer(model, files, config, chats)
    return FramedRenderer(model, files)
