"""`fleetwing eval`"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetwing import system
from fleetwing.batch.files import FileError
from fleetwing.batch.progress import progress_bar
from fleetwing.cli import display
from fleetwing.cli.flags import (
    MEASURED_DEVICE,
    Debug,
    JsonPath,
    ModelName,
    Overwrite,
    listed,
    with_engine_flags_for,
)
from fleetwing.cli.launch import log
from fleetwing.config import DEFAULT_MODEL, EngineConfig
from fleetwing.errors import ConfigError

if TYPE_CHECKING:
    from fleetwing.measure.quality import Quality

_FORMAT, _VERSION = "fleetwing-eval", 1


@with_engine_flags_for("revision", "threads", device=MEASURED_DEVICE)
def evaluate(
    file: Annotated[
        Path, typer.Argument(metavar="TEXTFILE", help="Text, or a data set, like what it will read.")
    ],
    model: ModelName = DEFAULT_MODEL,
    quantization: Annotated[
        list[str] | None,
        typer.Option(metavar="FORMAT[,...]", help="Weight formats to score.", show_default="int8,int4"),
    ] = None,
    kv_dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE[,...]", help="KV types to score each with.", show_default="fp16"),
    ] = None,
    chunks: Annotated[int, typer.Option(min=1, metavar="N", help="Most chunks to read.")] = 8,
    chunk_tokens: Annotated[
        int, typer.Option(min=4, metavar="N", help="Length of a chunk, whose second half is scored.")
    ] = 512,
    json_path: JsonPath = None,
    overwrite: Overwrite = False,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Measure what each number format costs in quality, on your own text."""
    from fleetwing.batch.datasets import read_passages
    from fleetwing.frontend.tasks import require_task, tasks_of
    from fleetwing.frontend.text.tokenizer import Tokenizer
    from fleetwing.measure.quality import NumberFormat, compare_formats, cut_chunks, scored_per_chunk
    from fleetwing.models import load_model

    config = EngineConfig.resolve(**engine)
    device = "cuda" if config.device == "cuda" else "cpu"
    if config.device == "auto" and system.has_nvidia_gpu():
        log.warning("This scores the CPU's formats. For the GPU's, which round otherwise, add --device cuda")
    formats = [
        NumberFormat(weights, kv)
        for weights in _named_formats("quantization", quantization or ["int8", "int4"])
        for kv in _named_formats("kv_dtype", kv_dtype or ["fp16"])
    ]
    output = None if json_path is None else display.JsonReport(json_path, _FORMAT, _VERSION, overwrite, file)
    text = "\n\n".join(passage.text for passage in read_passages(file))
    loaded = load_model(model, max_model_len=chunk_tokens, revision=config.revision)
    require_task(tasks_of(loaded), "generate")
    if chunk_tokens > loaded.trained_context:
        raise ConfigError(f"--chunk-tokens exceeds the model's context of {loaded.trained_context} tokens")
    cut = cut_chunks(text, Tokenizer(loaded.source), chunk_tokens, chunks)
    if not cut:
        raise FileError(f"{file} is shorter than one chunk of {chunk_tokens} tokens; lower --chunk-tokens")
    if len(cut) < chunks:
        log.warning("%s has only %d of the %d chunks asked for", file, len(cut), chunks)

    with progress_bar(len(cut), 0, "chunks") as advance:
        results = compare_formats(loaded, cut, formats, config.threads, advance, device)
    scored = len(cut) * scored_per_chunk(chunk_tokens)
    console = display.console_beside(output)
    print(f"{model} on {file}: {scored:,} tokens scored, in {len(cut)} x {chunk_tokens}", file=console)
    heading = ["Weights", "KV", "MB", "Perplexity", "Mean KL", "Std. error", "99% KL", "Same top token"]
    display.print_table([heading, *map(_row, results)], console)
    if output:
        reference, *others = map(dataclasses.asdict, results)
        figures = {
            "model": model,
            "device": device,
            "text_file": str(file),
            "chunks": len(cut),
            "chunk_tokens": chunk_tokens,
            "scored_tokens": scored,
            "reference": reference,
            "formats": others,
        }
        output.save(figures)
    return 0


def _named_formats(keyword: str, values: list[str]) -> list[str]:
    names = listed(values)
    if "auto" in names:
        raise ConfigError(f"{keyword} must name each format to score, so it cannot be 'auto'")
    return [getattr(EngineConfig.resolve(**{keyword: name}), keyword) for name in names]


def _row(result: "Quality") -> list[str]:
    return [
        result.quantization,
        result.kv_dtype,
        f"{result.weight_bytes / 1e6:,.1f}",
        f"{result.perplexity:,.3f}",
        f"{result.mean_kl:.5f}",
        f"{result.mean_kl_standard_error:.5f}",
        f"{result.p99_kl:.4f}",
        f"{result.same_top_token:.1%}",
    ]
