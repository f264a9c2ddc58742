"""Ray as we start it keeps to itself, and leaves nothing behind."""

import importlib.util
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from fleetwing.cli.launch import Terminated, _terminating_gently
from fleetwing.cluster.placement import ResourceShare, place_cloud
from fleetwing.cluster.session import ray_session
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.errors import ConfigError


def look_at_a_private_ray():
    import ray  # Too early on purpose: by now it has read its settings.

    with _terminating_gently(), suppress(Terminated), ray_session(cpus=1):

        @ray.remote
        def token_is_required():
            from ray._private.authentication.authentication_utils import is_token_auth_enabled

            return is_token_auth_enabled()

        seen = {"token": ray.get(token_is_required.remote())}
        sockets = subprocess.check_output(["ss", "--listening", "--tcp", "--udp", "-nH"], text=True)
        seen["hosts"] = sorted({line.split()[4].rpartition(":")[0] for line in sockets.splitlines()})
        seen["folder"] = ray.nodes()[0]["RayletSocketName"].partition("/session_")[0]
        folders = [Path(seen["folder"]), *Path(seen["folder"]).parents]
        seen["private"] = [
            str(each) for each in folders if each.name[:2] == "fw" and not each.stat().st_mode & 0o77
        ]
        os.environ["SET_MEANWHILE"] = "kept"
        endless = ray.remote(lambda: time.sleep(600)).remote()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        ray.get(endless)  # Only `Terminated` gets us past this.
    return seen | {"environment": [os.environ.get(name) for name in ("RAY_AUTH_TOKEN", "SET_MEANWHILE")]}


def test_a_private_ray_stays_on_loopback_and_leaves_nothing_on_sigterm(namespace):
    seen = namespace.call(look_at_a_private_ray)
    assert seen["hosts"] and set(seen["hosts"]) <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}
    assert namespace.attempts_to_leave() == 0
    assert seen["token"] and seen["environment"] == [None, "kept"]
    assert seen["private"] and not any(Path(folder).exists() for folder in seen["private"])
    assert namespace.processes_left() == {}


def errors_without_room(address):
    """As if another job had taken the processors between our counting and our asking."""
    from fleetwing.backends.split import actor
    from fleetwing.cluster import deployment

    with (
        mock.patch.multiple(actor, START_SECONDS=0.1, place_cloud=lambda *_: {"num_cpus": 99}),
        pytest.raises(ConfigError) as of_cloud,
    ):
        actor.RayTransport(address, 1, 1)
    with (
        mock.patch.multiple(deployment, START_SECONDS=0.1, share_of_cluster=lambda *_: ResourceShare(99, 0)),
        pytest.raises(ConfigError) as of_replicas,
        deployment.deployed({"config": {}}, ClusterSettings(replicas=1)),
    ):
        pass
    return [str(raised.value) for raised in (of_cloud, of_replicas)]


def where_tasks_run(address):
    with ray_session(address):
        import ray

        here = ray.remote(lambda: str(Path("/proc/self/ns/net").readlink()))
        networks = ray.get([here.options(resources={name: 1}).remote() for name in ("head", "worker")])
        clouds = [place_cloud(address, 1), ray.get(ray.remote(place_cloud).remote(None, 1))]
        return networks, [options["num_cpus"] for options in clouds], errors_without_room(address)


def test_placement_on_a_joined_cluster(two_nodes):
    expected = [
        str(Path(f"/proc/{side.pid}/ns/net").readlink()) for side in (two_nodes.head, two_nodes.worker)
    ]
    networks, reserved, errors = two_nodes.head.call(where_tasks_run, two_nodes.address)
    assert networks == expected
    assert reserved == [1, 0]  # Only a lone edge reserves for its cloud.
    for error, what in zip(errors, ("cloud side", "replicas"), strict=True):
        assert f"did not start the {what} within" in error and "`ray status`" in error


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:6379", "No Ray head answers"),
        ("auto", "HOST:PORT"),
        ("ray://127.0.0.1:10001", "HOST:PORT"),
    ],
)
def test_a_wrong_address_is_named(namespace, address, message):
    with namespace.entered(), pytest.raises(ConfigError, match=message), ray_session(address):
        pass


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'fleetwing\[cluster\]'"), ray_session():
        pass
