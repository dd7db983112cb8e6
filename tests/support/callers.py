"""The principals of the gateway's tests, and an in-process HTTP client for each."""

import httpx

from raybus.web import Principal
from tests.apps.concierge import Inquiry

OPERATOR_TOKEN = "operator-token"
PRINCIPALS = {
    "alice": Principal("alice", topics=[Inquiry]),
    "bob": Principal("bob", tenant="acme", topics=[Inquiry]),
    "carol": Principal("carol", role="approver", topics=[Inquiry]),
    "dave": Principal("dave", role="operator"),
}


async def authenticate(request):
    return PRINCIPALS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def create_client(asgi_app, token=None):
    """Return a client that sends `token`, which is a key of `PRINCIPALS` or `OPERATOR_TOKEN`."""
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(asgi_app), base_url="http://127.0.0.1", headers=headers)
