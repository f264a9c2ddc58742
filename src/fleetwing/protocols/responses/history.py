"""Stored responses as a later request reads them: a whole conversation, or one output item."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass

from fleetwing.protocols.common.json_text import Json, to_json
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.protocols.common.store import ScopedStore, StoredResponse
from fleetwing.protocols.common.validation import FieldError, JsonObject, Validator
from fleetwing.protocols.responses.items import ItemList, ReferenceItem

RESPONSE_PREFIX = "resp_"
_WHY_GONE = "The server keeps only its latest responses, in memory, and each only for the client that made it"


@dataclass(frozen=True)
class History:
    """The turns before a request, and its own items with every reference replaced."""

    store: ScopedStore | None
    turns: tuple[bytes, ...]
    items: list[JsonObject]

    def all_items(self) -> list[JsonObject]:
        return [*(item for turn in self.turns for item in pickle.loads(turn)), *self.items]

    def save(self, response: Json) -> bool:
        """Returns whether the response was stored."""
        if self.store is None:
            return False
        turn = pickle.dumps([*self.items, *_as_input(response["output"])])
        return self.store.put(response["id"], StoredResponse(to_json(response).encode(), (*self.turns, turn)))


def read_history(store: ScopedStore | None, previous_id: str | None, items: Sequence[JsonObject]) -> History:
    turns: tuple[bytes, ...] = ()
    if previous_id:
        if (previous := store and store.get(previous_id)) is None:
            # Clients know this fault by OpenAI's words and code, and then send the whole conversation.
            message = f"Previous response with id {previous_id[:100]!r} not found. {_WHY_GONE}"
            raise HttpError(400, message, code="previous_response_not_found", param="previous_response_id")
        turns = previous.turns
    outputs: dict[str, dict[str, JsonObject]] = {}  # by response, so that each is parsed once

    def referred(item: ReferenceItem, index: int) -> JsonObject:
        response_id = RESPONSE_PREFIX + item.id.partition("_")[2].partition("_")[0]
        if response_id not in outputs and (stored := store and store.get(response_id)):
            output = json.loads(stored.reply)["output"]
            outputs[response_id] = dict(zip((each["id"] for each in output), _as_input(output), strict=True))
        # Each is given out once, or a short body could ask for one long item thousands of times.
        if (found := outputs.get(response_id, {}).pop(item.id, None)) is None:
            raise FieldError(
                f"input[{index}].id", f"names no stored item, or one for a second time. {_WHY_GONE}"
            )
        return found

    own = [referred(item, at) if isinstance(item, ReferenceItem) else item for at, item in enumerate(items)]
    return History(store, turns, own)


def stored_reply(store: ScopedStore, response_id: str) -> bytes:
    if (stored := store.get(response_id)) is None:
        raise HttpError(404, f"Response with id {response_id[:100]!r} not found. {_WHY_GONE}")
    return stored.reply


def item_id(prefix: str, request_id: str, index: int) -> str:
    """It holds its response's id, by which a reference finds it."""
    return f"{prefix}_{request_id}_{index}"


def _as_input(output: list[Json]) -> list[JsonObject]:
    return list(Validator({}, {}).validate(ItemList, {"items": output}).items)
