"""The tokenizer of embedding models and rerankers: many texts at once, of which none is a control token."""

from bisect import bisect_left
from collections.abc import Sequence

from fleetwing.frontend.text.control_tokens import is_barred
from fleetwing.frontend.text.tags import THINKING_TAGS, TOOL_RESULT_TAGS
from fleetwing.sources.base import ModelSource
from fleetwing.sources.token_encoder import TokenEncoder

# Control tokens that models such as Qwen do not flag as special.
CONTROL_TAGS = (*THINKING_TAGS, *TOOL_RESULT_TAGS, "<tool_call>", "</tool_call>")


class PlainTokenizer:
    """A tokenizer of any kind, WordPiece included, that only encodes. Threads may share it.

    `prompts` come from the model's own files, so they may spell control tokens. Each is split into the ids up
    to its last one, and the rest, which is tokenized together with the text that follows.
    """

    def __init__(self, source: ModelSource, prompts: Sequence[str], *, lowercases: bool) -> None:
        spec, _, _, self.truncates_left = source.tokenizer()
        if lowercases:
            steps = [{"type": "Lowercase"}, *spec.steps("normalizer")]
            spec.stages["normalizer"] = {"type": "Sequence", "normalizers": steps}
        spec.add_tokens(
            [
                token._replace(special=True, normalized=False)
                for text, token in spec.added.items()
                if not token.special and (is_barred(text) or text in CONTROL_TAGS)
            ]
        )
        self._inner = inner = TokenEncoder(spec)
        self.frame = inner.frame
        controls = {id for id, token in inner.added_tokens.items() if token.special and token.content.strip()}
        self._control_ids = frozenset(controls - {inner.unknown_id})
        self.prompts = {prompt: self._split(prompt) for prompt in prompts}
        inner.read_specials_as_text()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no frame. It lets go of the GIL."""
        encoded = self._inner.encode(texts)
        return [ids if self._control_ids.isdisjoint(ids) else self._spelled_out(ids) for ids in encoded]

    def _split(self, prompt: str) -> tuple[list[int], str]:
        def up_to_last_control(length: int) -> list[int]:
            [ids] = self._inner.encode([prompt[:length]])
            return ids[: max((at + 1 for at, id in enumerate(ids) if id in self._control_ids), default=0)]

        lead = up_to_last_control(len(prompt))
        end = bisect_left(range(len(prompt)), True, key=lambda length: up_to_last_control(length) == lead)
        takes_blanks = lead and self._inner.added_tokens[lead[-1]].rstrip
        return lead, prompt[end:].lstrip() if takes_blanks else prompt[end:]

    def _spelled_out(self, ids: list[int]) -> list[int]:
        """A Unigram vocabulary, such as XLM-R's, also has special tokens as pieces that text can match."""
        inner, spelled = self._inner, []
        for id in ids:
            spelled += inner.spelled_out(inner.added_tokens[id].content) if id in self._control_ids else [id]
        return spelled
