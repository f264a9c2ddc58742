"""A random Qwen3.5 with the real chat template, a long chat for it, and a record of what is computed."""

import json
import random
from itertools import pairwise

from models import qwen_hybrids
from support.real_templates import FAMILIES, TOOLS, begin_every_reply_with, template_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

QWEN = FAMILIES["qwen3.5"]
OPENING = 2  # A prompt ends with `<think>` and a line break, which are the start of its answer.
_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TAGS = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
_WORDS = "the rain in town falls on a wet stone wall and boats come back with their catch at dawn".split()  # noqa: SIM905


def words(count, seed):
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


SYSTEM = {"role": "system", "content": words(150, "system")}


def save_chatting_qwen(folder):
    """Its tokenizer is small, but has Qwen's added tokens, and merges line breaks as Qwen's does."""
    template, tokenizer = template_text(QWEN.template), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_end|>", "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([template.replace("\\n", "\n"), words(300, 0), QWEN.call], trainer)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    qwen_hybrids.save(folder, vocab_size=tokenizer.get_vocab_size(), eos_token_id=0)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": QWEN.end}))
    return folder


class Computed:
    """The positions that an engine's runner is given, without those of draft tokens."""

    def __init__(self, engine):
        self._positions, self._step = [], engine.runner.step
        engine.runner.step = self._record

    def take(self):
        positions, self._positions = self._positions, []
        return positions

    def _record(self, step):
        for index, (first, last) in enumerate(pairwise(step.query_offsets)):
            end, nodes = step.context_lengths[index], len(step.trees[index]) if step.trees else 0
            self._positions += range(end - (last - first), end - nodes)
        return self._step(step)


class LongChat:
    """Each turn has reasoning, and up to six tool calls in a row. `ask` sends messages and tools.

    It gives the reply as a message, the length of the prompt, and the positions that were computed.
    """

    def __init__(self, monkeypatch, keeps_reasoning=True):
        self.messages, self.turns = [SYSTEM], 0
        self._monkeypatch, self._keeps_reasoning = monkeypatch, keeps_reasoning
        self._answer_start = 0  # of all that followed the user's last message

    def take_turns(self, count, ask):
        for turn in range(self.turns, self.turns + count):
            self.messages.append({"role": "user", "content": words(12, turn)})
            calls, reusable = (0, 1, 0, 2, 0, 0, 6)[turn % 7], self._answer_start
            for call in range(calls + 1):
                said = QWEN.call if call < calls else words(20, -turn)
                reply = f"{words(15, f'{turn} {call}')}\n</think>\n\n{said}{QWEN.end}"
                begin_every_reply_with(self._monkeypatch, reply)
                message, length, computed = ask(self.messages, TOOLS)
                assert computed[0] >= reusable, f"call {call} of turn {turn}"
                assert computed == sorted(set(computed))
                assert message.get("reasoning_content") and bool(message.get("tool_calls")) == (call < calls)
                self._answer_start = self._answer_start if call else length - OPENING
                # With its reasoning, a call comes back as it was written.
                reusable = computed[-1] + 1 if self._keeps_reasoning else length - OPENING
                self.messages.append(message | ({} if self._keeps_reasoning else {"reasoning_content": None}))
                for each in message.get("tool_calls") or ():
                    self.messages.append(
                        {"role": "tool", "tool_call_id": each["id"], "content": words(9, call)}
                    )
        self.turns += count
