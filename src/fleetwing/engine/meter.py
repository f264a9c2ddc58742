"""Books each step: to its requests' metrics, to the profile, and to the predictor."""

from collections import defaultdict

from fleetwing.engine.flight import Flight, Part
from fleetwing.engine.predictor import StepPredictor
from fleetwing.engine.profile import Profile

# The predictor sees at most one step in this time, so that learning stays under 1% of the shortest steps.
_OBSERVATION_SECONDS = 0.003


class Meter:
    def __init__(self, predictor: StepPredictor, now: float, *, has_draft: bool) -> None:
        self.profile = Profile(has_draft)
        self.batch_sizes: defaultdict[int, int] = defaultdict(int)  # how many steps had each
        self._predictor = predictor
        self._has_draft = has_draft
        self._observe_at = self._landed_at = now

    def reset_profile(self) -> None:
        self.profile = Profile(self._has_draft)

    def record(self, flight: Flight, wanted: list[Part], draws: int, now: float) -> None:
        """For a step whose results have just come. Only the parts that are still `wanted` count as work."""
        # A step that was launched early began when the one before it ended.
        seconds = now - max(flight.started, self._landed_at)
        self._landed_at = now
        profile, batch_size = self.profile, len(flight.parts)
        self.batch_sizes[batch_size] += 1
        rows = decode_rows = 0
        for sequence, lease, start, end, _ in wanted:
            task = sequence.task
            rows += end - start
            if not task.steps:
                profile.prefill_runs += 1
                profile.reused_tokens += lease.reused
            elif task.first_token_at is not None and end == len(sequence.tokens):
                if not task.decode_rows:
                    profile.generation_runs += 1
                task.decode_rows += 1
                decode_rows += 1
            task.steps += 1
            task.batch_sizes += batch_size
        if rows:
            guesses = sum(flight.guesses(sequence) for sequence, *_ in wanted) if flight.tracks else 0
            # A GPU times its own steps. The predictor wants what a request waits, with the host's part.
            profile.add_step(getattr(flight.handle, "device_seconds", seconds), rows, decode_rows, guesses)
        if now >= self._observe_at and seconds > 0:
            self._observe_at = now + _OBSERVATION_SECONDS
            spans = [
                (start, end + flight.guesses(sequence), sequence.history.source_length)
                for sequence, _, start, end, _ in flight.parts
            ]
            self._predictor.observe(spans, draws, seconds)
