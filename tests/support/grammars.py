"""Asks a request's guide which replies it lets a model write."""

from functools import cache

import numpy as np

from fleetwing import SamplingParams

ASK = [{"role": "user", "content": "Well?"}]


def encode(llm, text):
    return llm._runtime.tokenizer.encode(text, add_special_tokens=False)


class Follower:
    """Goes by masks alone, as the engine does."""

    def __init__(self, llm, chat=None, **constraint):
        runtime, params = llm._runtime, SamplingParams(**constraint)
        processor = (
            runtime.prepare("a", params) if chat is None else runtime.prepare_chat(ASK, params, **chat)
        )
        self._guide = processor.request.guide
        self._ends = processor.request.stop_token_ids
        self._ids = _ids_by_text(runtime.tokenizer, runtime.vocab_size)
        self._spell = runtime.tokenizer.token_bytes

    def accepts(self, reply):
        """Of token ids, or of text, which is written in the longest tokens allowed."""
        guide = self.after(reply)
        return guide is not None and self._can_end(guide)

    def after(self, reply, guide=None):
        """None if no reply may begin so."""
        guide = guide or self._guide
        rest = reply.encode() if isinstance(reply, str) else reply
        while rest:
            if isinstance(rest, bytes):
                ways = [(self._ids.get(rest[:end]), end) for end in range(min(len(rest), 20), 0, -1)]
            else:
                ways = [(rest[0], 1)]
            ways = [(token, end) for token, end in ways if token is not None and _allows(guide, token)]
            if not ways:
                return None
            guide = guide.fork()
            guide.accept(ways[0][0])
            rest = rest[ways[0][1] :]
        return guide

    def sentences(self, alphabet, longest):
        """All the replies of these characters, for a model whose tokens are bytes."""
        ids = {char: [self._ids[bytes([byte])] for byte in char.encode()] for char in alphabet}
        found, starts = set(), [("", self._guide)]
        for text, guide in starts:
            if self._can_end(guide):
                found.add(text)
            for char in alphabet if len(text) < longest else ():
                if after := self.after(ids[char], guide):
                    starts.append((text + char, after))
        return found

    def draw(self, rng, favoured=b'",]}', longest=300, closings=()):
        """Any reply, or None if it grew too long. For a model whose tokens are bytes.

        `closings` are texts too long to come by chance, which it often writes where they are allowed.
        """
        texts = {token: text for text, token in self._ids.items() if len(text) == 1}
        weights = {
            token: 15 if text in favoured else 1 if text.isascii() else 0.05 for token, text in texts.items()
        }
        weights |= dict.fromkeys(self._ends, 15)
        guide, reply = self._guide.fork(), b""
        while len(reply) < longest:
            if (
                closings
                and rng.random() < 0.25
                and (after := self.after((text := rng.choice(closings)).decode(), guide))
            ):
                guide, reply = after, reply + text
            allowed = np.unpackbits(guide.allowed().view(np.uint8), bitorder="little").nonzero()[0].tolist()
            tokens = [token for token in allowed if token in weights]
            if not tokens and allowed:  # A marker's own token is forced.
                tokens = allowed[:1]
                texts[tokens[0]], weights[tokens[0]] = self._spell(tokens[0]), 1
            assert tokens, f"Nothing may follow {reply}"
            [token] = rng.choices(tokens, [weights[token] for token in tokens])
            if token in self._ends:
                return reply.decode()
            reply += texts[token]
            guide.accept(token)
        return None

    def _can_end(self, guide):
        return any(_allows(guide, token) for token in self._ends)


def _allows(guide, token):
    return int(guide.allowed()[token // 32]) >> token % 32 & 1


@cache
def _ids_by_text(tokenizer, vocab_size):
    ordinary = (token for token in range(vocab_size) if token not in tokenizer.special_ids)
    return {tokenizer.token_bytes(token): token for token in ordinary}
