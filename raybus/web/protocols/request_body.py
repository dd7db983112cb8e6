"""Passes a body that the gateway has read within its size limit on to a protocol's SDK."""

from starlette.types import Message, Receive


def replay_body(body: bytes, receive: Receive) -> Receive:
    """Return a function that receives `body`, and then the later messages of `receive`."""
    pending_messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_message() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    return receive_message
