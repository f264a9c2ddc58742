"""The event stream: scenarios K26 to K29."""

from concurrent.futures import ThreadPoolExecutor

from cache.harness import Driver, group, span

from fleetwing.params import Retention, RetentionRange


def kinds(events):
    return [event.kind for event in events]


def test_k26_event_stream():
    d = Driver(group(8, 2), event_capacity=1024)
    [created] = d.events()
    assert (created.kind, created.blocks) == ("created", ((8, 2),))
    assert d.events() == []

    id = d.admit(span(0, 9), adapter="42")
    d.publish(id)
    [prompt] = d.events()
    assert (prompt.parent, prompt.adapter) == (None, "42")
    assert [(block.tokens, block.level) for block in prompt.blocks] == [((0, 1, 2, 3), 0), ((4, 5, 6, 7), 0)]

    d.gen(id, 0)
    d.release(id)
    [rest] = d.events()
    assert (rest.id, len(rest.blocks), rest.parent) == (prompt.id + 1, 1, prompt.blocks[-1].hash)

    d.run(span(0, 8), adapter="42")
    assert d.events() == []

    ids = [d.admit([first, *span(1, 12)]) for first in (1, 2)]
    events = d.events()
    assert kinds(events) == ["updated", "updated", "removed", "updated"]
    assert [event.level for event in events if event.kind == "updated"] == [(0, 1)] * 3
    assert events[2].hashes == (events[0].hash,)

    d.release(*ids)
    assert [(event.parent, len(event.blocks)) for event in d.events()] == [(None, 3)] * 2

    id = d.admit([*span(0, 3), 1, 1, 1, 1, 0], adapter="42")
    assert [event.level for event in d.events()] == [(1, 0), (0, 1)]
    d.publish(id)
    assert kinds(d.events()) == ["stored"]


def test_k27_overflow_loses_the_oldest():
    d = Driver(group(8, 2), event_capacity=1)
    id = d.admit(span(0, 9), adapter="42")
    d.publish(id)
    assert [(event.id, event.kind, event.parent) for event in d.events()] == [(1, "stored", None)]
    d.gen(id, 0)
    assert d.events() == []
    d.release(id)
    [stored] = d.events()
    assert stored.parent is not None


def test_k28_priority_events():
    d = Driver(group(8, 2), event_capacity=64)
    d.run(span(0, 7), retention=Retention(ranges=[RetentionRange(0, None, 50)]))
    created, *stored = d.events()
    assert created.kind == "created"
    assert [block.priority for event in stored for block in event.blocks] == [50, 50]
    d.run(span(0, 7))
    assert d.events() == []
    id = d.admit(span(0, 7), retention=Retention(ranges=[RetentionRange(0, None, 10)]))
    assert [event.priority for event in d.events()] == [(50, 10)]
    d.release(id)  # The partial block was copied, so it hears of the new priority only now.
    assert [event.priority for event in d.events()] == [(50, 10)]


def test_k29_blocking_read():
    assert Driver(8).cache.events.read(None) == []
    d = Driver(8, event_capacity=8)
    assert d.cache.events.read(0) == []  # not flushed yet
    d.cache.refresh()
    assert kinds(d.cache.events.read(1)) == ["created"]
    with ThreadPoolExecutor(1) as reader:
        read = reader.submit(d.cache.events.read, 30)
        d.publish(d.admit(span(0, 7)))
        d.cache.refresh()
        assert kinds(read.result()) == ["stored"]
        read = reader.submit(d.cache.events.read, None)
        d.cache.events.close()
        assert read.result(30) == []
