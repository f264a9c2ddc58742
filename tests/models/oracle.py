"""What `transformers` makes of a model folder, in fp32."""

from dataclasses import replace

import numpy as np
import torch
import transformers

from fleetwing.ir.ops import Experts

TOLERANCE = 0.02


def load_oracle(folder, architecture=transformers.LlamaForCausalLM, **overrides):
    return architecture.from_pretrained(folder, dtype=torch.float32, **overrides).eval()


@torch.inference_mode()
def oracle_logprobs(oracle, ids):
    return oracle(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def with_router_taps(model):
    """The model, with its routers' scores readable after a step."""
    taps = tuple(op.scores for op in model.program.ops_of(Experts))
    return replace(model, program=replace(model.program, taps=taps))


class SameTies(torch.overrides.TorchFunctionMode):
    """Makes the oracle's routers settle near-ties as a run of ours did, given that run's taps of each step.

    A 16-bit cache moves a score a little. If that swaps two experts, the outputs part by far more. Any other
    choice stays the oracle's own. `gaps` lists how far apart the swapped scores were.
    """

    def __init__(self, model, taps, most_gap=TOLERANCE / 2):
        super().__init__()
        layers = len(model.program.taps)
        self._scores = np.split(np.concatenate(taps), layers, axis=1) if layers else []
        for index, op in enumerate(model.program.ops_of(Experts) if layers else []):
            if op.sigmoid:
                bias = model.checkpoint.read(op.choice_bias) if op.choice_bias else 0
                self._scores[index] = 0.5 + 0.5 * np.tanh(self._scores[index] / 2) + bias
        self._most_gap, self.gaps = most_gap, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or not self._scores:
            return result
        if args[0].shape[1:] != self._scores[0].shape[1:]:  # Nemotron first ranks its one group of experts.
            return result
        scores, theirs = torch.from_numpy(self._scores.pop(0)), result.indices
        ours = scores.topk(theirs.shape[-1])
        gaps = ours.values[:, -1] - scores.gather(1, theirs).min(1).values
        is_tie = (gaps > 0) & (gaps < self._most_gap)
        self.gaps += gaps[is_tie].tolist()
        chosen = torch.where(is_tie[:, None], ours.indices, theirs)
        return args[0].gather(1, chosen), chosen
