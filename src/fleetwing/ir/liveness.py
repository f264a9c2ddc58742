"""Which values of a Graph can share a buffer, because they are never needed at the same time."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph


def share_buffers(graph: Graph, kind: Callable[[Value], Hashable], *, in_place: bool) -> dict[Value, Value]:
    """Maps each value of the body to the first value that uses its buffer.

    A buffer is free once its last reader has run, unless it is a tap or the head reads it. It then goes to
    the next value of the same `kind`, such as a shape and a type. With `in_place` that may be the reader's
    own output.
    """
    last_reader = {value: op for op in graph.ops for value in op.inputs}
    owners: dict[Value, Value] = {}
    free: defaultdict[Hashable, list[Value]] = defaultdict(list)

    def release(values: list[Value]) -> None:
        for value in values:
            free[kind(value)].append(owners[value])

    for op in graph.body:
        dead = [x for x in dict.fromkeys(op.inputs) if last_reader[x] is op and x not in graph.taps]
        release(dead if in_place else [])
        spare = free[kind(op.output)]
        owners[op.output] = spare.pop() if spare else op.output
        release([] if in_place else dead)
    return owners
