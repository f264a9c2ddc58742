import json
from pathlib import Path

import pytest

from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.measure import token_usage
from fleetwing.sources.huggingface import HuggingFaceSource
from fleetwing.sources.vocab_map import find_vocab_map

VOCAB_SIZE = 49152


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(HuggingFaceSource(tiny_folder))


@pytest.fixture(scope="module")
def always_kept(tokenizer):
    return tokenizer.special_ids | {id for id in range(VOCAB_SIZE) if len(tokenizer.token_bytes(id)) == 1}


@pytest.fixture
def reduce(fleetwing, tiny_folder, always_kept):
    """Leaves room for `words` tokens beyond those that are always kept."""

    def reduce(corpus, words, *args):
        Path("corpus").write_text(corpus)
        return fleetwing(
            "reduce-vocab", "corpus", "-m", tiny_folder, "--size", len(always_kept) + words, *args
        )

    return reduce


@pytest.fixture
def chosen(tokenizer, always_kept):
    def chosen(path="."):
        ids = set(find_vocab_map(HuggingFaceSource(Path()), path, VOCAB_SIZE))
        assert ids >= always_kept
        return {tokenizer.token_text(id) for id in ids - always_kept}

    return chosen


def test_the_most_frequent_tokens_are_kept(reduce, chosen):
    ran = reduce(" river" * 5 + " mountain" * 3 + " valley" * 2, 2)
    assert chosen() == {" river", " mountain"}
    assert "80.00% of the corpus" in ran.out


def test_a_small_corpus_is_filled_with_the_lowest_ids(reduce, chosen, tokenizer, always_kept):
    ran = reduce(" mountain mountain mountain valley", 5, "-o", "mine.safetensors")
    lowest = sorted(set(range(1000)) - always_kept)[:3]
    assert chosen("mine.safetensors") == {" mountain", " valley", *map(tokenizer.token_text, lowest)}
    assert "2 from the corpus, 3 to fill up" in ran.out
    assert "100.00% of the corpus; expect 75.0% on new text" in ran.out


def test_input_aware_favours_outputs_that_echo_inputs(reduce, chosen):
    corpus = json.dumps({"prompt": " river" * 9 + " valley", "completion": " mountain" * 3 + " valley"})
    reduce(corpus, 1)
    assert chosen() == {" river"}
    reduce(corpus, 1, "--method", "input-aware")
    assert chosen() == {" valley"}
    assert "100.00% of its outputs" in reduce(corpus, 2, "--method", "input-aware").out


def test_a_long_text_is_cut_between_tokens(reduce, chosen, monkeypatch):
    monkeypatch.setattr(token_usage, "_PIECE_CHARS", 20)
    assert "100 tokens, 2 distinct" in reduce(" mountain river" * 50, 2).out


@pytest.mark.parametrize(
    ("words", "args", "message"),
    [
        (-1, [], "--size must be at least"),
        (VOCAB_SIZE, [], "below its vocabulary of 49152"),
        (1, ["--method", "input-aware"], "has no inputs"),
        (1, ["-o", "corpus"], "also the corpus"),
        (1, ["-o", "missing/"], "there is no folder"),
        (1, ["missing.txt"], "cannot read missing.txt"),
    ],
)
def test_a_fault_is_explained_and_nothing_is_written(reduce, words, args, message):
    assert message in reduce("Some text", words, *args).error
    assert [path.name for path in Path().iterdir()] == ["corpus"]
