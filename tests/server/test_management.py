import json
from contextlib import closing

import pytest

TEXT = "/v1/completions"
POET = {"model": "poet", "prompt": "Once", "max_tokens": 8, "temperature": 0}


def test_adapters_come_and_go_without_breaking_a_request(start, adapter_dir):
    server = start(management=True, adapter_dir=adapter_dir)
    assert server.call("POST", TEXT, POET).status == 404
    assert server.call("PUT", "/admin/adapters/poet").body["id"] == "poet"
    assert server.call("PUT", "/admin/adapters/poet").status == 409
    assert server.call("GET", "/admin/adapters").body == {"loaded": ["poet"], "available": ["pirate", "poet"]}
    expected = server.call("POST", TEXT, POET).body["choices"]

    server.gate.hold_after(2)
    with closing(server.send("POST", TEXT, POET)) as under_way:
        server.wait_until(server.gate.holding.is_set)
        with closing(server.send("DELETE", "/admin/adapters/poet")) as unloading:
            server.wait_until(lambda: server.service.catalog.names == ["tiny"])
            server.gate.open()
            assert unloading.getresponse().status == 200
        assert json.load(under_way.getresponse())["choices"] == expected
    assert (
        server.call("POST", TEXT, POET).status == server.call("DELETE", "/admin/adapters/poet").status == 404
    )


def test_only_adapters_in_the_given_folder_can_be_named(start, adapter_dir, tmp_path):
    (tmp_path / "empty").mkdir()
    server = start(management=True, adapter_dir=tmp_path)
    outside = str(adapter_dir / "poet").replace("/", "%2F")
    for name in ("poet", "..", "%2E%2E", outside, f"..%2F{adapter_dir.name}%2Fpoet", "%00"):
        assert server.call("PUT", f"/admin/adapters/{name}").status == 404, name
    assert server.call("PUT", "/admin/adapters/empty").status == 400


@pytest.mark.parametrize("ending", ["the reader leaves", "the server drains"])
def test_cache_events_stream_to_one_reader(start, ending):
    server = start(management=True)
    with (
        closing(server.send("GET", "/admin/cache/events")) as connection,
        connection.getresponse() as response,
    ):
        events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())
        assert next(events)["kind"] == "created"
        assert server.call("GET", "/admin/cache/events").status == 409
        server.call("POST", TEXT, {"prompt": list(range(10, 110)), "max_tokens": 1})
        assert next(events)["blocks"][0]["tokens"][:3] == [10, 11, 12]
        assert server.call("GET", "/admin/cache").body["queried_tokens"] >= 99
        if ending == "the server drains":
            server.service.draining = True
            assert all(event["kind"] == "stored" for event in events)
    server.wait_until_idle()
