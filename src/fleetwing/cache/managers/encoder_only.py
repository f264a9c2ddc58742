"""The manager of a model whose tokens also attend to later ones."""

from fleetwing.cache.managers.full import FullAttentionManager


class EncoderOnlyManager(FullAttentionManager):
    """Lends a sequence blocks for the one step that computes it."""

    is_bounded_by_window = False
    keeps_prefixes = False
