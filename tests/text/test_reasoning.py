import pytest

from fleetwing.frontend.text.reasoning import ReasoningParser, ReasoningPhase, phase_after_prompt
from fleetwing.frontend.text.tags import PLAIN_REASONING, THINKING_TAGS
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources.huggingface import HuggingFaceSource


@pytest.mark.parametrize(
    ("phase", "text", "reasoning", "answer"),
    [
        (ReasoningPhase.UNDECIDED, "\n<think>\na <b \n c\n</think>\n\n yes", "a <b \n c", " yes"),
        (ReasoningPhase.UNDECIDED, "<think></think>yes</think>", "", "yes</think>"),
        (ReasoningPhase.UNDECIDED, " <thin>k", "", " <thin>k"),
        (ReasoningPhase.UNDECIDED, " <thin", "", " <thin"),
        (ReasoningPhase.UNDECIDED, "say <think>a</think>", "", "say <think>a</think>"),
        (ReasoningPhase.UNDECIDED, "<think>cut </thi", "cut </thi", ""),
        (ReasoningPhase.THINKING, " a</</think>b", "a</", "b"),
        (ReasoningPhase.THINKING, "cut \n", "cut", ""),
    ],
)
def test_the_split_is_the_same_however_the_text_is_cut(phase, text, reasoning, answer):
    for size in range(1, len(text) + 1):
        parser = ReasoningParser(PLAIN_REASONING, phase)
        pairs = [parser.add(text[at : at + size]) for at in range(0, len(text), size)]
        assert tuple(map("".join, zip(*pairs, parser.finish(), strict=True))) == (reasoning, answer)


@pytest.mark.parametrize(
    ("prompt", "starts_text", "phase"),
    [
        ("<s>a", True, ReasoningPhase.UNDECIDED),
        ("<s>a<think>\n", True, ReasoningPhase.THINKING),
        ("<s>a<think>\n\n</think>\n\n", True, ReasoningPhase.ANSWERING),
        ("<s>what is <think> for?", True, ReasoningPhase.UNDECIDED),
        ("<s><think>so far", False, ReasoningPhase.THINKING),
        ("<s><think>a</think>so far", False, ReasoningPhase.ANSWERING),
        ("<think></s>so far", False, ReasoningPhase.UNDECIDED),
    ],
)
def test_only_the_last_turn_of_a_prompt_can_open_the_reasoning(
    sentencepiece_folder, prompt, starts_text, phase
):
    tokenizer = Tokenizer(HuggingFaceSource(sentencepiece_folder))
    ids = tokenizer.encode(prompt)
    assert phase_after_prompt(ids, tokenizer, THINKING_TAGS, starts_text=starts_text) is phase


def test_a_tag_that_is_a_special_token_keeps_its_text(sentencepiece_folder):
    assert Tokenizer(HuggingFaceSource(sentencepiece_folder), ["<s>thought", "<think>"]).special_ids == {0, 2}
