"""What generic code learns from the ops' own descriptions, shown with an op that no other code knows."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from backends.encoded import encoder_decoder, vision

from fleetwing.ir.liveness import share_buffers
from fleetwing.ir.ops import Heads, Input, Op, Tensor, Value
from fleetwing.ir.tracer import Tracer
from fleetwing.sources.checkpoint import AssumedCheckpoint

WIDTH = 8


@dataclass(frozen=True)
class Convolution(Op):
    input: Value
    weight: str

    @property
    def tensors(self):
        return [Tensor("vector", (self.weight,))]


@dataclass(frozen=True)
class Gate(Op):
    mixes_rows = False

    left: Value
    right: Value


def tracer():
    return Tracer(AssumedCheckpoint(SimpleNamespace(path=None)), [None], 0)


def hybrid(*mixers):
    """A layer for each mixer. None gives one that has only a feed-forward block."""
    model = tracer()
    x = model.embed("embed", 10, WIDTH)
    for index, mixer in enumerate(mixers):
        model.begin_layer(x)
        if mixer == "attention":
            x = model.attention(model.linear(x, {f"{index}.qkv": 3 * WIDTH}), Heads(1, 1, WIDTH))
        elif mixer == "convolution":
            x = model.add(Convolution(model.value(WIDTH), x, model.tensor(f"{index}.taps", WIDTH)))
        x = model.add(Gate(model.value(WIDTH), x, model.linear(x, {f"{index}.mlp": WIDTH})))
    return model.finish(x, "head", 10, tied_to=None, spare=lambda _: False)


def kinds(ops):
    return [type(op).__name__ for op in ops]


def test_rows_are_selected_just_after_the_last_op_that_mixes_them():
    program = hybrid("attention", "convolution")
    assert kinds(program.body[-4:]) == ["Convolution", "SelectRows", "Linear", "Gate"]
    assert [op.output.selected for op in program.body[-4:]] == [False, True, True, True]
    assert program.body[-1].inputs == [op.output for op in program.body[-3:-1]]


def test_every_layer_takes_all_rows_even_if_the_last_mixes_none():
    program = hybrid("attention", None)
    last = program.layers[-1]
    assert not last.input.selected and program.body[last.start - 1].output == last.input
    assert kinds(program.body[last.start :]) == ["SelectRows", "Linear", "Gate"]


def test_layers_and_tensors_do_not_depend_on_attention():
    program = hybrid("convolution", "attention", "convolution")
    assert len(program.layers) == 3 and len(program.cached_attention) == 1
    assert [tensor.names for tensor in program.tensors("vector")] == [("0.taps",), ("2.taps",)]
    modules = [module for tensor in program.tensors() for module in tensor.modules]
    assert modules == ["0.mlp", "1.qkv", "1.mlp", "2.mlp", "head"]


@pytest.mark.parametrize("forward", [vision, encoder_decoder, lambda _: hybrid("convolution", "attention")])
def test_a_cut_gives_each_op_to_one_part_and_passes_on_the_residual_stream(forward):
    program = forward(tracer())
    first, last = program.cut(0, 1), program.cut(1, 2)
    assert first.taps == (program.layers[1].input,) and last.body[0] == Input(first.taps[0], 0)
    assert (first.encoder, last.encoder) == (program.encoder, None)
    assert first.head is None and last.head == program.head
    for whole, one, other in zip(program.passes, first.passes, last.passes, strict=True):
        assert (*one.body, *other.body[1:]) == whole.body
        assert [part.body[part.layers[0].start] for part in (one, other)] == [
            whole.body[layer.start] for layer in whole.layers
        ]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_is_shared_only_after_its_last_reader(in_place):
    program = vision(tracer())
    program = replace(program, taps=(program.layers[0].input,))
    owners, held = share_buffers(program, lambda value: value._replace(id=0), in_place=in_place), {}
    for op in program.ops:
        assert all(held[owners[value]] == value for value in op.inputs)
        assert in_place or owners.get(op.output) not in map(owners.get, op.inputs)
        held[owners.get(op.output)] = op.output
    assert held[owners[program.taps[0]]] == program.taps[0]
    assert len(set(owners.values())) < len(owners) * 0.7
