"""Words a message for someone who typed a command.

Code below the commands names a setting as Python does: `kv_dtype`, or `device="cpu"`. Here that becomes
the flag, if the running command has one.
"""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence

import typer

from fleetwing.config import DEFAULT_MODEL
from fleetwing.errors import ConfigError, FleetwingError, RequestError
from fleetwing.params import SamplingParams

# A word that is no part of a path, a flag or a quotation, and the value that it is set to, if any.
_SETTING = re.compile(r"""(?<![\w/\\.'"-])(\w+)(?:=(?:(["'])([\w./-]+)\2)?|(?![\w/\\'"-]|\.\w))""")

_MODEL_NAME = re.compile(
    r"""(hf\.co/)?[a-z0-9][\w.-]*[a-z][\w.-]*/[\w.-]*[a-z][\w.-]*(?<!\.)(:[\w.-]+)?  # OWNER/NAME:QUANT
    | \S+\.gguf
    | [a-z][\w.-]*:(latest|e?\d[\w.-]*)  # Ollama's NAME:TAG
    | (llama|qwen|gemma|phi|granite|smollm|deepseek-r)\d[\w.-]* | mistral | gpt-oss""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# Our flags, each with its names in llama.cpp and vLLM, and those that people guess.
_OTHER_NAMES = {
    "--model": "-hf --hf-repo",
    "--max-model-len": "-c --ctx-size --num-ctx",
    "--max-tokens": "-n --n-predict --predict --max-new-tokens",
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--threads": "-t",
    "--device": "-ngl --n-gpu-layers --gpu-layers",
    "--system": "-sys --system-prompt",
    "--adapters": "--lora --lora-modules",
    "--kv-dtype": "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype",
    "--max-batch-size": "-np --parallel --max-num-seqs",
    "--max-step-tokens": "-b -ub --ubatch-size --max-num-batched-tokens",
    "--memory": "--gpu-memory-utilization",
    "--draft-model": "-md --model-draft",
    "--served-name": "-a --alias --served-model-name",
    "--prompt": "-p",
    "--choices": "--labels --classes",
    "--file": "--files --folder --dir",
}

flag_of: dict[str, str] = {}
"""The running command's flags, by the keyword that each sets."""


def as_flags(message: str, *, only_with_values: bool = False) -> str:
    """Respells keywords as flags. A plain word like `memory` counts only at the start or with a value."""

    def respell(found: re.Match[str]) -> str:
        keyword, _, quoted_value = found.groups()
        if keyword not in flag_of:
            return found[0]
        if "=" in found[0]:
            return f"{flag_of[keyword]} {quoted_value or ''}"
        is_setting = "_" in keyword or found.start() == 0
        return flag_of[keyword] if is_setting and not only_with_values else keyword

    return _SETTING.sub(respell, message)


def describe_error(error: FleetwingError) -> str:
    # The other errors are about files, whose keys can have the same names as flags.
    return as_flags(str(error), only_with_values=not isinstance(error, ConfigError | RequestError))


def is_model_name(text: str) -> bool:
    """Whether it has the form of a model's name, or is a model's path."""
    is_file = text.lower().endswith(".gguf") and os.path.isfile(text)  # noqa: PTH113 - it never raises
    is_folder = os.path.isfile(os.path.join(text, "config.json"))  # noqa: PTH113, PTH118
    return is_file or is_folder or bool(_MODEL_NAME.fullmatch(text))


def describe_misuse(error: typer.TyperException, program: str, args: Sequence[str]) -> str:
    """Typer's own message, with advice for the habits that other tools teach."""
    context = getattr(error, "ctx", None)
    message, unknown = error.format_message().rstrip("."), getattr(error, "option_name", "")
    if message.startswith("No such option"):  # Typer reads -ngl as three flags, and names only the first.
        typed = (arg.partition("=")[0] for arg in args)
        whole = next((each for each in typed if len(unknown) == 2 and each.startswith(unknown)), unknown)
        message, unknown = message.replace(unknown, whole, 1), whole
    ours = next((flag for flag, names in _OTHER_NAMES.items() if unknown in names.split()), None)
    key = unknown.lstrip("-").replace("-", "_")
    if unknown == "--json" and "requires an argument" in message:
        message += ": a file, or /dev/stdout"
    if context is None:
        return f"{message} (see '{program} --help')"
    if unknown and hasattr(context.command, "commands"):
        message = f"No such option: {unknown}; a command comes first, and its flags after it"
    elif ours in flag_of.values():
        message = f"No such option: {unknown}; here that is {ours}"
    elif context.command.name == "chat" and unknown in ("-p", "--prompt"):
        message = f"No such option: {unknown}; write the question by itself, in quotes"
    elif model := _model_to_talk_with(message, args):
        message += f"; to talk with a model, write: {program} chat --model {model}"
    elif "Missing option '--output'" in message and context.command.name == "run":
        message += "; name a file, or /dev/stdout"
    elif "extra argument" in message and "," not in (context.params.get("choices") or ","):
        message += "; write --choices with commas between them, as in good,bad"
    elif context.command.name in ("run", "serve") and key in _request_keys():
        message = f"No such option: {unknown}; set that in the requests themselves"
    elif context.command.name == "chat" and "extra argument" in message:
        message += "; put the question in quotes, and --model before a model's name"
    elif "extra argument" in message and context.params.get("model") == DEFAULT_MODEL:
        message += "; to choose a model, put --model before its name"
    return f"{message} (see '{context.command_path} --help')"


def _model_to_talk_with(message: str, args: Sequence[str]) -> str | None:
    """The model in `fleetwing MODEL`, or in `fleetwing run MODEL`, which is how Ollama starts a chat."""
    if message.startswith("No such command"):
        name = args[0]
    elif message.startswith("Missing option") and args[0] == "run" and len(args) > 1:
        name = args[1]
    else:
        return None
    is_table = os.path.exists(name) and not name.lower().endswith(".gguf")  # noqa: PTH110
    return shlex.quote(name) if is_model_name(name) and not is_table else None


def _request_keys() -> set[str]:
    # Whoever types --adapter means --adapters, which Typer suggests.
    return {field.name for field in dataclasses.fields(SamplingParams)} - {"adapter"}
