"""The store of responses stays within its size, and is fair between scopes."""

import random

from fleetwing.protocols.common.store import ResponseStore, StoredResponse


def turn(size):
    return bytes(bytearray(size))


def test_a_conversation_pays_for_each_turn_once():
    store, turns = ResponseStore(1 << 20), ()
    for number in range(40):
        turns = (*turns, turn(10_000))
        assert store.of("a").put(str(number), StoredResponse(b"", turns))
    assert 400_000 < store.size < 460_000 and store.of("a").get("0")


def test_a_busy_scope_evicts_only_its_own_responses_and_the_least_recently_used_first():
    store = ResponseStore(100_000)
    quiet, busy = store.of("quiet"), store.of("busy")
    quiet.put("only", StoredResponse(turn(10_000), ()))
    for number in range(50):
        busy.put(str(number), StoredResponse(turn(10_000), ()))
        assert busy.get("0")
    assert quiet.get("only") and busy.get("49") and not busy.get("1") and not busy.get("only")
    assert not busy.put("huge", StoredResponse(turn(60_000), ()))


def test_its_size_is_that_of_what_it_holds_through_any_use():
    rng, store, made = random.Random(0), ResponseStore(200_000), []
    for number in range(2000):
        scope, key = rng.choice(made) if made and rng.random() < 0.7 else (store.of(rng.choice("abc")), "")
        if rng.random() < 0.2:
            scope.delete(key)
            continue
        turns = (*(earlier.turns if (earlier := scope.get(key)) else ()), turn(rng.randrange(1, 20_000)))
        if scope.put(str(number), StoredResponse(turn(100), turns)):
            assert scope.get(str(number))
            made = [*made[-30:], (scope, str(number))]
        assert store.size <= store.capacity
    for number in range(2000):
        for scope in "abc":
            store.delete(scope, str(number))
    assert store.size == 0
