"""`fleetwing chat`"""

import contextlib
import os
import shlex
import sys
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetwing.batch.files import read_stream, refuse_binary
from fleetwing.cli.flags import Debug, ModelName, RayAddress, from_flags, with_all_engine_flags
from fleetwing.cli.launch import log
from fleetwing.cli.wording import describe_error
from fleetwing.config import DEFAULT_MODEL, EngineConfig
from fleetwing.errors import ConfigError, RequestError
from fleetwing.params import SamplingParams
from fleetwing.results import Delta

if TYPE_CHECKING:
    from fleetwing.frontend.vision.image_loader import ImageLoader

_CLEAR = "/clear"
_IMAGE = "/image"


def _sampling(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Sampling (unset: the model's own)")


@with_all_engine_flags
def chat(
    context: typer.Context,
    model: ModelName = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System prompt.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="An image for the first turn. Repeatable.")
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="PATH|NAME", help="A LoRA adapter, or one that --adapters names.")
    ] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons first. Unset: as its template likes.")
    ] = None,
    thinking_budget: Annotated[
        int | None, typer.Option(metavar="N", help="Most tokens of reasoning in a reply.")
    ] = None,
    max_tokens: Annotated[int | None, _sampling("N", "Most tokens in a reply.")] = None,
    temperature: Annotated[float | None, _sampling("X", "0 is greedy.")] = None,
    top_k: Annotated[int | None, _sampling("N", "Sample from the N likeliest tokens; 0 is off.")] = None,
    top_p: Annotated[float | None, _sampling("X", "Sample from this much probability; 1 is off.")] = None,
    min_p: Annotated[float | None, _sampling("X", "Skip tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("X", "Above 1, discourages repeats.")] = None,
    seed: Annotated[int | None, _sampling("N", "Makes the replies repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("TEXT", "End a reply before this. Repeatable.")] = None,
    ray_address: RayAddress = None,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Talk with a model. Piped input is one message."""
    params = from_flags(SamplingParams, context)
    engine["ray_address"] = ray_address
    engine["adapters"] = _only_adapter(adapter, EngineConfig.resolve(**engine).adapters or {})

    interactive = sys.stdin.isatty()
    piped = [] if interactive else _piped_turn()

    from fleetwing import LLM

    opening: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    messages, attached = opening, image or []
    with LLM(model, **engine) as llm:
        for turn in _typed_turns(llm._runtime.renderer.takes_images) if interactive else piped:
            if interactive and turn == _CLEAR:
                messages, attached = opening, []
                continue
            if interactive and turn.split()[0] == _IMAGE:
                attached = [*attached, _typed_path(turn.removeprefix(_IMAGE).strip())]
                continue
            paths, attached = attached, []
            try:
                asked = [
                    *messages,
                    {"role": "user", "content": _content(turn, paths, llm._runtime.renderer.image_loader)},
                ]
                reply = _show_reply(llm.stream(asked, params, enable_thinking=thinking))
                messages = [*asked, {"role": "assistant", "content": reply}]
            except RequestError as error:
                if not interactive:
                    raise
                log.error(
                    "%s (that turn is dropped; %s starts a new conversation)", describe_error(error), _CLEAR
                )
    if attached:
        log.error("No question followed the image %s", attached[0])
    return int(bool(attached) and not interactive)


def _typed_path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    with contextlib.suppress(ValueError):
        if not os.path.exists(text) and any(mark in text for mark in ("'", '"', "\\ ")):  # noqa: PTH110
            [text] = shlex.split(text)
    return text


def _content(text: str, paths: list[str], loader: "ImageLoader | None") -> str | list[dict[str, Any]]:
    """Builds a message's content. Images are read once, so later turns do not depend on their files."""
    if not paths:
        return text
    if not all(paths):
        raise RequestError(f"{_IMAGE} takes the path of an image")
    if loader is None:
        raise RequestError(f"{paths[0]} is an image, but this model reads only text")
    from fleetwing.frontend.text.messages import ImagePart
    from fleetwing.frontend.vision.image_loader import load_image_part

    images = [load_image_part(ImagePart(path, path, is_url=False), loader).result() for path in paths]
    return [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]


def _only_adapter(chosen: str | None, named: Mapping[str, Path]) -> dict[str, Path]:
    if chosen is None:
        if named:
            raise ConfigError("--adapters only names adapters; choose one with --adapter")
        return {}
    return {chosen: named.get(chosen, Path(chosen))}


def _show_reply(deltas: Generator[Delta, None, None]) -> str:
    """Prints the reply as it comes, and returns as much of its answer as was shown.

    Reasoning goes to standard error, so that piped output holds only answers.
    """
    reply, result, is_reasoning = "", None, False
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(deltas):
        for delta in deltas:
            if delta.reasoning:
                _print_dimmed(delta.reasoning if is_reasoning else f"Thinking: {delta.reasoning}")
                is_reasoning = True
            if delta.text and is_reasoning:
                _print_dimmed("\n\n")
                is_reasoning = False
            reply += delta.text
            print(delta.text, end="", flush=True)
            result = delta.result
    print(flush=True)
    if result is not None and result.error is not None:
        raise RequestError(result.error)
    return reply


def _print_dimmed(text: str) -> None:
    typer.secho(text, nl=False, err=True, dim=None if os.environ.get("NO_COLOR") else True)


def _typed_turns(takes_images: bool) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # It gives input() editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are then one turn.

    log.info("Ctrl-C stops a reply, %s forgets the conversation, and Ctrl-D leaves.", _CLEAR)
    if takes_images:
        log.info("%s PATH attaches an image to your next turn.", _IMAGE)
    while True:
        try:
            if turn := input("\n>>> ").strip():
                yield turn
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped_turn() -> list[str]:
    """All of standard input, unless it is blank. The first line keeps its indent."""
    name = "standard input"
    text = refuse_binary(read_stream(sys.stdin.buffer, name), name).rstrip().lstrip("\n")
    return [text] if text else []
