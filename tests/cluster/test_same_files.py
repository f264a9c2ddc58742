"""A replica serves only with the same files as its driver."""

import shutil

import pytest
from cluster.local_replicas import LocalCluster

from fleetwing import ConfigError
from fleetwing.cluster import replica


def test_a_replica_whose_weights_differ_in_one_byte_is_refused(tiny_folder, tmp_path, monkeypatch):
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    load = replica._load
    monkeypatch.setattr(replica, "_load", lambda spec: load(spec | {"model": str(other)}))
    with pytest.raises(ConfigError, match="replica-0 could not start: the model is missing or different"):
        LocalCluster(tiny_folder, {"replicas": 1}, quantization="none").close()
