"""A real mixture of experts, unquantized, against `transformers` in fp32."""

import numpy as np
import transformers
from backends.running import chunks, cpu_runner, log_softmax, scattered_table, step_for
from models.oracle import TOLERANCE, SameTies, load_oracle, oracle_logprobs, with_router_taps
from models.test_smollm2 import LOGBOOK, TEXTS

from fleetwing.models import load_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ANSWER = "These lines are unfinished notes in several languages, and then a logbook of unloaded cargo."


def test_logprobs_match_once_near_ties_are_settled_alike(capsys):
    """As for SmolLM2, they are those of each token of a prompt, and the best five at each of the answer's."""
    model = with_router_taps(load_model(GRANITE))
    runner = cpu_runner(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.source.path)
    chat = [{"role": "user", "content": "\n".join([*TEXTS[1:8], LOGBOOK[:300]])}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    ids = prompt + tokenizer.encode(ANSWER)
    table, logits, scores = scattered_table(len(ids)), [], []
    runner.store.allocate([len(table)])
    for chunk, context in chunks(ids, [31, 1]):
        logits.append(runner.logits(step_for(runner, chunk, context, table)))
        scores.append(runner.taps(len(chunk)))
    runner.close()

    oracle = load_oracle(model.source.path, transformers.GraniteMoeForCausalLM)
    with SameTies(model, scores) as ties:
        expected = oracle_logprobs(oracle, ids)
    errors = np.abs(log_softmax(np.concatenate(logits)) - expected)
    best = np.take_along_axis(errors, np.argsort(-expected)[:, :5], axis=1)[len(prompt) - 1 :]
    worst = max(errors[range(len(ids) - 1), ids[1:]].max(), best.max())
    choices = len(ids) * len(model.program.taps)
    with capsys.disabled():
        print(f"\nGranite is within {worst:.4f}, and {errors.max():.4f} for any token of its vocabulary")
        print(f"{len(ties.gaps)} of {choices} routings were ties within {max(ties.gaps, default=0):.4f}")
    assert worst < TOLERANCE and len(ties.gaps) < choices / 200
