"""Tells a key of the user's own, such as `reference`, from a mistyped or misplaced key of ours."""

import difflib
import re
from collections.abc import Collection, Mapping
from functools import lru_cache

# Names that other engines and formats use for one setting.
_SYNONYMS = (
    (
        "max_generate_length",
        "max_tokens",
        "max_completion_tokens",
        "max_new_tokens",
        "max_output_tokens",
        "max_generation_length",
        "max_gen_len",
        "max_length",
        "n_predict",
        "num_predict",
    ),
    ("temperature", "temp"),
    ("sampling_seed", "seed", "random_seed"),
    ("num_logprobs", "logprobs", "top_logprobs"),
    ("stop", "stop_words", "stop_strings", "stop_sequences"),
    ("lora_name", "lora", "adapter"),
    ("repetition_penalty", "repeat_penalty"),
    ("messages", "system", "system_prompt"),
    ("json_schema", "guided_json", "guided_decoding", "structured_outputs"),
    ("regex", "guided_regex"),
    ("choice", "guided_choice"),
    ("grammar", "guided_grammar"),
    ("beam_width", "num_beams", "use_beam_search"),
)
# Just above the score of `request_id` against `requests`, and below one slip in a six-letter key.
_SIMILARITY = 0.83


class KeyGuide:
    """Knows the keys of one level of a format, and where the format's other keys go."""

    def __init__(self, here: Collection[str], elsewhere: Mapping[str, str]) -> None:
        self._here = frozenset(here)
        self._elsewhere = {key: place for key, place in elsewhere.items() if key not in here}
        self._meanings = {_squash(key): key for key in (*self._elsewhere, *here)}
        for names in _SYNONYMS:
            ours = [name for name in names if name in here] or [name for name in names if name in elsewhere]
            for name in names if ours else ():
                self._meanings.setdefault(_squash(name), ours[0])
        # Every request of a file tends to carry the same few unknown keys.
        self.advice = lru_cache(maxsize=1024)(self._advise)

    def _advise(self, key: str) -> str | None:
        """What to do about a key that this level lacks, or None if it resembles nothing we know."""
        meant = self.meant(key)
        if meant is None:
            return None
        if meant in self._here:
            return f"unknown key; did you mean {meant!r}?"
        if meant == key:
            return f"has no effect here; move it to {self._elsewhere[meant]}"
        return f"unknown key; did you mean {meant!r}, in {self._elsewhere[meant]}?"

    def meant(self, key: str) -> str | None:
        """The known key that this one is, or may be a slip for."""
        squashed = _squash(key)
        if len(squashed) > 64:
            return None
        # Similarity alone misses two swapped letters in a short key.
        for spelling in (squashed, *_swaps(squashed)):
            if spelling in self._meanings:
                return self._meanings[spelling]
        close = difflib.get_close_matches(squashed, self._meanings, n=1, cutoff=_SIMILARITY)
        return self._meanings[close[0]] if close else None


def _squash(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _swaps(word: str) -> list[str]:
    return [word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1)]
