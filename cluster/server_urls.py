"""Parses and redacts the URLs of Redis and NATS servers, which may contain passwords."""

import importlib.util
import re
import ssl
from dataclasses import dataclass
from typing import Literal
from urllib.parse import parse_qsl

from raybus.actors.errors import RaybusError
from raybus.actors.text import format_install_hint

ServerKind = Literal["redis", "nats"]

_KIND_BY_SCHEME: dict[str, ServerKind] = {"redis": "redis", "rediss": "redis", "nats": "nats", "tls": "nats"}
_TLS_SCHEMES = ("rediss", "tls")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTION_VALUES: dict[ServerKind, dict[str, tuple[str, ...]]] = {
    "redis": {"durable": ("true", "false")},
    "nats": {"replicas": ("1", "2", "3", "4", "5")},
}
_HOST = r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?"
_URL_PATTERN = re.compile(
    rf"(?P<scheme>\w+)://(?:(?P<credentials>[^/?#\s]*)@)?(?P<hosts>{_HOST}(?:,(?:(?P=scheme)://)?{_HOST})*)"
    r"(?P<path>/\d*)?(?:\?(?P<query>[^@#]*))?"
)
_MAX_PORT = 65_535


class ServerConfigurationError(RaybusError):
    """The URL, the credentials, the server's settings or the installation is wrong, so a retry cannot succeed."""


@dataclass(frozen=True, repr=False, kw_only=True)
class ServerUrl:
    """The parts of a valid URL. Create one with `parse_server_url`."""

    location: str
    """The redacted URL, for messages."""
    scheme: str
    credentials: str
    """The percent-encoded `user:password`, or an empty string."""
    hosts: list[str]
    """Each server's `host` or `host:port`. Only a NATS URL has several."""
    path: str
    options: dict[str, str]

    @property
    def tls_options(self) -> dict[str, str]:
        return {name: value for name, value in self.options.items() if name in _TLS_OPTIONS}

    def build_tls_context(self) -> ssl.SSLContext | None:
        """Return `None` for a scheme without TLS. Raise `ServerConfigurationError` if a file cannot be read."""
        if self.scheme not in _TLS_SCHEMES:
            return None
        options = self.tls_options
        try:
            context = ssl.create_default_context(cafile=options.get("ssl_ca_certs"))
            if "ssl_certfile" in options:
                context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
        except OSError as error:
            raise ServerConfigurationError(
                f"The TLS files of {self.location} cannot be read ({error}). Put them on every node: {options}"
            ) from None
        return context


def redact_url(url: str) -> str:
    """Return `url` without its user, password and options. Only the scheme of a malformed URL is safe to show."""
    if url_match := _URL_PATTERN.fullmatch(url):
        return f"{url_match['scheme']}://{url_match['hosts']}{url_match['path'] or ''}"
    return re.sub(r"(?s)^(\w+://)?.*", r"\1...", url, count=1)


def get_server_kind(url: str) -> ServerKind:
    """Return the kind of server that `url` refers to. Raises the errors of `parse_server_url`."""
    return _KIND_BY_SCHEME[parse_server_url(url).scheme]


def parse_server_url(url: str) -> ServerUrl:
    """Raise `ServerConfigurationError` if `url` is invalid or its client library is not installed."""
    location, scheme = redact_url(url), url.partition("://")[0]
    kind = _KIND_BY_SCHEME.get(scheme)
    if kind is None:
        raise ServerConfigurationError(
            f"The URL {location} has an unknown scheme. Use redis:// or nats://, or for TLS rediss:// or tls://."
        )
    url_match = _URL_PATTERN.fullmatch(url)
    if not url_match or (kind == "redis" and "," in url_match["hosts"]):
        raise ServerConfigurationError(
            f"The URL {location} is malformed. Write it as {kind}://user:password@host:port"
            f"{',host:port' if kind == 'nats' else ''}, with any of / ? # @ % in the password percent-encoded."
        )
    if any(int(port) > _MAX_PORT for port in re.findall(r":(\d+)(?:,|$)", url_match["hosts"])):
        raise ServerConfigurationError(f"The URL {location} is malformed. Expected a port up to {_MAX_PORT}.")
    if importlib.util.find_spec(kind) is None:
        raise ServerConfigurationError(f"{location} needs the {kind} extra. {format_install_hint(kind)}")
    server_url = ServerUrl(
        location=location,
        scheme=scheme,
        credentials=url_match["credentials"] or "",
        hosts=url_match["hosts"].replace(f"{scheme}://", "").split(","),
        path=url_match["path"] or "",
        options=dict(parse_qsl(url_match["query"] or "")),
    )
    _check_options(server_url, _OPTION_VALUES[kind])
    return server_url


def _check_options(url: ServerUrl, values_by_option: dict[str, tuple[str, ...]]) -> None:
    option_names = (*_TLS_OPTIONS, *values_by_option)
    if url.options.keys() - set(option_names):
        raise ServerConfigurationError(
            f"The URL {url.location} has an unknown option; expected {', '.join(option_names)}."
        )
    if url.tls_options and url.scheme not in _TLS_SCHEMES:
        raise ServerConfigurationError(f"The URL {url.location} has TLS options, so start it with rediss:// or tls://.")
    for name, values in values_by_option.items():
        if url.options.get(name, values[0]) not in values:
            raise ServerConfigurationError(
                f"The URL {url.location} has an invalid value for {name}; expected one of {', '.join(values)}."
            )
