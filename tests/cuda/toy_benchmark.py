"""Runs the `gpu` benchmark with toys in the place of its models, in the interpreter on a stand-in GPU.

It forks, so it needs a process of its own, with the repository's root and `tests` on the PYTHONPATH.
"""

import os
import sys

import pytest

from benchmarks.__main__ import main
from benchmarks.gpu import command as gpu
from benchmarks.gpu import parts as gpu_parts
from benchmarks.shared.random_models import SHAPES, decoder

TOY = decoder("qwen3", 128, 32, 32, 1, (2, 1, 16))
SHAPES[gpu.SMALL] |= TOY | {"tie_word_embeddings": True}
SHAPES[gpu.LARGE] |= TOY | {"model_type": "llama"}
SHAPES[gpu.EXPERTS] |= TOY | {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
SHAPES[gpu.EXPERTS] |= {"moe_intermediate_size": 32}
SHAPES[gpu.HYBRID] |= TOY | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
}
SHAPES[gpu.HYBRID] |= {f"linear_num_{name}_heads": 1 for name in ("key", "value")}
SHAPES[gpu.HYBRID] |= {f"linear_{name}_head_dim": 16 for name in ("key", "value")}

if os.environ.get("TRITON_INTERPRET"):
    from support.targets import Target

    patch = pytest.MonkeyPatch()
    Target("interpreted", patch).properties["memory"] = 4 << 30
    patch.setattr("fleetwing.backends.cuda.self_check.child.try_in_child", lambda probes: None)
    every = gpu_parts.other_probes
    patch.setattr(gpu_parts, "other_probes", lambda *given: every(*given)[:1])
sys.exit(main(["gpu", *sys.argv[1:]]))
