"""Block hashes. A block's hash covers everything that its contents depend on.

The key of a block is its parent's hash, then one fixed-width cell for each token, and its hash is that of
its key. Keys therefore sort by parent and then by content, so a partial match can be found by bisection.
"""

import copy
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b

HASH_BYTES = 16
CELL_BYTES = 16  # a token id and its extra id, 64 bits each


def hash_fields(**fields: bytes | str | None) -> bytes:
    """A hash in which tags and lengths keep different sets of fields apart. None differs from empty."""
    hasher = blake2b(digest_size=HASH_BYTES, person=b"fields")
    for tag, value in fields.items():
        if value is not None:
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            hasher.update(b"%s:%d:%s" % (tag.encode(), len(data), data))
    return hasher.digest()


def hash_key(key: bytes) -> bytes:
    return blake2b(key, digest_size=HASH_BYTES, person=b"block").digest()


def key_tokens(key: bytes) -> tuple[int, ...]:
    return tuple(array("Q", key[HASH_BYTES:])[::2])


def shared_tokens(first: bytes, second: bytes) -> int:
    """How many leading tokens two keys have in common: none, if their parents differ."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    equal_bytes = size - (difference.bit_length() + 7) // 8
    return max(equal_bytes - HASH_BYTES, 0) // CELL_BYTES


class TokenHashes:
    """The tokens of one sequence, and the chain of hashes over them.

    `tokens` is the owner's list, which it appends to. `extra_ids` tell apart the tokens of media, whose
    embeddings differ, and are 0 beyond their end. `adapter` must name the adapter's content.

    A `user` shares only the first `shared_length` tokens with other users: the next token's extra id is
    mixed with a hash of the name, and every later block descends from it. The empty name mixes in nothing.
    """

    __slots__ = (
        "_chain", "_extra_ids", "_salt", "_shared_length", "_user_id",
        "adapter", "block_tokens", "media_end", "tokens", "whole_blocks",
    )  # fmt: skip

    def __init__(
        self,
        tokens: list[int],
        block_tokens: int,
        *,
        adapter: str | None = None,
        salt: str | None = None,
        user: str | None = None,
        shared_length: int = 0,
        extra_ids: Sequence[int] = (),
    ) -> None:
        self.tokens = tokens
        self.adapter = adapter
        self.media_end = len(extra_ids)  # the position after the last token of any media
        # A user matches a stored block only by all of its tokens, or could guess them one at a time.
        self.whole_blocks = user is not None
        self.block_tokens = block_tokens
        self._salt = salt
        self._user_id = int.from_bytes(hash_fields(user=user)[:8]) if user else 0
        self._shared_length = shared_length
        self._extra_ids = extra_ids
        self._chain: list[bytes] = []  # entry i is the hash of all that precedes block i; filled on demand

    def key(self, index: int, end: int) -> bytes:
        """The key of block `index`, holding the tokens before position `end`."""
        start = index * self.block_tokens
        tokens = self.tokens[start : min(end, start + self.block_tokens)]
        cells = array("Q", bytes(CELL_BYTES * len(tokens)))
        cells[::2] = array("Q", tokens)
        if extra_ids := self._extra_ids[start : start + len(tokens)]:
            cells[1 : 2 * len(extra_ids) : 2] = array("Q", extra_ids)
        if self._user_id and 0 <= self._shared_length - start < len(tokens):
            cells[2 * (self._shared_length - start) + 1] ^= self._user_id
        return self.hash(index - 1) + cells.tobytes()

    def key_of_end(self, length: int) -> bytes:
        """The key that names exactly the first `length` tokens: that of the block which has the last."""
        return self.key((length - 1) // self.block_tokens, length)

    def common_length(self, other: "TokenHashes") -> int:
        """How many leading tokens the two name alike."""
        length = min(len(self.tokens), len(other.tokens))
        blocks = range(length // self.block_tokens)
        full = bisect_left(blocks, True, key=lambda index: self.hash(index) != other.hash(index))
        return full * self.block_tokens + shared_tokens(self.key(full, length), other.key(full, length))

    def hash(self, index: int) -> bytes:
        """The hash of the full block `index`. That of -1 is the root of the tree."""
        chain = self._chain
        if not chain:
            chain.append(hash_fields(adapter=self.adapter, salt=self._salt))
        while len(chain) <= index + 1:
            chain.append(hash_key(self.key(len(chain) - 1, len(self.tokens))))
        return chain[index + 1]

    def reportable(self, reused: int) -> int:
        """A count of reused tokens as it may be shown. A user sees only whole blocks of it."""
        return reused - reused % self.block_tokens if self.whole_blocks else reused

    def forget_from(self, position: int) -> None:
        """Drops the hashes that cover `position` or beyond, because those tokens may change."""
        del self._chain[position // self.block_tokens + 1 :]

    def follow(self, other: "TokenHashes", common: int) -> None:
        """Takes the tokens of another sequence of its request, whose first `common` are its own already."""
        self.tokens[common:] = other.tokens[common:]
        if len(self._chain) >= (kept := common // self.block_tokens + 1):
            self._chain[kept:] = other._chain[kept:]

    def copy(self) -> "TokenHashes":
        twin = copy.copy(self)
        twin.tokens, twin._chain = self.tokens.copy(), self._chain.copy()
        return twin
