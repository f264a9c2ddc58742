"""Prefill and decoding on an NVIDIA GPU, beside `transformers` and beside the GPU's measured bandwidth.

    python benchmarks/gpu.py

It needs the `cuda` extra and `transformers`, and no network: the weights are random, in bf16, with the shapes
of real models. The 8B takes 16 GB in the temporary folder (TMPDIR), and a GPU of 24 GB.
"""

import argparse
import gc
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from hybrid_shapes import SHAPES as HYBRIDS

from fleetwing import LLM, FleetwingError, SamplingParams
from fleetwing.backends import open_device
from fleetwing.backends.cuda.profiling import bandwidth
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest, Step
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import Experts
from fleetwing.models import Model, load_model

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
# The family, SIZES, the query and KV heads, and whether the head is the embedding.
MODELS = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 128), (16, 8), True),
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 128), (32, 8), False),
    "Qwen3-30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 12, 128), (32, 4), False),  # 12 of its 48 layers
    "toy": ("qwen3", (128, 32, 32, 1, 16), (2, 1), True),
}
CHECKED_LAYERS = 2  # The reference holds fp32 weights in host memory.
CHECKED_HYBRID_LAYERS = 4  # Qwen3.5's first attention is in its fourth.
TOLERANCE = 0.25  # in a log-probability; docs/gpu.md
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def open_on_gpu(model: Model, **settings: Any) -> Any:
    config = EngineConfig(device="cuda", **settings)
    return open_device(config).open(model, config)


def settings_of(name):
    if name in HYBRIDS:
        return HYBRIDS[name] | {"tie_word_embeddings": True}
    family, sizes, (heads, kv_heads), tied = MODELS[name]
    settings = dict(zip(SIZES, sizes, strict=True)) | {"model_type": family, "tie_word_embeddings": tied}
    return settings | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def save_model(name, folder, most_layers=1000):
    settings = settings_of(name)
    settings["num_hidden_layers"] = min(settings["num_hidden_layers"], most_layers)
    config = transformers.AutoConfig.for_model(max_position_embeddings=32768, **settings)
    torch.manual_seed(0)
    with torch.device(TORCH_DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder, max_shard_size="2GB")
    words = {f"t{index}": index for index in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def release():
    gc.collect()
    torch.cuda.empty_cache()


def seconds(work, rounds):
    """The median, after a round that compiles and records whatever the work needs."""
    times = []
    for _ in range(1 + rounds):
        started = perf_counter()
        work()
        times.append(perf_counter() - started)
    return median(times[1:])


def difference_from_reference(name, folder, tokens):
    """The largest in any log-probability, over a prompt and then single tokens, which graphs replay."""
    save_model(name, folder, CHECKED_HYBRID_LAYERS if name in HYBRIDS else CHECKED_LAYERS)
    release()
    model = load_model(folder)
    ids = np.random.default_rng(0).integers(0, model.vocab_size, tokens + 3).tolist()
    table, results = list(range(len(ids) // BLOCK_TOKENS + 1)), []
    spans = [(0, tokens), *((at, at + 1) for at in range(tokens, len(ids)))]
    tables = [[table]] * len(model.program.cache_groups)
    steps = [Step(ids[a:b], [0, b - a], [b], tables, [SampleRequest(b - a - 1)]) for a, b in spans]
    for runner in open_on_gpu(model, max_step_tokens=tokens), ReferenceRunner(model):
        with closing(runner):
            runner.store.allocate([len(table)] * len(tables))
            results.append(torch.tensor(np.concatenate([*map(runner.logits, steps)])).log_softmax(-1))
    return (results[0] - results[1]).abs().max().item()


def rates(generate, vocab_size, batch, arguments):
    """Tokens a second in prefill, and in decoding. That is an answer's time less that of its first token."""
    rng, rounds, new = np.random.default_rng(batch), arguments.rounds, arguments.new_tokens

    def prompts():
        return rng.integers(0, vocab_size, (batch, arguments.prompt_tokens)).tolist()

    prefill, same = seconds(lambda: generate(prompts(), 1), rounds), prompts()
    whole, first = (seconds(lambda count=count: generate(same, count), rounds) for count in (1 + new, 1))
    return batch * arguments.prompt_tokens / prefill, batch * new / (whole - first)


def time_transformers(model, arguments):
    def generate(prompts, count):
        ids = torch.tensor(prompts, device=TORCH_DEVICE)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        ).cpu()

    return [rates(generate, model.config.vocab_size, batch, arguments) for batch in arguments.batch_sizes]


def time_ours(folder, config, arguments):
    """Also gives the bytes that one step of decoding must read, at each batch size."""
    length = arguments.prompt_tokens + arguments.new_tokens + 1
    sizes = {"max_model_len": length + 1, "max_batch_size": max(arguments.batch_sizes)}
    with LLM(folder, device="cuda", quantization=arguments.quantization, speculation="off", **sizes) as llm:

        def generate(prompts, count):
            results = llm.generate(prompts, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
            assert all(len(result.outputs[0].token_ids) == count for result in results)

        runner = llm._runtime.engine.runner
        matrices = runner.resources.weights.matrices
        unread = 0 if config.tie_word_embeddings else matrices["model.embed_tokens.weight",].nbytes
        experts = [
            (op, matrices[op.ups].nbytes + matrices[op.downs].nbytes) for op in runner.program.ops_of(Experts)
        ]
        context = arguments.prompt_tokens + arguments.new_tokens / 2
        kv_bytes = sum(  # A state is read, and written again.
            group.block_bytes * (2 if group.is_recurrent else context / BLOCK_TOKENS)
            for group in runner.store.groups
        )
        return [
            (
                *rates(generate, config.vocab_size, batch, arguments),
                runner.weight_bytes
                - unread
                - sum(size * (1 - op.share_read(batch)) for op, size in experts)
                + batch * kv_bytes,
            )
            for batch in arguments.batch_sizes
        ]


def measure(name, folder, bytes_per_second, arguments):
    difference = difference_from_reference(name, folder / "checked", arguments.prompt_tokens)
    print(f"\n{name}: log-probabilities within {difference:.3f} of the reference's", flush=True)
    if not difference < TOLERANCE:
        sys.exit(f"That is beyond {TOLERANCE}, so its speed would mean nothing")
    model = save_model(name, folder / "whole")
    config, theirs = model.config, time_transformers(model, arguments)
    del model
    release()
    ours = time_ours(folder / "whole", config, arguments)
    print(
        "| Batch | Prefill tokens/s | transformers | Decode tokens/s | transformers | Ratio | Of bandwidth |"
    )
    print("|---:" * 7 + "|")
    for batch, (prefill, decode, read), peer in zip(arguments.batch_sizes, ours, theirs, strict=True):
        speeds = " | ".join(f"{rate:,.0f}" for rate in (prefill, peer[0], decode, peer[1]))
        share = decode / batch * read / bytes_per_second
        print(f"| {batch} | {speeds} | {decode / peer[1]:.1f}x | {share:.0%} |")


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*MODELS, "Qwen3.5-0.8B", "LFM2-1.2B"]
    parser.add_argument("--models", nargs="+", choices=names, default=["Qwen3-0.6B", "Llama-3.1-8B"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantization", choices=["none", "int8", "int4"], default="none", help="ours alone")
    arguments = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory() as folder:
            save_model("toy", Path(folder))
            with closing(open_on_gpu(load_model(Path(folder)))) as runner:
                gpu, bytes_per_second = runner.settings["card"], bandwidth(runner.device)
        versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
        print(f"{gpu}: {bytes_per_second / 1e9:,.0f} GB/s measured; {versions}")
        for name in arguments.models:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, Path(folder), bytes_per_second, arguments)
    except FleetwingError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
