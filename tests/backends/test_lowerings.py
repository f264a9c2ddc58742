"""Each back end has a table of the ops that it can run, and refuses a model that needs another."""

from dataclasses import dataclass

import pytest
from backends.encoded import VOCAB, WIDTH, traced_model

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.errors import ModelError
from fleetwing.ir import ops, recurrent_ops


@dataclass(frozen=True)
class Unheard(ops.Op):
    input: ops.Value


def in_the_body(model):
    x = model.add(Unheard(model.value(WIDTH), model.embed("embed", VOCAB, WIDTH)))
    return model.finish(x, "head", VOCAB, tied_to=None, spare=lambda _: False)


def in_the_encoder(model):
    encoder = model.branch()
    output = encoder.add(Unheard(encoder.value(WIDTH), *encoder.inputs(WIDTH)))
    x = model.embed("embed", VOCAB, WIDTH)
    return model.finish(x, "head", VOCAB, tied_to=None, spare=lambda _: False, encoder=encoder.graph(output))


@pytest.fixture(params=[in_the_body, in_the_encoder])
def model(request, tmp_path, monkeypatch):
    model = traced_model(tmp_path, request.param)
    monkeypatch.setattr(model.checkpoint, "read", lambda *_: pytest.fail("A weight was read"))
    return model


@pytest.mark.parametrize("table", ["reference.ops", "cpu.lowering", "cuda.lowering"])
def test_each_back_end_has_every_op(table):
    names = vars(ops) | vars(recurrent_ops)
    kinds = {kind for kind in names.values() if isinstance(kind, type) and issubclass(kind, ops.Op)}
    lowerings = pytest.importorskip(f"fleetwing.backends.{table}").LOWERINGS
    assert lowerings.keys() == kinds - {
        ops.Op,
        ops.Gather,
        recurrent_ops.RecurrentOp,
        recurrent_ops.Recurrence,
    }


def test_a_missing_op_is_named_before_weights_are_read(model, target):
    with pytest.raises(ModelError, match=f"the op Unheard, which the {target.device} back end lacks"):
        target.open(model)


def test_the_reference_names_it_too(model):
    with pytest.raises(ModelError, match="the op Unheard, which the reference back end lacks"):
        ReferenceRunner(model)
