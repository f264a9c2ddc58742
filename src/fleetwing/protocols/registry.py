"""The protocols that the server speaks. Each entry gets a route, and its body a place in `/openapi.json`.

An API's routes that generate nothing, such as its list of models, go in `server/routes.py`.
"""

from collections.abc import Mapping

from fleetwing.protocols.anthropic.protocol import MessagesProtocol
from fleetwing.protocols.common.protocol import ApiProtocol
from fleetwing.protocols.llama_cpp import InfillProtocol
from fleetwing.protocols.ollama.embed import OllamaEmbedBody, OllamaEmbeddingsBody
from fleetwing.protocols.ollama.protocol import OllamaChatProtocol, OllamaGenerateProtocol
from fleetwing.protocols.openai.chat import ChatProtocol
from fleetwing.protocols.openai.completions import CompletionProtocol
from fleetwing.protocols.pooling import EmbeddingBody, PoolingBody, RerankBody
from fleetwing.protocols.responses.protocol import ResponsesProtocol

PROTOCOLS: dict[str, type[ApiProtocol]] = {
    "/v1/chat/completions": ChatProtocol,
    "/v1/completions": CompletionProtocol,
    "/v1/responses": ResponsesProtocol,
    "/v1/messages": MessagesProtocol,
    "/api/chat": OllamaChatProtocol,
    "/api/generate": OllamaGenerateProtocol,
    "/infill": InfillProtocol,
}
POOLING_BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    # Cohere's clients put a version after a bare address, and others only the last word.
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    "/api/embed": OllamaEmbedBody,
    "/api/embeddings": OllamaEmbeddingsBody,
}


def protocol_at(path: str, headers: Mapping[str, str]) -> type[ApiProtocol]:
    """The protocol whose keys and error bodies apply to a request. The server's own routes use OpenAI's."""
    if path in PROTOCOLS:
        return PROTOCOLS[path]
    if path.startswith("/v1/messages/") or "anthropic-version" in headers:
        return MessagesProtocol
    return OllamaChatProtocol if "/api/" in path[:8] else ChatProtocol
