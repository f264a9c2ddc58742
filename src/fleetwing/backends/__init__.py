"""Back ends run a model's Program and own its KV memory."""

from fleetwing.backends.base import Backend, BackendOptions
from fleetwing.models import Model


def open_backend(model: Model, options: BackendOptions, beside: Backend | None = None) -> Backend:
    """Back ends that take turns, as a draft and its base model do, share their threads."""
    from fleetwing.backends.cpu.backend import CPUBackend

    return CPUBackend(model, options, beside.machine if isinstance(beside, CPUBackend) else None)
