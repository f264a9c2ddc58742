"""Ways of decoding. Each is a `DecodeStrategy`, and the scheduler knows none of them."""

from collections.abc import Callable

from fleetwing.engine.request import EngineRequest
from fleetwing.engine.sequence import DecodeStrategy
from fleetwing.engine.strategies.beam_search import BeamSearch
from fleetwing.engine.strategies.rules import DecodeRules
from fleetwing.engine.strategies.sampling import PrefillOnlyStrategy, SamplingStrategy


def choose_strategy(request: EngineRequest, clock: Callable[[], float]) -> DecodeStrategy:
    """The strategy of a request's first sequence, from which any others fork."""
    if not request.max_tokens:
        return PrefillOnlyStrategy()
    rules = DecodeRules(request, clock)
    return BeamSearch(request).first_beam(rules) if request.beam_width else SamplingStrategy(request, rules)
