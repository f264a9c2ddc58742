import json

import pytest

from fleetwing.engine.stats import Profile


@pytest.mark.parametrize("has_draft", [False, True])
def test_the_counts_of_several_engines_add_up_to_those_of_one(has_draft):
    whole, parts = Profile(has_draft), [Profile(has_draft) for _ in range(3)]  # The last does no work.
    for step in range(1, 41):
        for profile in (whole, parts[step % 3 == 0]):
            profile.add_step(step / 8, 4, step % 5)  # Eighths add up exactly, in any order.
            profile.add_drafting(step / 8, 0)
            profile.add_image(step / 8, 7, opens_image=True, opens_run=step % 2 == 0)
            profile.rounds += 2
            profile.reused_tokens += step
    merged = Profile()
    for part in parts:
        merged.add_counts(json.loads(json.dumps(part.counts())))

    def without_memory(profile):
        return {key: value for key, value in profile.report().items() if not key.startswith("peak_")}

    assert without_memory(merged) == without_memory(whole)
    assert len(merged.report()["stages"]) == 3 + has_draft
