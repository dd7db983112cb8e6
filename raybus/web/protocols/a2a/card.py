"""Builds the agent card, which is public and so describes only the served message types."""

import json
from collections.abc import Sequence

from a2a import types
from a2a.utils.constants import PROTOCOL_VERSION_0_3, PROTOCOL_VERSION_1_0, TransportProtocol

from raybus.actors.messages import Message
from raybus.web.openapi import build_message_schema
from raybus.web.protocols.message_mapping import find_text_field, get_description

TEXT_MEDIA_TYPE, JSON_MEDIA_TYPE = "text/plain", "application/json"


def _build_skill(message_type: type[Message]) -> types.AgentSkill:
    schema = json.dumps(build_message_schema(message_type), ensure_ascii=False)
    return types.AgentSkill(
        id=message_type.__topic__,
        name=message_type.__name__,
        # A skill has no field for the schema of its input.
        description=f"{get_description(message_type)}\n\nThe JSON Schema of a data part: {schema}",
        tags=[message_type.__topic__],
        input_modes=[TEXT_MEDIA_TYPE, JSON_MEDIA_TYPE] if find_text_field(message_type) else [JSON_MEDIA_TYPE],
    )


def build_card(message_types: Sequence[type[Message]], url: str, *, requires_credentials: bool) -> types.AgentCard:
    """Return the card of an agent at `url` that has one skill for each of `message_types`."""
    card = types.AgentCard(
        name=", ".join(message_type.__name__ for message_type in message_types),
        description="\n\n".join(map(get_description, message_types)),
        version="1",
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding=TransportProtocol.JSONRPC.value, protocol_version=version)
            for version in (PROTOCOL_VERSION_1_0, PROTOCOL_VERSION_0_3)
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=[TEXT_MEDIA_TYPE, JSON_MEDIA_TYPE],
        default_output_modes=[TEXT_MEDIA_TYPE, JSON_MEDIA_TYPE],
        skills=map(_build_skill, message_types),
    )
    if requires_credentials:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.append(types.SecurityRequirement(schemes={"bearer": types.StringList()}))
    return card
