"""A prompt as the engine takes it."""

from array import array
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from fleetwing.cache.keys import hash_fields
from fleetwing.models.media import EncoderInput, Media


@dataclass(frozen=True)
class TokenPrompt:
    ids: list[int]
    media: tuple[Media, ...] = ()
    source_length: int = 0
    shared_length: int = 0  # as in `TokenRequest`
    answer_start: tuple[int, ...] = ()  # for an encoder-decoder model, while `ids` are still its input alone

    @classmethod
    def of_source(cls, source: list[int], decoder_ids: list[int]) -> Self:
        """An encoder-decoder model's input is one piece, since each of its rows depends on all its tokens."""
        digest = hash_fields(source=array("Q", source).tobytes())
        piece = Media(start=0, length=len(source), digest=digest, load=lambda: EncoderInput(token_ids=source))
        return cls([*source, *decoder_ids], (piece,), len(source))

    def shared_with(self, other_ids: list[int]) -> "TokenPrompt":
        """Its longest prefix that also starts the other, and cuts no piece of its media."""
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(self.ids, other_ids, strict=False))
        length = sum(1 for _ in pairs)
        length = next((piece.start for piece in self.media if piece.start < length < piece.end), length)
        return TokenPrompt(self.ids[:length], tuple(piece for piece in self.media if piece.end <= length))
