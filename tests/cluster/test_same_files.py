"""A replica serves only with the same files as its front."""

import shutil

import pytest
from cluster.local_replicas import LocalCluster

from fleetwing import ConfigError
from fleetwing.frontend.runtime import Runtime


def test_a_replica_whose_weights_differ_in_one_byte_is_refused(tiny_folder, tmp_path, monkeypatch):
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    monkeypatch.setattr("fleetwing.cluster.replica.Runtime", lambda _, config: Runtime(other, config))
    with pytest.raises(ConfigError, match="replica-0 could not start: its model differs"):
        LocalCluster(tiny_folder, {"replicas": 1}, quantization="none").close()
