"""Our exceptions. Each message names the cause, and is fit to show to a user as it is."""


def format_size(count: int) -> str:
    """Bytes, as a message gives them."""
    return f"{count / (1 << 20):,.1f} MiB"


class FleetwingError(Exception):
    """Base of every error that Fleetwing raises on purpose."""


class ModelError(FleetwingError):
    """The model cannot be found, read or run."""


class ConfigError(FleetwingError, ValueError):
    """An engine setting is invalid, or does not fit this model or machine."""


class RequestError(FleetwingError, ValueError):
    """A prompt, a message or a sampling parameter is invalid."""


class EngineError(FleetwingError, RuntimeError):
    """The engine has failed or was closed."""
