"""`fleetwing chat`"""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetwing.cli.flags import Debug, Model, with_engine_flags
from fleetwing.cli.launch import as_flags, log
from fleetwing.errors import RequestError
from fleetwing.llm.options import DEFAULT_MODEL
from fleetwing.params import SamplingParams

if TYPE_CHECKING:
    from fleetwing import LLM

_CLEAR = "/clear"


def _sampling(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Sampling (unset: the model's own)")


@with_engine_flags
def chat(
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System prompt.")] = None,
    max_tokens: Annotated[int | None, _sampling("N", "Most tokens in a reply.")] = None,
    temperature: Annotated[float | None, _sampling("X", "0 is greedy.")] = None,
    top_k: Annotated[int | None, _sampling("N", "Draw from the N likeliest tokens; 0 is off.")] = None,
    top_p: Annotated[float | None, _sampling("X", "Draw from this much probability; 1 is off.")] = None,
    seed: Annotated[int | None, _sampling("N", "Makes the replies repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("TEXT", "End a reply before this. Repeatable.")] = None,
    debug: Debug = False,
    **engine: Any,
) -> int:
    """Talk with a model. With piped input, each line is a turn."""
    try:
        params = SamplingParams(
            max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop
        )
    except RequestError as error:
        keywords = (field.name for field in dataclasses.fields(SamplingParams))
        raise RequestError(as_flags(str(error), keywords)) from error

    from fleetwing import LLM

    opening = [] if system is None else [{"role": "system", "content": system}]
    messages, failed = opening, False
    interactive = sys.stdin.isatty()
    with LLM(model, **engine) as llm:
        for turn in _typed_turns() if interactive else _piped_turns():
            if turn == _CLEAR:
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": turn}]
            try:
                messages = [*asked, {"role": "assistant", "content": _stream_reply(llm, asked, params)}]
            except RequestError as error:
                log.error("%s (that turn is dropped; %s starts a new conversation)", error, _CLEAR)
                failed = True
    return int(failed and not interactive)


def _stream_reply(llm: "LLM", messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Prints the reply as it comes, and returns as much of it as was shown."""
    reply, result = "", None
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(llm.stream(messages, params)) as deltas:
        for delta in deltas:
            reply += delta.text
            print(delta.text, end="", flush=True)
            result = delta.result
    print(flush=True)
    if result is not None and result.error is not None:
        raise RequestError(result.error)
    return reply


def _typed_turns() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history

    log.info("Ctrl-C stops a reply, %s forgets the conversation, and Ctrl-D leaves.", _CLEAR)
    while True:
        try:
            if turn := input("\n>>> ").strip():
                yield turn
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped_turns() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # A bad byte then fails only its own turn.
    for line in sys.stdin:
        if turn := line.lstrip("\ufeff").strip():
            yield turn
