"""The settings of speculation."""

from dataclasses import dataclass
from pathlib import Path

from fleetwing.errors import ConfigError
from fleetwing.speculation.tree import Shape

# Edge-LLM's default for each, and our limit. A tree's size counts its root.
TREE_SETTINGS = {"draft_top_k": (10, 64), "draft_steps": (6, 64), "draft_tree_size": (60, 512)}


@dataclass(frozen=True)
class SpeculationOptions:
    speculation: str = "auto"
    draft_model: str | Path | None = None
    draft_top_k: int | None = None
    draft_steps: int | None = None
    draft_tree_size: int | None = None

    def __post_init__(self) -> None:
        for name, (_, most) in TREE_SETTINGS.items():
            if (value := getattr(self, name)) is None:
                continue
            if value > most:
                raise ConfigError(f"{name} must be at most {most}, not {value}")
            if self.speculation == "off":
                raise ConfigError(f"speculation is off, so {name} would change nothing")
        if self.speculation in ("off", "lookup") and self.draft_model is not None:
            raise ConfigError(f"speculation is {self.speculation!r}, which uses no draft_model")
        if self.speculation == "draft" and self.draft_model is None:
            raise ConfigError("speculation is 'draft', which needs a draft_model")

    @property
    def shape(self) -> Shape | None:
        """None leaves it to the engine."""
        if all(getattr(self, name) is None for name in TREE_SETTINGS):
            return None
        children, levels, size = (getattr(self, name) or usual for name, (usual, _) in TREE_SETTINGS.items())
        return Shape(children, levels, size - 1)
