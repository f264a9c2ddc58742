"""`fleetwing train-draft`"""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from fleetwing.batch.files import OutputFile, explained, sole_writer
from fleetwing.batch.progress import progress_bar
from fleetwing.cli.flags import Debug, ModelName, with_engine_flags_for
from fleetwing.config import DEFAULT_MODEL, EngineConfig
from fleetwing.errors import ConfigError


@with_engine_flags_for("revision", "chat_template", "max_image_tokens", "quantization", "threads")
def train_draft(
    prompts: Annotated[
        list[Path],
        typer.Argument(metavar="PROMPTS...", help="A prompt a line, CSV, JSON, JSONL or request files."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the head goes.")],
    model: ModelName = DEFAULT_MODEL,
    max_tokens: Annotated[int, typer.Option(min=2, metavar="N", help="Most tokens in each answer.")] = 256,
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="Passes over the answers.")] = 4,
    depth: Annotated[
        int, typer.Option(min=1, max=8, metavar="N", help="Draft tokens in a row to train.")
    ] = 3,
    vocab_size: Annotated[
        int, typer.Option(min=2, metavar="N", help="How many of the commonest tokens the head can draft.")
    ] = 8192,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in that folder.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Discard the run in that folder.")] = False,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Train an EAGLE3 head on a model's own answers to your prompts."""
    config = EngineConfig.resolve(**engine)
    if resume and restart:
        raise ConfigError("--resume and --restart are opposites; give one")
    if not find_spec("torch"):
        raise ConfigError("train-draft needs PyTorch: pip install 'fleetwing[train]'")
    from fleetwing.training.prompts import read_prompt_files

    asked = read_prompt_files(prompts)
    with explained(f"cannot make the folder {output}", "fix that or choose another"):
        output.mkdir(parents=True, exist_ok=True)
    with sole_writer(OutputFile(str(output / "model.safetensors"))):
        from fleetwing.training.run import TrainingConfig, train

        recipe = TrainingConfig(max_tokens, epochs, depth, vocab_size)
        trained = train(model, config, asked, recipe, output, progress_bar, resume=resume, restart=restart)
    print(f"Trained on {trained.answers:,} answers of {trained.tokens:,} tokens")
    if trained.agreement is not None:
        print(
            f"On other answers, its first draft token is the model's own {trained.agreement:.0%} of the time"
        )
    print(f"Wrote {output}; pass it as --draft-model. {output / 'training'} is only for --resume.")
    return 0
