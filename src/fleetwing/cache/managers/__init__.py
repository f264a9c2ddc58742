"""One manager for each kind of `CacheSpec`."""

from fleetwing.cache.managers.base import CacheManager
from fleetwing.cache.managers.cross import CrossAttentionManager
from fleetwing.cache.managers.encoder_only import EncoderOnlyManager
from fleetwing.cache.managers.full import FullAttentionManager
from fleetwing.cache.managers.recurrent import RecurrentManager
from fleetwing.cache.managers.sliding_window import SlidingWindowManager
from fleetwing.ir.cache_spec import (
    CacheSpec,
    CrossAttentionSpec,
    EncoderOnlySpec,
    FullAttentionSpec,
    RecurrentSpec,
    SlidingWindowSpec,
)

MANAGERS: dict[type[CacheSpec], type[CacheManager]] = {
    FullAttentionSpec: FullAttentionManager,
    SlidingWindowSpec: SlidingWindowManager,
    CrossAttentionSpec: CrossAttentionManager,
    RecurrentSpec: RecurrentManager,
    EncoderOnlySpec: EncoderOnlyManager,
}
