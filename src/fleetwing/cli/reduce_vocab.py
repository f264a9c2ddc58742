"""`fleetwing reduce-vocab`"""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fleetwing.batch.files import FileError, OutputFile
from fleetwing.batch.progress import progress_bar
from fleetwing.cli import display
from fleetwing.cli.flags import Debug, ModelName, Overwrite, with_engine_flags_for
from fleetwing.config import DEFAULT_MODEL, EngineConfig


class Method(StrEnum):
    """How the tokens of a corpus are ranked."""

    FREQUENCY = "frequency"
    INPUT_AWARE = "input-aware"


@with_engine_flags_for("revision", draft_model="An EAGLE3 head, whose own tokens are all kept.")
def reduce_vocab(
    corpus: Annotated[
        list[Path],
        typer.Argument(metavar="CORPUS...", help="Text, CSV, JSON, JSONL, request or response files."),
    ],
    size: Annotated[int, typer.Option(min=1, metavar="N", help="How many tokens to keep.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE|DIR", help="Where the map goes.")
    ] = ".",
    model: ModelName = DEFAULT_MODEL,
    method: Annotated[
        Method,
        typer.Option(
            metavar="frequency|input-aware",
            help="Rank by all the text, or by outputs with a bonus for what inputs also hold.",
        ),
    ] = Method.FREQUENCY,
    overwrite: Overwrite = False,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Choose the tokens that a model may write, which shrinks its output head."""
    from fleetwing.batch.datasets import read_passages
    from fleetwing.measure.token_usage import TokenUsage
    from fleetwing.models import fetch_model
    from fleetwing.sources.vocab_map import VOCAB_MAP_FILE, is_own_vocab_map, write_vocab_map

    is_folder = os.path.isdir(output) or output.endswith(("/", os.sep))  # noqa: PTH112 - it never raises
    destination = OutputFile(str(Path(output, VOCAB_MAP_FILE)) if is_folder else output, corpus)
    for path in corpus:
        destination.refuse_if_same(path, "corpus")
    if not overwrite:
        destination.refuse_unless(is_own_vocab_map, "a vocabulary map of ours")
    config = EngineConfig.resolve(**engine)
    usage = TokenUsage(fetch_model(model, config.revision), size, config.draft_model)
    with progress_bar(len(corpus), 0, "files") as advance:
        for path in corpus:
            for passage in read_passages(path):
                usage.count(passage.text, is_output=passage.is_output)
            advance()
    counts = usage.in_inputs + usage.in_outputs
    if not counts.any():
        raise FileError("the corpus has no text that this model's tokenizer can read")
    reduction = usage.reduce(input_aware=method is Method.INPUT_AWARE)
    destination.write_bytes([write_vocab_map(reduction.ids)])

    of_outputs = (
        "" if reduction.output_coverage is None else f", {reduction.output_coverage:.2%} of its outputs"
    )
    print(
        f"Corpus    {counts.sum():,} tokens, {(counts > 0).sum():,} distinct",
        f"Kept      {size:,} of {usage.vocab_size:,}: {reduction.always_kept:,} {usage.always_kept_kinds}, "
        f"{reduction.from_corpus:,} from the corpus, {reduction.filled:,} to fill up",
        f"Coverage  {reduction.coverage:.2%} of the corpus{of_outputs}; "
        f"expect {reduction.expected_coverage:.1%} on new text like it",
        f"Wrote {destination.name}; pass it as --vocab-map",
        sep="\n",
        file=display.console_beside(destination),
    )
    return 0
