"""The tokenizer classes of `transformers` that build their own first stages, whatever the file has."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

_CLASS_OF_MODEL = {
    "bert": "BertTokenizer",
    "nomic_bert": "BertTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def follow_tokenizer_class(tokenizer: Tokenizer, settings: Mapping[str, Any], model_type: object) -> None:
    """Sets the stages that the class in `settings`, which is `tokenizer_config.json`, would."""
    name = str(settings.get("tokenizer_class") or _CLASS_OF_MODEL.get(str(model_type))).removesuffix("Fast")
    kind = type(tokenizer.model).__name__
    if (name, kind) == ("BertTokenizer", "WordPiece"):
        accents = settings.get("strip_accents")
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
            strip_accents=None if accents is None else bool(accents),
            lowercase=bool(settings.get("do_lower_case", True)),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif (name, kind) == ("XLMRobertaTokenizer", "Unigram"):
        tokenizer.normalizer = _precompiled(tokenizer.normalizer)
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _precompiled(normalizer: normalizers.Normalizer | None) -> normalizers.Normalizer | None:
    """The step of a normalizer that holds SentencePiece's map of characters."""
    stored = json.loads(normalizer.__getstate__()) if normalizer else {}
    maps = (step.get("precompiled_charsmap") for step in stored.get("normalizers", [stored]))
    return (
        normalizers.Precompiled(base64.b64decode(found))
        if (found := next(filter(None, maps), None))
        else None
    )
