from fleetwing.frontend.async_bridge import Pacer
from fleetwing.results import Delta


def deltas(*texts, index=0):
    return [(0, Delta(index=index, text=text, token_ids=[1])) for text in texts]


def test_a_burst_is_spread_out_but_no_first_token_waits():
    pacer = Pacer(1.0)
    assert pacer.release(deltas("", "a", "b", "c", "d"), 10.0, flush=False) == deltas("", "a")
    assert pacer.release(deltas("x", index=1), 10.5, flush=False) == deltas("x", index=1)
    assert pacer.next_release == 11.0
    assert pacer.release([], 11.0, flush=False) == deltas("b")
    assert pacer.release([], 11.1, flush=True) == deltas("c", "d")
    assert pacer.next_release is None


def test_a_token_that_is_already_late_is_not_held():
    pacer = Pacer(1.0)
    for now in (0.0, 1.5, 2.5):
        assert pacer.release(deltas("a"), now, flush=False) == deltas("a")


def test_a_paced_stream_starts_at_once_and_flushes_at_the_end(start):
    server = start(pace=True, tpot_target=3600)
    request = {"model": "tiny", "prompt": "Once", "max_tokens": 9, "seed": 0}
    server.gate.hold_after(4)
    stream = server.client.completions.create(**request, stream=True)
    first = next(stream)
    server.gate.open()
    text = "".join(chunk.choices[0].text for chunk in (first, *stream))
    assert text == server.client.completions.create(**request).choices[0].text
