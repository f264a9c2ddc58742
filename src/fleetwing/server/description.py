"""Describes request bodies in `/openapi.json`. FastAPI cannot, since the routes parse them by themselves."""

from typing import Any

from fleetwing.protocols.openai.sections import Section


def takes(*bodies: type[Section]) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes any one of these."""
    schemas = [body.model_json_schema() for body in bodies]
    schemas = [_inline(schema, schema.pop("$defs", {})) for schema in schemas]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inline(node: Any, definitions: dict[str, Any]) -> Any:
    """Pydantic's references start at the schema's root, but a reader's would start at the document's."""
    if isinstance(node, list):
        return [_inline(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(definitions[node["$ref"].removeprefix("#/$defs/")], definitions)
    return {key: _inline(value, definitions) for key, value in node.items()}
