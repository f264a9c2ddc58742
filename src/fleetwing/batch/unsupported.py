"""Flags of Edge-LLM's tool that ask for a feature that Fleetwing lacks.

They are refused by name unless their value asks for nothing. To support one, delete its row here and give
the command that flag.
"""

from typing import Any

from fleetwing.errors import RequestError
from fleetwing.openai_api.unsupported import Unsupported as Unsupported

# A neutral value is that tool's default, and a flag with none is a switch.
FLAGS = {
    "--multimodalEngineDir": Unsupported("images", ("",)),
    "--eagle": Unsupported("speculative decoding"),
    "--eagleDraftTopK": Unsupported("speculative decoding", (10,)),
    "--eagleDraftStep": Unsupported("speculative decoding", (6,)),
    "--eagleVerifyTreeSize": Unsupported("speculative decoding", (60,)),
    "--specDecode": Unsupported("speculative decoding"),
    "--specDraftTopK": Unsupported("speculative decoding", (10,)),
    "--specDraftStep": Unsupported("speculative decoding", (6,)),
    "--specVerifyTreeSize": Unsupported("speculative decoding", (60,)),
    "--draftCheckpointDir": Unsupported("speculative decoding", ("",)),
}


def refuse_unless_neutral(name: str, value: Any, row: Unsupported) -> None:
    if not row.allows(value):
        raise RequestError(f"{name}: {row.problem}")
