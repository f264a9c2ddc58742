"""One training run, from prompts to a saved head."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from fleetwing.backends import open_device
from fleetwing.backends.base import ModelRunner
from fleetwing.batch import version_1
from fleetwing.batch.files import FileError, OutputFile
from fleetwing.batch.fingerprints import describe_setup
from fleetwing.config import EngineConfig
from fleetwing.engine.media import with_room_for_spans
from fleetwing.errors import ModelError
from fleetwing.frontend.runtime import Runtime
from fleetwing.frontend.tasks import require_task, tasks_of
from fleetwing.loader import fetch_if_usable, trace_for
from fleetwing.models import Model
from fleetwing.models.adapters import read_vision_lora
from fleetwing.models.eagle import default_layers, with_taps
from fleetwing.quantization import cpu_quantization
from fleetwing.system import usable_cpus
from fleetwing.training.examples import STEP_TOKENS, VISION_SLOT, Example, examples_in, make_shard
from fleetwing.training.head import Head, Trainer
from fleetwing.training.prompts import Prompts
from fleetwing.training.workspace import Workspace, save_tensors

logger = logging.getLogger("fleetwing")

# Takes a total, how many are done, and what they are. Gives the function to call after each.
Progress = Callable[[int, int, str], AbstractContextManager[Callable[[], None]]]

_SHARD_PROMPTS = 48
_HELD_OUT = 25  # One answer in so many is kept for the final check.
_SAVE_SECONDS = 60


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of a training run."""

    max_tokens: int
    epochs: int
    depth: int
    vocab_size: int


class Trained(NamedTuple):
    """What a finished run was trained on, and how well it did."""

    answers: int
    tokens: int
    agreement: float | None  # on held-out answers, if there were enough to spare any


def _open_tapped(model: Model, config: EngineConfig, runtime: Runtime) -> ModelRunner:
    config = with_room_for_spans(config, model.program, runtime.renderer.largest_span)
    runner = open_device(config, model).open(model, config)
    if model.vision_lora and runtime.image_loader:
        runner.load_adapter(read_vision_lora(model), VISION_SLOT)
    return runner


def train(
    model: str,
    config: EngineConfig,
    prompts: Prompts,
    recipe: TrainingConfig,
    output: Path,
    progress: Progress,
    *,
    resume: bool,
    restart: bool,
) -> Trained:
    base = trace_for(fetch_if_usable(model, config), config)
    require_task(tasks_of(base), "generate")
    if kind := base.sequence_format.kind:
        raise ModelError(f"{model} is {kind}, for which no draft can be trained")
    layers = default_layers(len(base.program.layers))
    tap_config = replace(config, device="cpu", max_step_tokens=STEP_TOKENS)
    formats = {"quantization": cpu_quantization(tap_config.quantization, base.checkpoint.quant_method)}
    task = {**prompts.digests, **asdict(recipe)}
    sources = [*prompts.files, *base.source.weight_files()]  # A head holds rows of the model's weights.
    workspace = Workspace(output, sources)
    workspace.open(
        describe_setup(base.source, config) | formats | task,
        lambda: version_1.describe_setup(base.source, config) | task,
        resume=resume,
        restart=restart,
    )

    shards = {f"answers-{first:07}": first for first in range(0, len(prompts.conversations), _SHARD_PROMPTS)}
    if missing := {name: first for name, first in shards.items() if not workspace.has(name)}:
        logger.info("Answering %d prompts", len(prompts.conversations))
        with (
            closing(Runtime(model, replace(config, speculation="off"))) as runtime,
            closing(_open_tapped(with_taps(base, layers), tap_config, runtime)) as tapped,
            progress(len(shards), len(shards) - len(missing), "batches of answers") as advance,
        ):
            for name, first in missing.items():
                batch = prompts.conversations[first : first + _SHARD_PROMPTS]
                workspace.save(name, make_shard(runtime, tapped, batch, first, recipe.max_tokens))
                advance()
    examples = [example for name in shards for example in examples_in(workspace.load(name))]
    if not examples:
        workspace.discard()
        raise FileError("no prompt got an answer of two tokens or more, so there is nothing to learn from")

    torch.set_num_threads(config.threads or usable_cpus())
    held_out = examples[_HELD_OUT - 1 :: _HELD_OUT]
    del examples[_HELD_OUT - 1 :: _HELD_OUT]
    head, trainer = _fit(base, examples, recipe, workspace, progress)
    save_tensors(output / "model.safetensors", head.public_tensors(), sources)
    OutputFile(str(output / "config.json"), sources).write_json(head.public_config(layers))
    tokens = sum(len(example.best_ids) for example in examples)
    return Trained(len(examples), tokens, trainer.agreement(held_out) if held_out else None)


def _fit(
    base: Model, examples: list[Example], recipe: TrainingConfig, workspace: Workspace, progress: Progress
) -> tuple[Head, Trainer]:
    torch.manual_seed(0)
    head = Head(base, examples, recipe.vocab_size)
    trainer = Trainer(head, examples, recipe.epochs, recipe.depth, base.vocab_size)
    if workspace.has("state"):
        trainer.restore(workspace.load("state"))
    total, saved_at = len(trainer.updates), time.monotonic()
    logger.info("Training on %d answers", len(examples))
    with progress(total, trainer.done, "updates") as advance:
        while trainer.done < total:
            trainer.update()
            if trainer.done == total or time.monotonic() - saved_at >= _SAVE_SECONDS:
                workspace.save("state", trainer.state())
                saved_at = time.monotonic()
            advance()
    return head, trainer
