import random

from fleetwing.frontend.text.detokenizer import StopChecker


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
        checker = StopChecker(stops)
        shown = "".join(map(checker.add, pieces)) + checker.finish()
        assert (shown, checker.matched) == cut_slowly("".join(pieces), stops)
        matches += checker.matched is not None
    assert 500 < matches < 1500


def test_only_what_could_become_a_stop_is_held_back():
    checker = StopChecker(["END"])
    assert [checker.add(piece) for piece in ["an E", "N", "EMY E"]] == ["an ", "", "ENEMY "]
    assert checker.finish() == "E"


def test_a_long_held_text_is_not_searched_again_for_each_piece():
    class Counted(str):
        comparisons = 0

        def startswith(self, start):
            Counted.comparisons += 1
            return super().startswith(start)

    checker = StopChecker(["a" * 500 + "b", Counted("a" + "c" * 500)])
    assert "".join(map(checker.add, "a" * 500)) == ""
    assert Counted.comparisons <= 2 * 500
