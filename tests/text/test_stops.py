import random

from fleetwing.text.stops import StopScanner


def cut_slowly(text, stops):
    for end in range(len(text) + 1):
        if ending_here := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending_here, key=len)
            return text[: end - len(stop)], stop
    return text, None


def test_any_split_of_the_text_gives_the_same_cut():
    rng = random.Random(0)

    def word(least, most):
        return "".join(rng.choices("ab🦜", k=rng.randint(least, most)))

    matches = 0
    for _ in range(2000):
        stops = [word(1, 6) for _ in range(rng.randint(0, 3))]
        pieces = [word(0, 4) for _ in range(8)]
        scanner = StopScanner(stops)
        shown = "".join(map(scanner.add, pieces)) + scanner.finish()
        assert (shown, scanner.matched) == cut_slowly("".join(pieces), stops)
        matches += scanner.matched is not None
    assert 500 < matches < 1500


def test_only_what_could_become_a_stop_is_held_back():
    scanner = StopScanner(["END"])
    assert [scanner.add(piece) for piece in ["an E", "N", "EMY E"]] == ["an ", "", "ENEMY "]
    assert scanner.finish() == "E"
