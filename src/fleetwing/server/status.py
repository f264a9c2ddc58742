"""`/v1/models`, `/health` and `/metrics`."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fleetwing.protocols.openai.responses import Json
from fleetwing.server.errors import HttpError, json_response
from fleetwing.server.service import Service


def add_status_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(
            {"object": "list", "data": [model_card(service, n) for n in service.model_names]}
        )

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        service.check_model(name)
        return json_response(model_card(service, name or service.name))

    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        if outage := service.runtime.outage():  # Requests are still taken, and wait for its end.
            raise HttpError(503, outage, code="cloud_lost")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "fleetwing",
        "parent": None if name == service.name else service.name,
        "max_model_len": service.runtime.engine.max_model_len,
        "input_modalities": ["text", "image"] if service.runtime.prompter.takes_images else ["text"],
    }
