"""Back ends run a model's Program and own its KV memory."""

from fleetwing.backends.base import Backend, BackendOptions
from fleetwing.models import Model


def open_backend(model: Model, options: BackendOptions) -> Backend:
    from fleetwing.backends.cpu.backend import CPUBackend

    return CPUBackend(model, options)
