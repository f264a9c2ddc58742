"""What a model can be asked to do, and the error for anything else."""

from typing import Literal

from fleetwing.errors import RequestError
from fleetwing.models import Model

Task = Literal["generate", "embed", "rerank"]

_DOING: dict[Task, str] = {"generate": "generate text", "embed": "embed texts", "rerank": "rerank documents"}
_KINDS: dict[Task, str] = {
    "embed": "an embedding model",
    "rerank": "a reranker",
    "generate": "a text generator",
}


def tasks_of(model: Model) -> frozenset[Task]:
    generating: list[Task] = ["generate"] if model.program.head else []
    return frozenset([*generating, model.program.pooling.task] if model.program.pooling else generating)


def require_task(tasks: frozenset[Task], task: Task) -> None:
    """Raises a RequestError that says what a model with these `tasks` is for, unless `task` is one."""
    if task not in tasks:
        kind = next(kind for each, kind in _KINDS.items() if each in tasks)
        can = " and ".join(doing for each, doing in _DOING.items() if each in tasks)
        raise RequestError(
            f"This model is {kind}: it can {can}, but cannot {_DOING[task]}. That takes {_KINDS[task]}."
        )
