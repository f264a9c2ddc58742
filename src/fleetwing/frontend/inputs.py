"""Checks the arguments of the Python API, which may be one or many, text or ids, lists or arrays."""

import reprlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Number, Real
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from numpy.typing import NDArray

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import Message, is_message, plain_data
from fleetwing.params import SamplingParams

Prompt: TypeAlias = str | Sequence[int] | NDArray[Any]
Conversation: TypeAlias = Sequence[Message]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Effort = Literal["none", "default", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class PromptTooLongError(RequestError):
    """The prompt leaves no room for a reply."""


class ChatOptions(TypedDict, total=False):
    """How messages become a prompt."""

    add_generation_prompt: bool | None  # open the assistant's turn; by default, unless continuing
    continue_final_message: bool  # leave the last message open, for the model to go on with
    chat_template_kwargs: Mapping[str, Any] | None  # more variables for the template
    enable_thinking: bool | None  # unset: as the template likes
    reasoning_effort: Effort | None  # "none" turns thinking off. A level turns it on, and is passed on.
    tools: Sequence[Mapping[str, Any]] | None  # in OpenAI's form
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required", or OpenAI's form for a name
    parallel_tool_calls: bool | None  # False: at most one call


class MapOptions(TypedDict, total=False):
    """The keywords of `map`."""

    system: str | None  # It may name keys too.
    schema: Mapping[str, Any] | str | type | None  # gives a key for each of its properties
    choices: Sequence[str] | None  # gives `label` and `probability`
    image: str | None  # the key of each row's image, which is a path in `folder`
    folder: str | PathLike[str]
    dimensions: int | None  # for an embedding model, like `truncate`
    truncate: bool
    journal: str | PathLike[str] | None  # keeps each answer, so that the same call can go on after a stop
    progress: bool | Callable[[int, int], object]  # a bar, or a function of the rows done and the rows in all
    enable_thinking: bool | None  # unset: off
    reasoning_effort: Effort | None
    chat_template_kwargs: Mapping[str, Any] | None


_SWITCHES = ("add_generation_prompt", "continue_final_message", "enable_thinking", "parallel_tool_calls")


def check_chat_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name in SamplingParams.__dataclass_fields__:
            raise RequestError(f"Unknown keyword {name!r}. Pass SamplingParams({name}=...) as params.")
        if name not in ChatOptions.__annotations__:
            known = ", ".join(ChatOptions.__annotations__)
            raise RequestError(f"Unknown keyword {name!r}. The keywords for messages are: {known}.")
        if name in _SWITCHES and not isinstance(value, bool | None):
            raise RequestError(f"{name} must be True or False, not {reprlib.repr(value)}")
        if name == "reasoning_effort" and not (
            value is None or (isinstance(value, str) and value in EFFORTS)
        ):
            raise RequestError(f"{name} must be one of {', '.join(EFFORTS)}, not {reprlib.repr(value)}")


def resolve_effort(options: ChatOptions) -> ChatOptions:
    """The same options, with `reasoning_effort` said as `enable_thinking` and a variable for the template."""
    resolved, extra = options.copy(), options.get("chat_template_kwargs")
    effort, thinks = resolved.pop("reasoning_effort", None), options.get("enable_thinking")
    if not isinstance(extra, Mapping | None):
        raise RequestError(f"chat_template_kwargs must be a dict, not a {type(extra).__name__}")
    if effort == "none":
        if thinks:
            raise RequestError("reasoning_effort is 'none', but enable_thinking is true; keep one")
        resolved["enable_thinking"] = False
    elif effort not in (None, "default"):
        resolved["chat_template_kwargs"] = {"reasoning_effort": effort, **(extra or {})}
        # Many clients send an effort with every request, so the user's own switch outranks it.
        if thinks is None and "enable_thinking" not in (extra or ()):
            resolved["enable_thinking"] = True
    return resolved


def template_variables(options: ChatOptions) -> dict[str, Any]:
    """A checked copy of `chat_template_kwargs`, with what the other options say about thinking."""
    options = resolve_effort(options)
    given: dict[str, Any] = plain_data(options.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    for name in ("messages", "add_generation_prompt", "continue_final_message"):
        if name in given:
            raise RequestError(f"{name} is an argument of its own, not a key of chat_template_kwargs")
    thinks = options.get("enable_thinking")
    return given if thinks is None else given | {"enable_thinking": thinks}


def refuse_chat_options(options: ChatOptions) -> None:
    check_chat_options(options)
    if options:
        raise RequestError(f"{', '.join(options)} can be used with messages, but not with a plain prompt")


def unstreamable_field(params: SamplingParams) -> str | None:
    """The field that rules out streaming, if any: which outputs of a search win is known only at the end."""
    if params.searches_beams:
        return "beam_width"
    return "best_of" if (params.best_of or params.n) > params.n else None


def as_stream_params(params: object) -> SamplingParams:
    [checked] = params_for_each(params, 1)
    if name := unstreamable_field(checked):
        raise RequestError(f"{name} cannot be combined with streaming: the best is known only at the end")
    return checked


def check_timeout(timeout: Any) -> float | None:
    """The timeout in seconds, or None for no limit."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or isinstance(timeout, bool) or not float(timeout) >= 0:
        raise RequestError(f"timeout must be None or at least 0 seconds, not {reprlib.repr(timeout)}")
    return None if float(timeout) > threading.TIMEOUT_MAX else float(timeout)


def is_conversation(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and is_message(value[0])


def as_prompts(prompts: Any) -> list[Any]:
    """The prompts as a list. A lone prompt counts as a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    items = _as_list(prompts, "prompts")
    return [items] if items and isinstance(items[0], Number) else items


def as_conversations(conversations: Any) -> list[Any]:
    if isinstance(conversations, str):
        raise RequestError("A conversation must be a list of messages: [{'role': 'user', 'content': TEXT}]")
    items = _as_list(conversations, "conversations")
    return [items] if is_conversation(items) else items


def params_for_each(params: object, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, list | tuple) or not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError(f"params must be a SamplingParams or one per prompt, not {reprlib.repr(params)}")
    if len(params) != count:
        raise RequestError(f"Got {count} prompts but {len(params)} SamplingParams")
    return list(params)


def as_token_ids(prompt: Any, vocab_size: int) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if is_conversation(ids) or is_message(ids):
        raise RequestError("A prompt is a string or a list of token ids. For messages, use chat.")
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise RequestError(f"A prompt is a string or a list of token ids, not {reprlib.repr(prompt)}")
    for position, token in enumerate(ids):
        # The test against `Integral` is slow, so plain integers skip it.
        is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not is_integer or not 0 <= token < vocab_size:
            raise RequestError(
                f"Token {position} of the prompt is {reprlib.repr(token)}, but this model's ids are the "
                f"integers from 0 to {vocab_size - 1}"
            )
    return list(map(int, ids))


def _as_list(value: Any, name: str) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | bytearray | Mapping):
        raise RequestError(f"{name} must be a list, not {reprlib.repr(value)}")
    return list(value)
