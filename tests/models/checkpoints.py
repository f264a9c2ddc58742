"""Small random models of every text family, built and saved by `transformers`."""

import json
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import torch
import transformers
from backends.running import chunks, cpu_runner, log_softmax, random_ids, scattered_table, step_for
from models.oracle import TOLERANCE, SameTies, oracle_logprobs, with_router_taps

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SMALL_T5 = {"vocab_size": 256, "d_model": 64, "d_kv": 12, "d_ff": 96, "num_layers": 2, "num_heads": 3}


def randomize(model, norm_offset=0.0):
    """The usual initial weights are so small that attention is flat, and a wrong position would not show."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" in name and "bias" not in name:
            weight.data.uniform_(0.5 - norm_offset, 1.5 - norm_offset)
        else:
            weight.data.normal_(
                0, 0.3 if weight.ndim == 1 else 1.4 * weight.shape[-1 if "experts" in name else 1] ** -0.5
            )
    if "gemma4" in model.config.model_type:
        _randomize_gemma4(model)
    return model.eval()


def _randomize_gemma4(model):
    """It does not scale its scores, has no offset in its norms, and has factors that start at 1."""
    for name, weight in model.state_dict().items():
        if "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            weight.uniform_(0.5, 1.5)
            weight *= len(weight) ** -0.5 if name.endswith("q_norm.weight") else 1
        elif name.endswith("router.proj.weight"):
            weight *= weight.shape[1] ** 0.5


def save_decoder(folder, model_type, dtype=torch.float32, **settings):
    """Returns the model in fp32, as the oracle."""
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SMALL | settings)))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config), "gemma" in model_type)
    for weight in model.parameters():  # `model.to` would round the rotary frequencies too.
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    return model.float()


def save_t5(folder, *, own_head=False, **settings):
    config = transformers.T5Config(**SMALL_T5 | {"decoder_start_token_id": 0} | settings)
    model = transformers.T5ForConditionalGeneration(config)
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    for name, weight in randomize(model).named_parameters():
        if name.endswith(".q.weight"):  # T5 does not scale its scores.
            weight.data *= 0.7 * config.d_kv**-0.5
        elif "relative_attention_bias" in name or (name == "shared.weight" and config.scale_decoder_outputs):
            weight.data.normal_()
    model.save_pretrained(folder)
    return model


def slide_t5(model, windows, sinks):
    """Gives each layer of the decoder a bias that hides what its window has passed. 0 is no window."""
    layers = [block.layer[0].SelfAttention for block in model.decoder.block]

    def slide(window, _, args, kwargs):
        length = args[0].shape[1]
        query, key = torch.arange(length)[:, None], torch.arange(length)
        bias = layers[0].compute_bias(length, length)
        unmoved = bias[:, :, query[:, 0].clamp(max=window - 1)]
        hidden = (key > query) | ((key >= sinks) & (query - key >= window - sinks))
        bias = torch.where(key < sinks, unmoved, bias).masked_fill(hidden, -torch.inf)
        return args, kwargs | {"position_bias": bias}

    for layer, window in zip(layers, cycle(windows)):
        layer.register_forward_pre_hook(partial(slide, window or 1 << 20), with_kwargs=True)
    return model


def differences(folder, oracle, adapter=None, target=None, **options):
    """The largest difference in any log-probability, on the reference and on the target, or else the CPU.

    Experts are tied within half of the tolerance that the runner has for this model.
    """
    model = with_router_taps(load_model(folder, **options))
    ids = random_ids(model, target.sized(150, 45) if target else 150)
    table, found = scattered_table(len(ids)), []
    is_bf16 = any(tensor.dtype == "BF16" for tensor in model.checkpoint.tensors.values())
    runners = ReferenceRunner(model), (target.open if target else cpu_runner)(model)
    tolerances = TOLERANCE, target.tolerance(TOLERANCE, is_bf16) if target else TOLERANCE
    for runner, tolerance in zip(runners, tolerances, strict=True):
        runner.store.allocate([len(table)] * len(runner.store.groups))
        slots = [runner.load_adapter(read_adapter(adapter, model))] if adapter else []
        steps = [replace(step_for(runner, *chunk, table), adapters=slots) for chunk in chunks(ids, [29, 1])]
        logits, scores = [], []
        for step in steps:
            logits.append(runner.logits(step))
            scores += [runner.taps(len(step.token_ids))] if model.program.taps else []
        with SameTies(model, scores, tolerance / 2):
            expected = oracle_logprobs(oracle, ids)
        found.append(np.abs(log_softmax(np.concatenate(logits)) - expected).max())
    return found


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | changes))
