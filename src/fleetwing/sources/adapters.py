"""LoRA adapters, read into one form whatever wrote them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LoRAFactors(NamedTuple):
    """Adds `x @ down.T @ up.T` to a linear layer's output. `up` is already scaled."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    layers: dict[
        str, LoRAFactors
    ]  # by the layer's path in the checkpoint, such as "model.layers.0.mlp.up_proj"
    digest: bytes  # of the content, so that cached blocks follow the weights and not a name
