"""What `transformers` makes of a model folder, in fp32."""

import torch
import transformers

TOLERANCE = 0.02


def load_oracle(folder, architecture=transformers.LlamaForCausalLM, **overrides):
    return architecture.from_pretrained(folder, dtype=torch.float32, **overrides).eval()


@torch.inference_mode()
def oracle_logprobs(oracle, ids):
    return oracle(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()
