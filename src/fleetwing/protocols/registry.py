"""The protocols that the server speaks. Each entry gets a route, and its body a place in `/openapi.json`.

An API's routes that generate nothing, such as its list of models, go in `server/routes.py`.
"""

from fleetwing.protocols.common.protocol import ApiProtocol
from fleetwing.protocols.openai.chat import ChatProtocol
from fleetwing.protocols.openai.completions import CompletionProtocol

PROTOCOLS: dict[str, type[ApiProtocol]] = {
    "/v1/chat/completions": ChatProtocol,
    "/v1/completions": CompletionProtocol,
}


def protocol_at(path: str) -> type[ApiProtocol]:
    """The protocol whose keys and error bodies apply to a path. The server's own routes use OpenAI's."""
    return PROTOCOLS.get(path, ChatProtocol)
