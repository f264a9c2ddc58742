"""The tokenizer classes of `transformers` that build their own first stages, whatever the file has."""

from collections.abc import Mapping
from typing import Any

from fleetwing.sources.tokenizer_spec import TokenizerSpec

_CLASS_OF_MODEL = {
    "bert": "BertTokenizer",
    "nomic_bert": "BertTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def follow_tokenizer_class(spec: TokenizerSpec, settings: Mapping[str, Any], model_type: object) -> None:
    """Sets the stages that the class in `settings`, which is `tokenizer_config.json`, would."""
    name = str(settings.get("tokenizer_class") or _CLASS_OF_MODEL.get(str(model_type))).removesuffix("Fast")
    kind = spec.model["type"]
    if (name, kind) == ("BertTokenizer", "WordPiece"):
        accents = settings.get("strip_accents")
        spec.prepare_as_bert(
            lowercase=bool(settings.get("do_lower_case", True)),
            strip_accents=None if accents is None else bool(accents),
            chinese=bool(settings.get("tokenize_chinese_chars", True)),
        )
    elif (name, kind) == ("XLMRobertaTokenizer", "Unigram"):
        maps = (step for step in spec.steps("normalizer") if step.get("precompiled_charsmap"))
        spec.stages["normalizer"] = next(maps, None)  # Only SentencePiece's map of characters stays.
        spec.mark_spaces("always" if settings.get("add_prefix_space", True) else "never", split="blanks")
