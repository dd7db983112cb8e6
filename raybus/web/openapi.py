"""Serves the JSON Schemas of the app's message types, and the OpenAPI document with one operation per topic."""

from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from raybus.actors.messages import Message
from raybus.actors.protocol.wire import IfBusy
from raybus.actors.validation import MAX_KEY_LENGTH, MAX_PRIORITY
from raybus.reports.schemas import RunResultView
from raybus.web import jsonrpc
from raybus.web.backend import MAX_WAIT_SECONDS
from raybus.web.callers import get_caller
from raybus.web.responses import SCHEMA_REF_PREFIX, ErrorBody, JsonResponse, describe_error_responses
from raybus.web.routes import Accepted
from raybus.web.run_views import OwnRunResult

_MESSAGE_SCHEMA_PREFIX = "message."
"""Prevents collisions between the schema names of the app's types and those of the gateway."""
_OBJECT_SCHEMA = {"type": "object"}
_KEY_SCHEMA = {"type": "string", "minLength": 1, "maxLength": MAX_KEY_LENGTH}
_IF_BUSY_SCHEMA = {"type": "string", "enum": list(get_args(IfBusy)), "default": "queue"}
_PRIORITY_SCHEMA = {"type": "integer", "minimum": -MAX_PRIORITY, "maximum": MAX_PRIORITY, "default": 0}

router = APIRouter(responses=describe_error_responses(401, 403, 503))


class _LenientSchemaGenerator(GenerateJsonSchema):
    """Emits the empty schema, which accepts any value, for a type that JSON Schema cannot describe."""

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        return {}


def _describe_json_body(schema: object, description: str) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _build_path_item(
    *, operation_id: str, summary: str, body_schema: object, default_wait_seconds: int, responses: dict[Any, Any]
) -> dict[str, Any]:
    """Return the path item of a POST operation that accepts `SubmitOptions`."""
    wait_schema = {"type": "number", "minimum": 0, "maximum": MAX_WAIT_SECONDS, "default": default_wait_seconds}
    parameters = [
        ("wait", "query", wait_schema, "Seconds to wait for the run to end."),
        ("session", "query", _KEY_SCHEMA, "The session, which scopes agent state and message order."),
        ("tenant", "query", _KEY_SCHEMA, "The tenant, which has its own share of capacity, usage and budget."),
        ("priority", "query", _PRIORITY_SCHEMA, "Higher priorities run first."),
        ("if_busy", "query", _IF_BUSY_SCHEMA, "What to do if the session has open runs."),
        ("Idempotency-Key", "header", _KEY_SCHEMA, "The run id. Repeating a key returns the existing run."),
    ]
    operation = {
        "operationId": operation_id,
        "summary": summary,
        "parameters": [
            {"name": name, "in": location, "schema": schema, "description": description}
            for name, location, schema, description in parameters
        ],
        "requestBody": {"required": True, **_describe_json_body(body_schema, summary)},
        "responses": responses | describe_error_responses(401, 403, 413, 422, 503),
    }
    return {"post": operation}


def _build_publish_path_item(topic: str, body_schema: object) -> dict[str, Any]:
    result_schema = {"anyOf": [{"$ref": SCHEMA_REF_PREFIX + view.__name__} for view in (RunResultView, OwnRunResult)]}
    responses: dict[Any, Any] = {
        "200": _describe_json_body(result_schema, "The run has ended. Check `status`, which may be `failed`."),
        "202": _describe_json_body({"$ref": SCHEMA_REF_PREFIX + Accepted.__name__}, "The run is durable."),
    }
    return _build_path_item(
        operation_id=f"publish_{topic}",
        summary=f"Publish {topic}",
        body_schema=body_schema,
        default_wait_seconds=0,
        responses=responses | describe_error_responses(409, 429),
    )


def _allow_batch(schema: object) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _build_rpc_path_item(topics: list[str]) -> dict[str, Any]:
    common_properties = {"jsonrpc": {"const": "2.0"}, "id": {"type": ["string", "number", "null"]}}
    call_schema = _OBJECT_SCHEMA | {
        "properties": common_properties | {"method": {"type": "string", "examples": topics}, "params": _OBJECT_SCHEMA},
        "required": ["jsonrpc", "method"],
    }
    response_schema = _OBJECT_SCHEMA | {
        "properties": common_properties | {"result": {}, "error": _OBJECT_SCHEMA},
        "required": ["jsonrpc", "id"],
    }
    return _build_path_item(
        operation_id="rpc",
        summary="Call a topic by JSON-RPC 2.0",
        body_schema=_allow_batch(call_schema),
        default_wait_seconds=jsonrpc.DEFAULT_WAIT_SECONDS,
        responses={
            "200": _describe_json_body(_allow_batch(response_schema), "Results and errors."),
            "204": {"description": "The request contained only notifications."},
            "400": _describe_json_body(response_schema, "The body is not valid JSON."),
        },
    )


def build_message_schema(message_type: type[Message] | None) -> dict[str, Any]:
    """Return the JSON Schema of `message_type`, or that of any object for `None`."""
    if message_type is None:
        return _OBJECT_SCHEMA
    return message_type.model_json_schema(by_alias=False, schema_generator=_LenientSchemaGenerator)


@router.get("/topics", response_model=dict[str, dict[str, Any]], responses=describe_error_responses(422))
async def list_topics(request: Request, publishable: bool = False) -> Response:
    """List the app's topics, each with the JSON Schema of its message. `publishable` omits those of mere answers."""
    topic_types = await get_caller(request).get_topic_types(publishable=publishable)
    return JsonResponse({topic: build_message_schema(message_type) for topic, message_type in topic_types.items()})


@router.get("/openapi.json", include_in_schema=False)
async def get_openapi_document(request: Request) -> Response:
    """Get the OpenAPI document of the caller's operations and current topics."""
    caller = get_caller(request)
    plan, topic_types = await caller.backend.system.get_plan(), await caller.get_topic_types(publishable=False)
    servers = [{"url": request.scope.get("root_path") or "/"}]
    document = get_openapi(title=plan.app, version="1", routes=request.app.routes, servers=servers)
    message_refs, message_schemas = models_json_schema(
        [(message_type, "validation") for message_type in dict.fromkeys(topic_types.values()) if message_type],
        by_alias=False,
        ref_template=SCHEMA_REF_PREFIX + _MESSAGE_SCHEMA_PREFIX + "{model}",
        schema_generator=_LenientSchemaGenerator,
    )
    schemas = document["components"]["schemas"]
    schemas |= {_MESSAGE_SCHEMA_PREFIX + name: schema for name, schema in message_schemas.get("$defs", {}).items()}
    schemas[ErrorBody.__name__] = TypeAdapter(ErrorBody).json_schema()
    body_schemas = {
        topic: message_refs[message_type, "validation"] if message_type else _OBJECT_SCHEMA
        for topic, message_type in (await caller.get_topic_types(publishable=True)).items()
    }
    paths = {f"/topics/{topic}": _build_publish_path_item(topic, schema) for topic, schema in body_schemas.items()}
    document["paths"] = paths | {"/rpc": _build_rpc_path_item(list(body_schemas))} | document["paths"]
    if request.app.state.has_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return JsonResponse(document)
