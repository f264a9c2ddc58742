"""Where later prompts will part from a chat's. A model with recurrent layers keeps snapshots there.

The template is asked: it renders a chat that goes on in another way, and the two texts are compared. That is
a guess at what will be sent, and a wrong one costs only reuse.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.errors import RequestError
from fleetwing.frontend.text.control_tokens import ControlTokens
from fleetwing.frontend.text.messages import clean_messages

UNLIKE_TEXTS = ("A", "\u4e00")  # No tokenizer starts them with the same token.
NEXT_TURN = ({"role": "assistant", "content": "A"}, {"role": "user", "content": "A"})
_MERGING_CHARS = 64  # Text that is further away than this changes no token.


@dataclass(frozen=True)
class BoundaryFinder:
    """A rendered chat and its tokens, with the means to render others in the same way."""

    text: str
    ids: list[int]
    render: Callable[[object], str]
    controls: ControlTokens
    image_marker: str | None

    def system_end(self, messages: object) -> int:
        """How many tokens another question would share. 0 if those are only the heading of a turn."""
        system = leading_system(messages)
        length = min(self._shared([*system, {"role": "user", "content": text}]) for text in UNLIKE_TEXTS)
        return length if system or length >= BLOCK_TOKENS else 0

    def next_turn(self, messages: object) -> int:
        """How many tokens the chat will still start with when the user has spoken again.

        Some templates then drop the reasoning of all replies since the user last spoke. So in a loop of tool
        calls this place is far back, and every request names it anew.
        """
        assert isinstance(messages, Sequence)
        is_answered = clean_messages(messages[-1:])[0]["role"] == "assistant"
        return self._shared([*messages, *NEXT_TURN[is_answered:]])

    def _shared(self, chat: object) -> int:
        """How many of its tokens would also start the prompt of this chat.

        Only the text from the last control token that the two share is tokenized. That token is found among
        the ids by counting, so images before it do not matter.
        """
        try:
            other = self.render(chat)
        except RequestError:  # The template takes no such chat.
            return 0
        controls, ids = self.controls, self.ids
        common = common_length(controls.unescape(self.text), controls.unescape(other))
        if common == len(self.text):
            return len(ids)
        start = position = 0
        if last := controls.last_before(self.text, common, self.image_marker):
            start, token, earlier = last
            places = (place for place, each in enumerate(ids) if each == token)
            position = next(islice(places, earlier, None), len(ids))
        following = controls.encode(other[start : common + _MERGING_CHARS], add_special_tokens=False)
        return position + common_length(ids[position : position + len(following)], following)


def leading_system(messages: object) -> list[object]:
    assert isinstance(messages, Sequence)
    return [*takewhile(lambda each: clean_messages([each])[0]["role"] in ("system", "developer"), messages)]


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many leading items are equal. Comparing slices is far faster than a loop over a long text."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
