"""Starts and speed of random Q4_K weights in the shape of Qwen3-30B-A3B, against the ceilings.

It writes the file if it is missing. With all layers that takes 17 GB, and the weight cache as much again.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.peers import llama_source
from benchmarks.shared.report import Table, figure, spread
from benchmarks.startup import FIRST_TOKEN, seconds_to_output
from fleetwing import LLM
from fleetwing.measure.speed import Benchmark, standard_workloads

VOCAB, WIDTH, EXPERTS, CHOSEN, INNER, HEADS, KV_HEADS, HEAD = 151936, 2048, 128, 8, 768, 32, 4, 128
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def tensor_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (HEAD,)),
        **dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD, WIDTH)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (EXPERTS, INNER, WIDTH)),
        "attn_q": (HEADS * HEAD, WIDTH),
        "attn_output": (WIDTH, HEADS * HEAD),
        "ffn_gate_inp": (EXPERTS, WIDTH),
        "ffn_down_exps": (EXPERTS, WIDTH, INNER),
    }
    shapes = {"token_embd": (VOCAB, WIDTH), "output": (VOCAB, WIDTH), "output_norm": (WIDTH,)}
    return shapes | {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}


def random_q4_k(rng: np.random.Generator, shape: tuple[int, ...], step: float) -> np.ndarray:
    """Random codes, with every run's scale and minimum set so that they centre on 0."""
    blocks = rng.integers(0, 1 << 63, (np.prod(shape) // 256, 18)).view(np.uint8)
    blocks[:, :4] = np.float16([step, 7.5 * step]).view(np.uint8)
    blocks[:, 4:16] = [1] * 8 + [0x11] * 4
    return blocks.reshape(*shape[:-1], -1)


def write_model(path: Path, layers: int) -> None:
    import gguf

    writer, rng, shapes = gguf.GGUFWriter(path, "qwen3moe"), np.random.default_rng(0), tensor_shapes(layers)
    for name, field in gguf.GGUFReader(llama_source() / "models/ggml-vocab-qwen2.gguf").fields.items():
        if name.startswith("tokenizer.ggml"):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_chat_template(TEMPLATE)
    counts = {"block_count": layers, "context_length": 40960, "embedding_length": WIDTH}
    counts |= {"feed_forward_length": 6144, "expert_feed_forward_length": INNER}
    counts |= {"expert_count": EXPERTS, "expert_used_count": CHOSEN, "attention.head_count": HEADS}
    counts |= {"attention.head_count_kv": KV_HEADS, "attention.key_length": HEAD}
    for key, count in counts.items():
        writer.add_uint32(f"qwen3moe.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    plain = {name for name in shapes if name.endswith(("norm", "gate_inp"))}
    for name, shape in shapes.items():
        type = gguf.GGMLQuantizationType["F32" if name in plain else "Q4_K"]
        size = np.prod(gguf.quant_shape_to_byte_shape(shape, type))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), int(size), type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        # The embedding outweighs what the layers add, so each token chooses experts of its own.
        if name not in plain:
            writer.write_tensor_data(random_q4_k(rng, shape, 1 if name == "token_embd" else 0.002))
        else:
            writer.write_tensor_data(np.float32(rng.normal(0, 0.02, shape) + name.endswith("norm")))
    writer.close()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    add_common(parser, rounds=5)
    add_count(parser, "--layers", 48, "of a new file")


def main(arguments: argparse.Namespace) -> None:
    if not arguments.file.exists():
        write_model(arguments.file, arguments.layers)
    command = [sys.executable, "-c", FIRST_TOKEN, str(arguments.file), "auto", str(arguments.threads)]
    first, *later = (seconds_to_output(command) for _ in range(1 + arguments.rounds))
    Table("Seconds to the first token:", "On later starts").add(figure(first), spread(later, ".1f"))
    table = Table("Workload", "Tokens a second:", "Share of its ceiling", "Memory, GB/s:")
    with LLM(
        arguments.file, threads=arguments.threads, prefix_caching=False, speculation="off", max_model_len=1024
    ) as llm:
        bench = Benchmark(llm, VOCAB)
        for workload in standard_workloads(512, 256, [], 1024)[:2]:
            speeds, bandwidths = [], []
            for seed in range(3 * arguments.rounds if workload.name == "decode" else 3):
                # Bandwidth drifts, so each round has its own: the best reading just before it and just after.
                bench.ceilings.bytes_per_second = 0
                bench.ceilings.measure()
                steps = bench.run(workload, seed)
                bench.ceilings.measure()
                speeds.append(bench.summarize(workload, [steps]))
                bandwidths.append(bench.ceilings.bytes_per_second / 1e9)
            rate = median(speed.tokens_per_second for speed in speeds)
            shares = [speed.share_of_ceiling for speed in speeds]
            table.add(workload.name, figure(rate), spread(shares, ".0%"), figure(median(bandwidths)))
