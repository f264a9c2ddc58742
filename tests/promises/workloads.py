"""Draws an engine and a crowd of requests that mix every feature, from one seed."""

import json
import random
from dataclasses import dataclass, replace

import numpy as np
from safetensors.numpy import save_file
from speculation.drafts import save_random_head
from support.random_models import save_random_llama
from support.random_vision_models import VOCAB_SIZE, random_image, save_random_qwen_vl, save_random_smolvlm
from tokenizers import Tokenizer

from fleetwing import Retention, SamplingParams
from fleetwing.ir.ops import Linear
from fleetwing.models import load_model
from fleetwing.sources.vocab_map import write_vocab_map

DIGITS = "0123456789"
SCHEMA = {
    "type": "object",
    "properties": {
        "found": {"type": "array", "items": {"enum": list(range(10, 60))}, "minItems": 2, "maxItems": 5}
    },
    "required": ["found"],
    "additionalProperties": False,
}
PATTERN = "([0-9]{4} then ){2}"
CONTEXT = 448
DRAFTERS = ("lookup", "draft", "eagle", "auto", "off")


class Kit:
    """A vision model, with drafts and adapters that fit it."""

    drafters = DRAFTERS
    quantizations = ("none", "int8", "int5", "int4")
    windows = (None, None, 48, [40, 0], [64, 100])

    def __init__(self, folder, three_axes=False):
        self.three_axes = three_axes
        self.model = folder / "model"
        self.save_model()
        tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        self.digit_ids = sorted(map(tokenizer.token_to_id, DIGITS))
        # From the same seed it has the same layers, so it is often right.
        self.draft = save_random_llama(folder / "draft", tokenizer_from=self.model, vocab_size=VOCAB_SIZE)
        self.head = save_random_head(folder / "head", self.draft, self.digit_ids)
        self.adapters = {name: self._save_adapter(folder / f"{name}.safetensors") for name in ("one", "two")}
        self.vocab_map = folder / "map.safetensors"
        self.vocab_map.write_bytes(write_vocab_map([*range(100), 220, 257]))
        self.images = [random_image(*size, seed) for seed, size in enumerate([(40, 40), (40, 40), (70, 30)])]
        (self.model / "chat_template.jinja").write_text(self._template())

    def save_model(self):
        if self.three_axes:
            save_random_qwen_vl(self.model, version="3", max_tokens=24)
        else:
            save_random_smolvlm(self.model)

    def adapt(self, request, rng):
        """A request that this model can take."""
        return request

    def more_machinery(self, rng):
        return {}

    def _template(self):
        """A user who asks for it gets a reply that starts inside the reasoning."""
        template = json.loads((self.model / "chat_template.json").read_text())["chat_template"]
        (self.model / "chat_template.json").unlink()
        return template + "{% if enable_thinking %}<r>{% endif %}"

    def _save_adapter(self, path):
        model, rng, tensors = load_model(self.model), random.Random(path.name), {}
        normal = np.random.default_rng(rng.getrandbits(32)).normal
        ops = [op for graph in model.program.graphs for op in graph.body if isinstance(op, Linear)]
        for layer, weight in (pair for op in ops for pair in zip(op.modules, op.weights, strict=True)):
            if rng.random() < 0.5:
                if weight in model.checkpoint.cuts:  # An adapter knows only the fused layer.
                    layer, weight = layer.rpartition(".")[0], model.checkpoint.cuts[weight][0]
                outputs, inputs = model.checkpoint.tensors[weight].shape
                tensors[f"{layer}.lora_A.weight"] = normal(0, inputs**-0.5, (inputs, 4)).astype(np.float16)
                tensors[f"{layer}.lora_B.weight"] = normal(0, 0.2, (4, outputs)).astype(np.float16)
        save_file(tensors, path)
        return path


@dataclass
class Request:
    messages: list
    params: SamplingParams
    features: set[str]
    arrives: int  # the step before which it is sent
    cancelled_after: int | None  # steps

    @property
    def options(self):
        continues = self.messages[-1]["role"] == "assistant"
        return {"enable_thinking": "budget" in self.features, "continue_final_message": continues}


def draw_formats(rng, kit):
    """The settings that may change an answer."""
    window = rng.choice(kit.windows)
    return {
        "quantization": rng.choice(kit.quantizations),
        "kv_dtype": rng.choice(["fp16", "int16", "int8", "int4"]),
        "attention_window": window,
        "sink_tokens": rng.choice([0, 3]) if window and not kit.three_axes else 0,
        "vocab_map": rng.choice([None, None, kit.vocab_map]),
        "adapters": kit.adapters,
        "thinking_tags": "<r>,</r>",
        "max_model_len": CONTEXT,
    }


def draw_machinery(rng, kit, drafter, folder):
    """The settings that must not."""
    options = {
        "speculation": drafter,
        "draft_model": {"draft": kit.draft, "eagle": kit.head, "auto": kit.head}.get(drafter),
        "threads": rng.choice([1, 2]),
        "max_step_tokens": rng.choice([23, 64, 200]),
        "max_batch_size": rng.choice([5, 64]),
        "kv_cache_tokens": CONTEXT + rng.choice([32, 128]),
        "kv_host_memory": rng.choice([0, "100KiB"]),
        "kv_cache_dir": rng.choice([None, folder, folder]),
        "admission": rng.choice(["fill", "fill", "reserve"]),
    }
    if drafter not in ("off", "auto"):
        options |= {"draft_top_k": 4, "draft_steps": 3, "draft_tree_size": rng.choice([6, 16])}
    options |= rng.choice([{}, {"stage_policy": "throughput-first"}, {"tpot_target": 0.002}])
    return options | kit.more_machinery(rng)


def draw_requests(rng, kit, count):
    openings = [_message(rng, kit, "user") for _ in range(3)]  # shared, so that the cache has work
    requests = (_request(rng, kit, rng.choice(openings), rng.randrange(6 * count)) for _ in range(count))
    return [kit.adapt(request, rng) for request in requests]


def _message(rng, kit, role):
    parts = [{"type": "text", "text": "".join(rng.choices(DIGITS, k=rng.choice([2, 20, 45])))}]
    if role == "user" and kit.images and rng.random() < 0.5:
        parts.insert(rng.randrange(2), {"type": "image", "image": rng.choice(kit.images)})
    return {"role": role, "content": parts}


def _request(rng, kit, opening, arrives):
    messages = [opening, _message(rng, kit, "assistant"), _message(rng, kit, "user")][: rng.choice([1, 3])]
    base = SamplingParams(
        max_tokens=rng.choice([1, 20, 50, 70]),
        temperature=rng.choice([0, 1.5]),
        top_k=rng.choice([0, 6]),
        top_p=rng.choice([1, 0.9]),
        seed=rng.randrange(3),
        logprobs=rng.choice([None, 0, 2]),
        logit_bias=dict.fromkeys(kit.digit_ids, 12),  # With few tokens in play, guesses and stops come up.
        priority=rng.choice([0, 0, 5]),
        retention=rng.choice([None, None, Retention(decode_priority=90)]),
    )
    groups = [
        {"adapter": {"adapter": rng.choice(list(kit.adapters))}},
        {
            "n": {"n": 3, "temperature": 1.5},
            "best_of": {"n": 2, "best_of": 4, "temperature": 1.5},
            "beams": {"n": 2, "beam_width": 3, "temperature": 0, "top_k": None, "top_p": None},
        },
        {"schema": {"json_schema": SCHEMA}, "regex": {"regex": PATTERN}},
        {"budget": {"thinking_budget": rng.choice([1, 9])}},
        {
            "stop string": {"stop": ["".join(rng.choices(DIGITS, k=2)) for _ in range(12)]},
            "stop token": {
                "stop_token_ids": rng.sample(kit.digit_ids, 2),
                "min_tokens": min(base.max_tokens, 5),
            },
        },
        {"penalties": {"frequency_penalty": 0.1, "presence_penalty": 0.2, "repetition_penalty": 1.1}},
        {"prompt scores": {"prompt_logprobs": 1}, "salt": {"cache_salt": "tenant"}},
    ]
    chosen = dict(rng.choice(list(group.items())) for group in groups if rng.random() < 0.4)
    params = replace(base, **{name: value for fields in chosen.values() for name, value in fields.items()})
    params = replace(params, cache_user=(None, None, "", "one", "other")[arrives % 5])
    features = set(chosen)
    if any(part["type"] == "image" for message in messages for part in message["content"]):
        features.add("image")
    return Request(messages, params, features, arrives, rng.randrange(30) if rng.random() < 0.15 else None)
