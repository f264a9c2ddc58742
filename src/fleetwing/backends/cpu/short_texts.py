"""The path of a small embedder's shortest texts, which int8 would serve worst.

Mean pooling averages away most of each token's rounding noise, but a search query has few tokens to average.
On MiniLM its error is up to four times a passage's, and the cosine falls to 0.998. So such texts run on a
16-bit copy of the layers. The choice depends on a text's length alone, so its bits are those of any batch.
"""

from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.backends.step import BODY, Step
from fleetwing.ir.program import Graph

SHORT = "short"  # the name of their pass, and of their packed weights
MOST_TOKENS = 10
_MOST_WEIGHTS = 1 << 27  # in the layers, which allows BERT-base. A copy of more would cost too much memory.


def layout_for_short_texts(layout: WeightLayout, graph: Graph) -> WeightLayout | None:
    """The second copy of the graph's layers, if its model gets one. The embedding is borrowed."""
    model, pooling = layout.model, layout.model.program.pooling
    if not (layout.quantization == "int8" and graph.is_encoder_only and pooling):
        return None
    weights = model.checkpoint.size(name for each in model.program.tensors("matrix") for name in each.names)
    if pooling.task != "embed" or pooling.modes == ("cls",) or weights > _MOST_WEIGHTS:
        return None
    tables = [table.names for table in graph.tensors("table")]
    return WeightLayout(model, "f16", layout.instruction_set, [graph], tables)


def by_length(step: Step) -> tuple[dict[str, Step], NDArray[np.intp]]:
    """The step's part for each pass that has one, and where each row lies among those parts' rows."""
    spans = [range(*edges) for edges in pairwise(step.query_offsets)]
    chosen = {
        name: [span if (len(span) <= MOST_TOKENS) == (name == SHORT) else range(0) for span in spans]
        for name in (SHORT, BODY)
    }
    rows = np.fromiter(chain.from_iterable([*chosen[SHORT], *chosen[BODY]]), np.intp)
    return {name: step.take(own) for name, own in chosen.items() if any(own)}, np.argsort(rows)
