"""Socket configuration: port selection, TLS, and distinguishing a network partition from a stopped peer.

The kernel of a stopped process still acknowledges packets, even with a zero receive window, so only an unresponsive
kernel indicates a partition. Keepalive detects that on an idle connection, and `is_peer_unreachable` on a busy one.
`TCP_USER_TIMEOUT` is unsuitable, because it also closes a connection whose window stays at zero. Ray supports multiple
hosts only on Linux, so other systems need no detection.
"""

import contextlib
import errno
import os
import random
import re
import socket
import ssl
import struct
import sys

_UNREACHABLE_AFTER_MS = 4500
_TCP_RTO_MAX_MS = 44
"""The number of Linux's socket option `TCP_RTO_MAX_MS`, which the `socket` module lacks."""
# From struct tcp_info: retransmits, probes, last_data_recv and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB48xII")
_TLS_FILE_VARIABLES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")


def create_server_socket(host: str) -> socket.socket:
    """Listen on a free port of `host`, within `RAYBUS_PORTS` if that is set. Raises `OSError` if none is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = _parse_port_range()
    for port in random.SystemRandom().sample(ports, len(ports)):
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"No port from {ports[0]} to {ports[-1]} is free. Widen RAYBUS_PORTS.")


def _parse_port_range() -> range:
    """Return the ports in `RAYBUS_PORTS`, or only port 0, for which the kernel selects a port."""
    text = os.environ.get("RAYBUS_PORTS", "").strip()
    if not text:
        return range(1)
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise ValueError(f"RAYBUS_PORTS is {text!r}. Expected a range within 1-65535, such as 20000-20100.")
    return range(int(match[1]), int(match[2]) + 1)


def create_tls_context(*, is_client: bool) -> ssl.SSLContext | None:
    """Return a mutual TLS context with Ray's certificates, or `None` unless `RAY_USE_TLS` is enabled.

    Raises `ValueError` if a certificate or key file is missing.
    """
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    if invalid_variables := [name for name in _TLS_FILE_VARIABLES if not os.path.isfile(os.environ.get(name, ""))]:
        raise ValueError(f"RAY_USE_TLS is enabled, so {' and '.join(invalid_variables)} must name a PEM file.")
    certificate_path, key_path, ca_path = (os.environ[name] for name in _TLS_FILE_VARIABLES)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if is_client else ssl.PROTOCOL_TLS_SERVER)
    # Ray's certificates may list IP addresses as DNS names, which OpenSSL does not match. The certificate authority
    # proves that the peer belongs to this cluster, and the handshake's secret that it belongs to this app.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate_path, key_path)
    context.load_verify_locations(ca_path)
    return context


def configure_socket(sock: socket.socket) -> None:
    """Disable Nagle's algorithm on `sock`, and on Linux enable keepalive with a detection time of about 5 seconds."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        # Before Linux 6.15, zero-window probes back off to two minutes, which delays the detection of a partition.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000)


def is_peer_unreachable(sock: socket.socket) -> bool:
    """Return whether the peer's kernel has not acknowledged repeated packets for `_UNREACHABLE_AFTER_MS`."""
    if sys.platform != "linux":
        return False
    tcp_info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmit_count, probe_count, ms_since_data, ms_since_ack = _TCP_INFO.unpack(tcp_info)
    return bool(max(retransmit_count, probe_count) >= 2 and min(ms_since_data, ms_since_ack) >= _UNREACHABLE_AFTER_MS)
