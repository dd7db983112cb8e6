"""`Principal`, the identity and the role that an `authenticate` function gives a request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from raybus.actors.errors import InvalidArgument, RaybusError
from raybus.actors.messages import Message
from raybus.actors.user_keys import USER_KEY_PREFIX, require_user_name
from raybus.actors.validation import require_choice, require_optional_key
from raybus.client.validation import resolve_pattern

Role = Literal["user", "approver", "operator"]


class Forbidden(RaybusError):
    """The caller's role or topics do not permit the operation."""


@dataclass(frozen=True, init=False)
class Principal:
    """An authenticated caller of the gateway.

    Args:
        name: Identifies the caller, and scopes their sessions and run ids. It must be unique and permanent.
        role: A `user` publishes on `topics`, and reads the outputs and chunks of their own runs. An `approver` also
            lists and answers human requests. An `operator` is unrestricted.
        tenant: The tenant of the caller's runs. For a user or an approver, the default is `@user:NAME`, a tenant
            of their own. `tenant` must not have that prefix.
        topics: The message classes, topics or topic patterns on which a user or an approver may publish.
    """

    name: str
    role: Role
    tenant: str | None
    topics: tuple[str, ...]

    def __init__(
        self,
        name: str,
        role: Role = "user",
        tenant: str | None = None,
        topics: str | type[Message] | Iterable[str | type[Message]] = (),
    ) -> None:
        require_choice("role", role, get_args(Role))
        if (tenant := require_optional_key("tenant", tenant)) and tenant.startswith(USER_KEY_PREFIX):
            raise InvalidArgument(
                f"tenant must not start with {USER_KEY_PREFIX!r}, which is reserved for users without a tenant, "
                f"got {tenant!r:.80}."
            )
        vars(self).update(
            name=require_user_name("name", name),
            role=role,
            tenant=tenant,
            topics=tuple(map(resolve_pattern, [topics] if isinstance(topics, str | type) else topics)),
        )
