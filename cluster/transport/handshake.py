"""Mutual challenge-response authentication with a shared secret, which is never transmitted.

Each side sends a hello message with a random challenge. The client responds first, and the server responds only after
it has verified the client. Every message has a fixed size, so an unauthenticated peer cannot cause buffering or
decoding.
"""

import hmac
import secrets

from raybus.actors.protocol.wire import PROTOCOL_VERSION
from raybus.cluster.transport.framing import ProtocolError

_MAGIC_PREFIX = b"raybus/"
_MAGIC = b"%s%d" % (_MAGIC_PREFIX, PROTOCOL_VERSION)
_CHALLENGE_BYTES = 32
_DIGEST_BYTES = 32
_HELLO_BYTES = len(_MAGIC) + _CHALLENGE_BYTES


class ProtocolVersionError(ProtocolError):
    """The peer runs a raybus release whose protocol version is `peer_version`, not `PROTOCOL_VERSION`."""

    def __init__(self, peer_version: int) -> None:
        release = " (raybus 0.1.0)" if peer_version == 1 else ""
        super().__init__(
            f"the peer uses protocol version {peer_version}{release}, expected version {PROTOCOL_VERSION}. "
            "Install the same raybus version in the client and in the app"
        )


class Handshake:
    """One side of the handshake, without I/O. Send `hello_message` first, then pass received bytes to `feed`."""

    def __init__(self, secret: bytes, *, is_client: bool) -> None:
        self.hello_message = _MAGIC + secrets.token_bytes(_CHALLENGE_BYTES)
        self._secret = secret
        self._is_client = is_client
        self._received = b""

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        """Return the bytes to send, and the bytes after the peer's digest or `None` until the peer is authenticated.

        Raises `ProtocolError` if the peer has another protocol version or another secret.
        """
        previous_length = len(self._received)
        missing_byte_count = _HELLO_BYTES + _DIGEST_BYTES - previous_length
        self._received += data[:missing_byte_count]
        if not _MAGIC.startswith(magic := self._received[: len(_MAGIC)]):
            if magic.startswith(_MAGIC_PREFIX) and (version := magic.removeprefix(_MAGIC_PREFIX)).isdigit():
                raise ProtocolVersionError(int(version))
            raise ProtocolError(f"the peer does not use the protocol {_MAGIC.decode()}")
        reply = b""
        if self._is_client and previous_length < _HELLO_BYTES <= len(self._received):
            reply = self._compute_digest(for_client=True)
        if len(data) < missing_byte_count:
            return reply, None
        if not hmac.compare_digest(self._received[_HELLO_BYTES:], self._compute_digest(for_client=not self._is_client)):
            raise ProtocolError("the peer failed to authenticate with the secret")
        return reply if self._is_client else self._compute_digest(for_client=False), data[missing_byte_count:]

    def _compute_digest(self, *, for_client: bool) -> bytes:
        peer_hello = self._received[:_HELLO_BYTES]
        challenges = self.hello_message + peer_hello if self._is_client else peer_hello + self.hello_message
        return hmac.digest(self._secret, (b"client" if for_client else b"server") + challenges, "sha256")
