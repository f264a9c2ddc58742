"""The dummy graph by which `fit` predicts speeds stands for all of a model's work."""

import pytest
from models import checkpoints, mamba_hybrids, newer_families, qwen_hybrids

from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import Experts, Linear
from fleetwing.measure import dummy_steps
from fleetwing.models import load_model

SAVERS = {
    "T5": checkpoints.save_t5,
    **{
        variant: lambda folder, module=module, variant=variant: module.save(folder, variant)
        for module in (mamba_hybrids, newer_families, qwen_hybrids)
        for variant in module.VARIANTS
    },
}


@pytest.mark.parametrize("variant", SAVERS)
def test_a_few_short_ops_scale_up_to_the_whole_model(tmp_path, monkeypatch, variant):
    SAVERS[variant](tmp_path)
    model, counted, seconds = load_model(tmp_path), [], dummy_steps._seconds

    def count(lowered, scales, rows, *args):
        ops = lowered.graph.body[-len(scales) :]
        products = [
            (op, scale) for op, scale in zip(ops, scales, strict=True) if isinstance(op, Linear | Experts)
        ]
        counted.append(sum(op.row_weights * scale for op, scale in products))
        return seconds(lowered, scales, rows, *args)

    monkeypatch.setattr(dummy_steps, "_seconds", count)
    monkeypatch.setattr(dummy_steps, "_MOST_BYTES", 40_000)
    speeds = dummy_steps.predict_speeds(CPUDevice(1, is_blank=True).open(model, EngineConfig()))
    whole = sum(op.row_weights for op in model.program.ops if isinstance(op, Linear | Experts))
    assert counted[0] == pytest.approx(whole, rel=0.1) and min(speeds) > 0
