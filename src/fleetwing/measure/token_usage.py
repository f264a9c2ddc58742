"""Which tokens a corpus uses, and so which rows of the output head are worth computing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ConfigError
from fleetwing.frontend.tasks import require_task, tasks_of
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.loader import load_draft
from fleetwing.models import trace_model
from fleetwing.models.eagle import EagleHead
from fleetwing.sources.base import ModelSource

_PIECE_CHARS = 1 << 18  # The tokenizer needs some hundred bytes for each token of a text.
_ECHO_WEIGHT = 4  # Replies quote their inputs, so a token seen in both is likelier to come again.


@dataclass(frozen=True)
class Reduction:
    """A reduced vocabulary, and how much of the corpus it covers."""

    ids: list[int]  # ascending
    always_kept: int
    from_corpus: int
    filled: int
    coverage: float  # the share of the corpus's tokens that are in the map
    output_coverage: float | None  # the same for outputs, if the corpus has inputs and outputs
    expected_coverage: float  # on new text like the corpus's outputs, or like all of it if it has none


class TokenUsage:
    """Counts of each token in the inputs and the outputs of a corpus."""

    def __init__(self, source: ModelSource, size: int, draft: str | Path | None = None) -> None:
        """`size` is checked here, before any corpus is read."""
        model = trace_model(source)
        require_task(tasks_of(model), "generate")
        self.vocab_size = model.vocab_size
        self._tokenizer = Tokenizer(source)
        self._size = size
        self._always_kept = self._find_always_kept(source)
        self.always_kept_kinds = "special or single-byte"
        if draft is not None:
            head = load_draft(draft, model)
            if not isinstance(head, EagleHead):
                raise ConfigError("draft_model is a whole model, which follows any map; leave it out")
            self._always_kept[head.token_ids] = True
            self.always_kept_kinds = "special, single-byte or draft"
        least = int(self._always_kept.sum())
        if not least <= size < self.vocab_size:
            raise ConfigError(
                f"--size must be at least {least}, for this model's {self.always_kept_kinds} tokens, and "
                f"below its vocabulary of {self.vocab_size}, not {size}"
            )
        self.in_inputs = np.zeros(self.vocab_size, np.int64)
        self.in_outputs = np.zeros(self.vocab_size, np.int64)

    def count(self, text: str, *, is_output: bool) -> None:
        for piece in _pieces(text):
            ids = np.array(self._tokenizer.encode(piece, add_special_tokens=False), np.intp)
            np.add.at(self.in_outputs if is_output else self.in_inputs, ids[ids < self.vocab_size], 1)

    def reduce(self, *, input_aware: bool) -> Reduction:
        total = self.in_inputs + self.in_outputs
        has_both = bool(self.in_inputs.any() and self.in_outputs.any())
        if input_aware and not has_both:
            raise ConfigError(
                "--method input-aware needs inputs and outputs, as in a response file, but the corpus has no "
                + ("outputs" if self.in_inputs.any() else "inputs")
            )
        merit = self.in_outputs * np.where(self.in_inputs, _ECHO_WEIGHT, 1) if input_aware else total
        # The sort is stable, so ties go to the lowest id: the tokenizer's own order of frequency.
        ids = np.sort(np.lexsort((-total, -merit, ~self._always_kept))[: self._size])
        chosen = ids[~self._always_kept[ids]]
        written = self.in_outputs if has_both else total
        # Leave one out: a token that was seen only once would not have been chosen without that sighting.
        lucky = int((written[chosen] * (total[chosen] == 1)).sum())
        return Reduction(
            ids.tolist(),
            always_kept=len(ids) - len(chosen),
            from_corpus=int(np.count_nonzero(total[chosen])),
            filled=int((total[chosen] == 0).sum()),
            coverage=float(total[ids].sum() / total.sum()),
            output_coverage=float(written[ids].sum() / written.sum()) if has_both else None,
            expected_coverage=float((written[ids].sum() - lucky) / written.sum()),
        )

    def _find_always_kept(self, source: ModelSource) -> NDArray[np.bool_]:
        """With every single byte, any text can still be spelled."""
        kept = np.array([len(self._tokenizer.token_bytes(id)) == 1 for id in range(self.vocab_size)])
        # Tags for thinking and tool calls are added tokens, but often not marked as special.
        tokenizer = self._tokenizer
        marks = {*tokenizer.added_tokens, *tokenizer.eos_ids, *GenerationConfig.load(source).eos_token_ids}
        kept[[id for id in marks if 0 <= id < self.vocab_size]] = True
        return kept


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space where there is one, since that is where tokens begin."""
    start = 0
    while len(text) - start > _PIECE_CHARS:
        space = text.rfind(" ", start + 1, start + _PIECE_CHARS)
        end = space if space >= 0 else start + _PIECE_CHARS
        yield text[start:end]
        start = end
    yield text[start:]
