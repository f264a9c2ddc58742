"""`fleetwing chat`"""

import contextlib
import errno
import os
import re
import select
import shlex
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetwing.batch.files import FileError, read_plain_text, read_stream, refuse_binary
from fleetwing.cli.flags import Debug, ModelName, RayAddress, from_flags, only_adapter, with_all_engine_flags
from fleetwing.cli.launch import log
from fleetwing.cli.wording import describe_error, is_model_name
from fleetwing.config import DEFAULT_MODEL, EngineConfig
from fleetwing.errors import ConfigError, RequestError
from fleetwing.params import SamplingParams
from fleetwing.results import Delta

if TYPE_CHECKING:
    from fleetwing import LLM
    from fleetwing.frontend.vision.image_loader import ImageLoader

_CLEAR = "/clear"
_IMAGE = "/image"
_BYE = ("/bye", "/exit", "/quit")
_HELP = ("/help", "/?", "/")
_COMMANDS = """\
/image PATH   Attach an image to your next turn
/clear        Forget the conversation
/bye          Leave, as Ctrl-D does
/help         Show this
Ctrl-C stops a reply. Start with a space to send what looks like a command."""
_PATIENCE_SECONDS = 2
_MOST_DOCUMENT_CHARS = 16 << 20  # more than any context holds
_FOR_MANY_FILES = (
    "Give --file less to read, or ask each file by itself: "
    "fleetwing run FOLDER --prompt '{text} QUESTION' -o answers.csv"
)


def _sampling(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Sampling (unset: the model's own)")


@with_all_engine_flags
def chat(
    context: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A GGUF file or another model on this machine, as for --model."),
    ] = None,
    question: Annotated[
        str | None, typer.Argument(metavar="QUESTION", help="Answer this and exit. Unset: start a chat.")
    ] = None,
    model: ModelName = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System prompt.")] = None,
    file: Annotated[
        list[str] | None,
        typer.Option(
            "--file", "-f", metavar="PATH", help="A text file or a folder to ask about. Repeatable."
        ),
    ] = None,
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
    """Talk with a model, or ask it one question.

    Piped text is attached to the question. With no question, it is the message.
    """
    params = from_flags(SamplingParams, context)
    engine["ray_address"] = ray_address
    engine["adapters"] = only_adapter(adapter, EngineConfig.resolve(**engine).adapters or {})
    model, question = _model_and_question(model, name, question)
    documents = _documents(file or [])
    interactive = question is None and sys.stdin.isatty()
    piped = "" if interactive else _piped_text()

    from fleetwing import LLM

    with LLM(model, **engine) as llm:
        conversation = _Conversation(llm, params, system, thinking, image or [], documents)
        if interactive:
            _converse(conversation)
        elif message := "\n\n".join(filter(None, (piped, question))):
            conversation.ask(message)
        elif not conversation.images:
            log.warning("Standard input is empty and is no terminal, and there is no question to answer")
    if conversation.images:
        log.error("No question followed the image %s", conversation.images[0])
    return int(bool(conversation.images) and not interactive)


class _Conversation:
    """The turns so far, and the paths of the `images` for the next one."""

    def __init__(
        self,
        llm: "LLM",
        params: SamplingParams,
        system: str | None,
        thinking: bool | None,
        images: list[str],
        documents: str,
    ) -> None:
        """The `documents` go before the first question, and again after `clear`."""
        self._documents = documents
        self._llm, self._params, self._thinking, self.images = llm, params, thinking, images
        self._opening: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._messages = self._opening
        self.renderer = llm._runtime.renderer

    def clear(self) -> None:
        self._messages, self.images = self._opening, []

    def ask(self, text: str) -> None:
        """Prints the reply as it comes. After Ctrl-C, the conversation has as much of it as was shown."""
        from fleetwing.frontend.inputs import PromptTooLongError

        paths, self.images = self.images, []
        has_documents = self._documents and self._messages is self._opening
        text = f"{self._documents}\n\n{text}" if has_documents else text
        turn = {"role": "user", "content": _content(text, paths, self.renderer.image_loader)}
        asked, shown = [*self._messages, turn], list[str]()
        try:
            is_cut = _show_reply(self._llm.stream(asked, self._params, enable_thinking=self._thinking), shown)
        except KeyboardInterrupt:
            self._remember(asked, shown)
            raise
        except PromptTooLongError as error:
            if has_documents:  # No later turn would fit either.
                raise ConfigError(f"{str(error).rstrip('.')}. {_FOR_MANY_FILES}") from None
            raise
        self._remember(asked, shown)
        if is_cut and self._params.max_tokens is None:
            log.warning("The reply was cut short by the end of the context, or by the model's own limit")

    def _remember(self, asked: list[dict[str, Any]], reply: list[str]) -> None:
        self._messages = [*asked, {"role": "assistant", "content": "".join(reply)}]


def _converse(conversation: _Conversation) -> None:
    for line in _typed_turns(conversation.renderer.takes_images):
        command, rest = _as_command(line)
        if command in _BYE:
            return
        if command in _HELP:
            print(_COMMANDS, file=sys.stderr)
        elif command == _IMAGE and not conversation.renderer.takes_images:
            log.error("This model reads only text, so nothing was attached")
        elif command == _IMAGE:
            conversation.images = [*conversation.images, _typed_path(rest)]
        elif command == _CLEAR and not rest:
            conversation.clear()
        elif command:
            log.error(
                "%s is no command, and was not sent. /help lists them. To send it, start with a space",
                line.splitlines()[0][:40],
            )
        else:
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    conversation.ask(line.strip())
            except RequestError as error:
                problem = describe_error(error)
                log.error("%s (that turn is dropped; %s starts a new conversation)", problem, _CLEAR)


def _as_command(line: str) -> tuple[str | None, str]:
    """The command that a line starts with, if any, and the rest. A path or a comment is no command."""
    if not (match := re.match(r"/(([^\W\d][\w-]*|\?)(?=\s|$)|$)", line)):
        return None, line
    command = match[0].lower()
    is_path = command not in (_CLEAR, _IMAGE, *_BYE, *_HELP) and os.path.exists(match[0])  # noqa: PTH110
    return (None, line) if is_path else (command, line[match.end() :].strip())


def _model_and_question(model: str, first: str | None, second: str | None) -> tuple[str, str | None]:
    """The first argument is the model only if that is here, so that no question can start a download."""
    from fleetwing.sources.local import find_local

    if first and model == DEFAULT_MODEL and is_model_name(first):
        if not (os.path.exists(first) or first.lower().endswith(".gguf") or find_local(first)):  # noqa: PTH110
            raise ConfigError(
                f"{first} looks like a model that is not on this machine. To download it, put --model before "
                "its name. To ask about it, add a word or a question mark"
            )
        model, first, second = first, second, None
    if second is not None:
        advice = f"to ask about {second}, put --file before it" if os.path.exists(second) else None  # noqa: PTH110
        raise ConfigError(f"There can be only one question; {advice or 'put the question in quotes'}")
    if first is not None and not first.strip():
        raise ConfigError("The question is empty. Leave it out to start a chat")
    return model, first


def _documents(paths: list[str]) -> str:
    """The text of each file, and of all those in each folder, under its name."""
    from fleetwing.batch.tables.formats.folder import read_texts

    documents, size = [], 0
    for path in map(Path, paths):
        for name, text in read_texts(path) if path.is_dir() else [(path.name, read_plain_text(path))]:
            documents.append(f"File: {name}\n{text.rstrip()}")
            if (size := size + len(text)) > _MOST_DOCUMENT_CHARS:
                raise FileError(f"The files hold more text than a model can read at once. {_FOR_MANY_FILES}")
    # A name may hold bytes that are not UTF-8.
    return "\n\n".join(documents).encode(errors="replace").decode()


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


def _show_reply(deltas: Generator[Delta, None, None], shown: list[str]) -> bool:
    """Prints the reply as it comes, adds its answer to `shown`, and returns whether a limit cut it.

    Reasoning goes to standard error, so that piped output holds only answers.
    """
    result, is_reasoning = None, False
    try:
        for delta in deltas:
            if delta.reasoning:
                _print_dimmed(delta.reasoning if is_reasoning else f"Thinking: {delta.reasoning}")
                is_reasoning = True
            if delta.text and is_reasoning:
                _print_dimmed("\n\n")
                is_reasoning = False
            shown.append(delta.text)
            print(delta.text, end="", flush=True)
            result = delta.result
    finally:
        deltas.close()
        if shown:
            print(flush=True)
    if result is not None and result.error is not None:
        raise RequestError(result.error)
    return result is not None and result.outputs[0].finish_reason == "length"


def _print_dimmed(text: str) -> None:
    typer.secho(text, nl=False, err=True, dim=None if os.environ.get("NO_COLOR") else True)


def _typed_turns(takes_images: bool) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # It gives input() editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are then one turn.

    log.info("Ctrl-C stops a reply, /bye leaves, and /help lists the other commands.")
    if takes_images:
        log.info("%s PATH attaches an image to your next turn.", _IMAGE)
    while True:
        try:
            if turn := input("\n>>> ").rstrip():
                yield turn
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped_text() -> str:
    """All of standard input, unless that is a terminal. The first line keeps its indent."""
    if sys.stdin.isatty():
        return ""
    # A silent pipe may be a slow program's. To answer without its text would be wrong, so this only says so.
    with contextlib.suppress(OSError, ValueError):  # Windows cannot watch a pipe.
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            log.info("Waiting for text on standard input. If there is none, run this with < %s", os.devnull)
    name = "standard input"
    try:
        return refuse_binary(read_stream(sys.stdin.buffer, name), name).rstrip().lstrip("\n")
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves it open only for writing.
            raise
        return ""
