"""Generated tokens to text, as they arrive."""

import codecs

from fleetwing.frontend.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives out each character once its last byte has come. Special tokens have no text."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        """`starts_text`: the tokens begin a text of their own, and do not continue the prompt's."""
        self._tokenizer = tokenizer
        self._incomplete = b""
        self._drop_space = starts_text and tokenizer.pads_first_word

    def add(self, token_id: int) -> str:
        if token_id in self._tokenizer.special_ids:
            return ""
        spelled = self._tokenizer.token_bytes(token_id)
        if self._drop_space and spelled:
            spelled = spelled.removeprefix(b" ")
            self._drop_space = False
        spelled = self._incomplete + spelled
        text, used = codecs.utf_8_decode(spelled, "replace", False)
        self._incomplete = spelled[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._incomplete.decode(errors="replace")
