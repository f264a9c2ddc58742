"""The tokenizer of embedding models and rerankers: many texts at once, of which none is a control token."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, normalizers

from fleetwing.errors import ModelError
from fleetwing.frontend.text.control_tokens import is_barred
from fleetwing.frontend.text.tags import THINKING_TAGS, TOOL_RESULT_TAGS
from fleetwing.sources.base import ModelSource

# Control tokens that models such as Qwen do not flag as special.
CONTROL_TAGS = (*THINKING_TAGS, *TOOL_RESULT_TAGS, "<tool_call>", "</tool_call>")


class Frame(NamedTuple):
    """The special tokens around one text or a pair. Runs of them alternate with the texts."""

    runs: list[list[int]]
    run_types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def around(self, *texts: list[int]) -> list[int]:
        ids = self.runs[0]
        for text, run in zip(texts, self.runs[1:], strict=True):
            ids = ids + text + run
        return ids

    def types(self, *lengths: int) -> list[int]:
        """The token types, for texts of these lengths."""
        types = self.run_types[0]
        for length, type, run in zip(lengths, self.text_types, self.run_types[1:], strict=True):
            types = types + [type] * length + run
        return types


class PlainTokenizer:
    """A tokenizer of any kind, WordPiece included, that only encodes. Threads may share it.

    `prompts` come from the model's own files, so they may spell control tokens. Each is split into the ids up
    to its last one, and the rest, which is tokenized together with the text that follows.
    """

    def __init__(self, source: ModelSource, prompts: Sequence[str], *, lowercases: bool) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Callers bring their own threads.
        stored = source.tokenizer()
        self._inner = inner = stored.tokenizer
        self._file, self.truncates_left = source.tokenizer_file, stored.truncates_left
        if lowercases:
            steps = [normalizers.Lowercase(), *([inner.normalizer] if inner.normalizer else [])]
            inner.normalizer = normalizers.Sequence(steps)
        controls = {
            id: token
            for id, token in inner.get_added_tokens_decoder().items()
            if token.content.strip()
            and (token.special or is_barred(token.content) or token.content in CONTROL_TAGS)
        }
        unknown = {piece.id for piece in inner.model.tokenize("\U0010fffd")}
        self._control_ids = frozenset(controls.keys() - unknown)
        self.prompts = {prompt: self._split(prompt) for prompt in prompts}
        inner.add_special_tokens([_as_special(token) for token in controls.values() if not token.special])
        inner.encode_special_tokens = True

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no frame. It lets go of the GIL."""
        encoded = [each.ids for each in self._inner.encode_batch_fast(texts, add_special_tokens=False)]
        return [ids if self._control_ids.isdisjoint(ids) else self._spelled_out(ids) for ids in encoded]

    def frame(self, count: int) -> Frame:
        """What the model expects around so many texts, as its post-processor shows for a sample."""
        sample: Encoding = self._inner.encode("a", "a" if count == 2 else None)
        frame = Frame([[]], [[]], [])
        alone = len(self._inner.encode("a", add_special_tokens=False))
        seen = 0
        for id, type, is_around in zip(sample.ids, sample.type_ids, sample.special_tokens_mask, strict=True):
            if is_around:
                frame.runs[-1].append(id)
                frame.run_types[-1].append(type)
            elif (seen := seen + 1) % alone == 0:
                frame.runs.append([])
                frame.run_types.append([])
                frame.text_types.append(type)
        if len(frame.text_types) != count:
            raise ModelError(f"The post-processor of {self._file} does not lay out {count} text(s)")
        return frame

    def _split(self, prompt: str) -> tuple[list[int], str]:
        encoding = self._inner.encode(prompt, add_special_tokens=False)
        end = max((at + 1 for at, id in enumerate(encoding.ids) if id in self._control_ids), default=0)
        return encoding.ids[:end], prompt[encoding.offsets[end - 1][1] if end else 0 :]

    def _spelled_out(self, ids: list[int]) -> list[int]:
        """A Unigram vocabulary, such as XLM-R's, also has special tokens as pieces that text can match."""
        model, spelled = self._inner.model, []
        for id in ids:
            if id in self._control_ids:
                text = self._inner.id_to_token(id) or ""
                spelled += [piece.id for char in text for piece in model.tokenize(char)]
            else:
                spelled.append(id)
        return spelled


def _as_special(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, special=True, normalized=False)
