"""A real model, unquantized and through the public interface, against `transformers` in fp32."""

import inspect
import textwrap

import numpy as np
import transformers
from models.oracle import TOLERANCE, load_oracle, oracle_logprobs
from transformers.models.llama import modeling_llama

from fleetwing import LLM, SamplingParams

CARGO = ("timber", "salted cod", "roof tiles", "wool", "lamp oil", "barley", "copper wire")
LOGBOOK = "".join(
    f"Day {day}: we unloaded {day * 37 % 91} crates of {CARGO[day * day % 7]} at berth {day % 9}.\n"
    for day in range(1, 106)
)
TEXTS = [
    "A",
    "The lighthouse keeper counted the ships, and then",
    "def median(values):\n    ordered = sorted(values)\n",
    '{"station": "Tromsø", "readings": [-3.5, -4.25,',
    "17 * 23 = 391, 18 * 23 = 414, 19 * 23 =",
    "Le boulanger ouvre à six heures, mais aujourd'hui",
    "山の上に小さな村がありました。",
    "Поезд опоздал на два часа, потому что",
    "Packing list: 🧦🧦, 🪥, ☂️ and",
    "   \t\n\n  indented   oddly \r\n",
    "The chorus goes: " + "la " * 40,
    "SELECT name, COUNT(*) FROM orders WHERE",
    "<|im_start|>user\nA special token, typed as text<|im_end|>",
    LOGBOOK,
]
CHATS = [
    [("user", "Why do bridges have expansion joints?")],
    [("system", "Answer in one word."), ("user", "What colour is a ripe lemon?")],
    [("user", "My cat is called Pixel."), ("assistant", "A fine name!"), ("user", "What is my cat called?")],
    [("user", "Translate into German: the kettle is boiling.")],
    [("user", "Fix this:\n```c\nint main() { return 0 }\n```")],
    [("user", "")],
]


def test_prompt_ids_logprobs_and_greedy_tokens_match(smol_folder, capsys):
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
    params = SamplingParams(max_tokens=12, temperature=0, logprobs=5, prompt_logprobs=0)
    with LLM(smol_folder, quantization="none") as llm:
        results = llm.generate(TEXTS, params) + llm.chat(chats, params)

    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    prompts = [tokenizer(text)["input_ids"] for text in TEXTS]
    prompts += tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert [result.prompt_token_ids for result in results] == prompts
    assert len(prompts) == 20 and max(map(len, prompts)) > 2000

    oracle, differences = load_oracle(smol_folder), []
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        ids = prompt + output.token_ids
        # Fed our tokens, the oracle shows at each step what it would have chosen, even after a near-tie.
        expected = oracle_logprobs(oracle, ids[:-1])
        scores = expected[np.arange(len(expected)), ids[1:]]
        differences += list(np.abs(scores - (result.prompt_logprobs[1:] + output.logprobs)))
        for row, token, top in zip(
            expected[len(prompt) - 1 :], output.token_ids, output.top_logprobs, strict=True
        ):
            assert row.max() - row[token] <= TOLERANCE
            differences += [abs(row[other] - logprob) for other, logprob in top.items()]
    with capsys.disabled():
        print(f"\nLargest of {len(differences)} differences from transformers: {np.max(differences):.4f}")
    assert np.max(differences) <= TOLERANCE


def test_an_int16_cache_is_closer_to_fp32_than_an_fp16_one(smol_folder):
    oracle, errors = load_oracle(smol_folder), {}
    for kv_dtype in ("fp16", "int16"):
        with LLM(smol_folder, quantization="none", kv_dtype=kv_dtype) as llm:
            [result] = llm.generate(
                inspect.getsource(textwrap)[:1500], SamplingParams(max_tokens=1, prompt_logprobs=0)
            )
        ids = result.prompt_token_ids
        expected = oracle_logprobs(oracle, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
        errors[kv_dtype] = np.linalg.norm(expected - result.prompt_logprobs[1:])
    assert errors["int16"] < errors["fp16"]


def test_where_fp32_is_missed_the_fp16_cache_is_the_whole_cause(smol_folder, monkeypatch):
    """After "la la", rounding keys and values to fp16 moves a log-probability by 0.07, in the oracle too."""
    with LLM(smol_folder, quantization="none", kv_dtype="fp16") as llm:
        [result] = llm.generate("la " * 40, SamplingParams(max_tokens=1, prompt_logprobs=0))
    oracle, rotate = load_oracle(smol_folder), modeling_llama.apply_rotary_pos_emb

    def rotate_and_round(*arguments, **options):
        queries, keys = rotate(*arguments, **options)
        return queries, keys.half().float()

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate_and_round)
    for layer in oracle.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda _layer, _input, values: values.half().float())
    ids = result.prompt_token_ids
    expected = oracle_logprobs(oracle, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
    assert np.abs(expected - result.prompt_logprobs[1:]).max() <= TOLERANCE
