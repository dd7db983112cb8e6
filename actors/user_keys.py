"""The stored session names, run ids and tenants of the gateway's users. Journals depend on this format."""

import re
from urllib.parse import unquote

from raybus.actors.errors import InvalidArgument
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX
from raybus.actors.validation import MAX_KEY_LENGTH, require_key

MAX_USER_NAME_LENGTH = 256
USER_KEY_PREFIX = "@user:"
ANONYMOUS_TENANT_PREFIX = f"{USER_KEY_PREFIX}:"
"""Starts the tenant of an erased user. No user's tenant has it, since a colon in a name is percent-encoded."""
_USER_SESSION_PATTERN = re.compile(f"(?:{ANONYMOUS_SESSION_PREFIX})?{USER_KEY_PREFIX}([^:]+):")


def require_user_name(label: str, name: object) -> str:
    """Return `name` if it is valid as the name of a user."""
    if len(name := require_key(label, name)) > MAX_USER_NAME_LENGTH:
        raise InvalidArgument(f"{label} must have 1 to {MAX_USER_NAME_LENGTH} characters, not {len(name):,}.")
    return name


def format_user_prefix(user: str) -> str:
    """Return the prefix of the run ids and the named sessions of `user`. No user's prefix starts with another's."""
    return f"{USER_KEY_PREFIX}{require_user_name('user', user).replace('%', '%25').replace(':', '%3A')}:"


def format_user_tenant(user: str) -> str:
    """Return the tenant of a `user` who belongs to none."""
    return format_user_prefix(user).removesuffix(":")


def find_user_tenant(stored_session: str) -> str | None:
    """Return the default tenant of the user who owns `stored_session`, or `None` if no user does."""
    match = _USER_SESSION_PATTERN.match(stored_session)
    return None if match is None else USER_KEY_PREFIX + match[1]


def add_user_prefix(prefix: str, label: str, key: str) -> str:
    """Return `prefix + key`, with room for `ANONYMOUS_SESSION_PREFIX`. `label` names `key` in an error."""
    max_length = MAX_KEY_LENGTH - len(ANONYMOUS_SESSION_PREFIX) - len(prefix)
    if len(require_key(label, key)) > max_length:
        raise InvalidArgument(f"{label} must have 1 to {max_length:,} characters, not {len(key):,}.")
    return prefix + key


def format_user_session(user: str, session: str) -> str:
    """Return the stored name of the session that `user` calls `session`."""
    prefix = format_user_prefix(user)
    if require_key("session", session).startswith(ANONYMOUS_SESSION_PREFIX):
        return ANONYMOUS_SESSION_PREFIX + add_user_prefix(
            prefix, "The run id in session", session.removeprefix(ANONYMOUS_SESSION_PREFIX)
        )
    return add_user_prefix(prefix, "session", session)


def parse_user_session(stored_session: str) -> tuple[str, str] | None:
    """Return the arguments of `format_user_session` for `stored_session`, or `None` if it belongs to no user."""
    if (match := _USER_SESSION_PATTERN.match(stored_session)) is None:
        return None
    is_anonymous = stored_session.startswith(ANONYMOUS_SESSION_PREFIX)
    return unquote(match[1]), ANONYMOUS_SESSION_PREFIX * is_anonymous + stored_session[match.end() :]
