"""The chat templates of real models, each on a tiny model, and replies as those models write them.

The templates are read where they lie: in llama.cpp's source, and in Granite 3.1's files on the hub.
"""

import functools
import json
import re
import runpy
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from support.random_models import save_random_llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fleetwing.frontend.input_processor import InputProcessor

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# llama.cpp has neither template. Like Phi-4-mini's, this takes the tools as text in the system message.
LIKE_PHI_4_MINI = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Like SmolLM3's first, this has a variable of its own for the tools, and prints no calls.
LIKE_SMOLLM3 = (
    "{% if xml_tools %}<|im_start|>system\n{{ xml_tools }} Write <tool_call>\n"
    '{"name": NAME, "arguments": OBJECT}\n</tool_call><|im_end|>{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOKEN = re.compile(
    r'<\|[\w/"]+\|?>|<\w+\|>|\[/?[A-Z_]{3,}\]|</?s>|</?think>|</?tool_(?:call|response)>|<SPECIAL_\d+>'
)

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": WEATHER}}]
ARGUMENTS = '{"city": "Zürich", "days": 2}'
THOUGHT, ANSWER, RESULT = "I should look.", "It rains.", "Rain"


class Family(NamedTuple):
    template: str  # a file of llama.cpp's, a model on the hub, or Jinja
    end: str  # the token that ends a turn
    call: str  # to `weather`, with `ARGUMENTS`
    thought: str = ""  # what the model writes when it thinks `THOUGHT`
    answer: str = ANSWER
    end_of_call: str = ""  # if it is not `end`


_OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
_HERMES = f"<tool_call>\n{_OBJECT}\n</tool_call>"
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
_PYTHON = '<|tool_call_start|>[weather(city="Zürich", days=2)]<|tool_call_end|>'
_THINK = f"<think>\n{THOUGHT}\n</think>\n\n"
FAMILIES = {
    "qwen3": Family("Qwen-Qwen3-0.6B", "<|im_end|>", _HERMES, _THINK),
    "qwen3-coder": Family("Qwen3-Coder", "<|im_end|>", _XML),
    "qwen3.5": Family("Qwen3.5-4B", "<|im_end|>", _XML, _THINK.removeprefix("<think>\n")),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "<|return|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        f"<|channel|>final<|message|>{ANSWER}",
        "<|call|>",
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        "<turn|>",
        '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        end_of_call="<|tool_response>",
    ),
    "ministral3": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "</s>",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        f"[THINK]{THOUGHT}[/THINK]",
    ),
    "mistral3": Family(
        "Mistral-Small-3.2-24B-Instruct-2506", "</s>", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"
    ),
    "mistral-nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", "</s>", f"[TOOL_CALLS][{_OBJECT}]"),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>", _OBJECT.replace("arguments", "parameters")
    ),
    "lfm2": Family("LFM2-8B-A1B", "<|im_end|>", _PYTHON),
    "lfm2.5": Family("LFM2.5-8B-A1B", "<|im_end|>", _PYTHON, f"<think>{THOUGHT}</think>"),
    "granite3.1": Family(GRANITE, "<|end_of_text|>", f"<|tool_call|>[{_OBJECT}]"),
    "granite3.3": Family(
        "ibm-granite-granite-3.3-2B-Instruct", "<|end_of_text|>", f"<|tool_call|>[{_OBJECT}]"
    ),
    "granite4": Family("ibm-granite-granite-4.0", "<|end_of_text|>", _HERMES),
    "nemotron-nano2": Family(
        "NVIDIA-Nemotron-Nano-v2",
        "<SPECIAL_12>",
        f"<TOOLCALL>[{_OBJECT}]</TOOLCALL>",
        _THINK.removeprefix("<think>\n"),
    ),
    "nemotron3": Family(
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "<|im_end|>", _XML, _THINK.removeprefix("<think>\n")
    ),
    "phi3": Family("microsoft-Phi-3.5-mini-instruct", "<|end|>", _HERMES),
    "phi4-mini": Family(LIKE_PHI_4_MINI, "<|end|>", f"<|tool_call|>[{_OBJECT}]<|/tool_call|>"),
    "smollm3": Family("HuggingFaceTB-SmolLM3-3B", "<|im_end|>", _HERMES, _THINK),
    "smollm3-xml-tools": Family(LIKE_SMOLLM3, "<|im_end|>", _HERMES),
}


@functools.cache
def templates_folder():
    peers = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shared/peers.py"))
    peers["PEER_DIR"].mkdir(parents=True, exist_ok=True)
    with FileLock(peers["PEER_DIR"] / "tests.lock"):
        return peers["llama_source"]() / "models/templates"


def template_text(name):
    return name if "{%" in name else (templates_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def save_family(folder, family):
    """Its tokens are single bytes and markers, all special. Only Granite 3.1 has its real ones."""
    shape = {"max_position_embeddings": 8192, "num_hidden_layers": 1, "hidden_size": 32, "eos_token_id": 0}
    if family.template == GRANITE:
        from huggingface_hub import hf_hub_download

        save_random_llama(folder, vocab_size=49155, **shape)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(GRANITE, name), folder / name)
        return folder
    template = template_text(family.template)
    markers = [*dict.fromkeys(["<|endoftext|>", "<s>", *_TOKEN.findall(template + "".join(family[1:]))])]
    pieces = [*markers, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(markers)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    save_random_llama(folder, vocab_size=len(pieces), **shape)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    eos = "</s>" if "</s>" in markers else markers[0]  # So the other ends must be found from the template.
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": eos}))
    return folder


@dataclass
class Script:
    """Writes its tokens, which the request's own guide must allow, and leaves the rest to the model."""

    tokens: list
    inner: object

    def forced(self):
        return self.tokens[:1] or (self.inner.forced() if self.inner else ())

    def allowed(self):
        return self.inner and self.inner.allowed()

    def accept(self, token):
        self.tokens = self.tokens[1:]
        return bool(self.inner and self.inner.accept(token))

    def fork(self):
        return replace(self, inner=self.inner and self.inner.fork())


_GUIDE = InputProcessor._guide


def begin_every_reply_with(monkeypatch, *texts):
    """Each text is tokenized by itself, so a cut within a marker makes the model spell that."""

    def scripted(maker, *args):
        ids = [id for text in texts for id in maker._tokenizer.encode(text, add_special_tokens=False)]
        return Script(ids, _GUIDE(maker, *args))

    monkeypatch.setattr(InputProcessor, "_guide", scripted)
