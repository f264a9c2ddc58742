"""Fleetwing: a fast, repeatable LLM inference engine.

The names in `__all__` are public; every module below this one is internal. Each name is imported when it
is first used, so that a command or a script pays only for what it needs.
"""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would lengthen the time in which Ctrl-C gives a traceback.

if TYPE_CHECKING:
    from fleetwing.api.async_llm import AsyncLLM, AsyncPin
    from fleetwing.api.llm import LLM
    from fleetwing.cache.events import CacheEvent, CacheStats
    from fleetwing.engine.pins import Pin
    from fleetwing.errors import ConfigError, EngineError, FleetwingError, ModelError, RequestError
    from fleetwing.params import Retention, RetentionRange, SamplingParams
    from fleetwing.results import Delta, Metrics, Output, Result, ToolCall

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncPin",
    "CacheEvent",
    "CacheStats",
    "ConfigError",
    "Delta",
    "EngineError",
    "FleetwingError",
    "Metrics",
    "ModelError",
    "Output",
    "Pin",
    "RequestError",
    "Result",
    "Retention",
    "RetentionRange",
    "SamplingParams",
    "ToolCall",
]

_NAMES_BY_MODULE = {
    "cache.events": ("CacheEvent", "CacheStats"),
    "engine.pins": ("Pin",),
    "errors": ("ConfigError", "EngineError", "FleetwingError", "ModelError", "RequestError"),
    "api.async_llm": ("AsyncLLM", "AsyncPin"),
    "api.llm": ("LLM",),
    "params": ("Retention", "RetentionRange", "SamplingParams"),
    "results": ("Delta", "Metrics", "Output", "Result", "ToolCall"),
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = value = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
