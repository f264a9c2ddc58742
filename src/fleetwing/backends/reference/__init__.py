"""The meaning of each op, in plain NumPy. It is slow: it is there to be read, and tested against."""

from fleetwing.backends.reference.runner import ReferenceRunner
from fleetwing.backends.reference.sampling import sample

__all__ = ["ReferenceRunner", "sample"]
