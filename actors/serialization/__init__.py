"""JSON serialization. A value loads equal and of the same type, or is rejected when it is encoded."""

from raybus.actors.serialization.codecs import Codec, dump_untyped, get_codec, load_untyped, parse_external_json
from raybus.actors.serialization.fingerprint import compute_fingerprint
from raybus.actors.serialization.state import UnknownFields, dump_state, load_state

__all__ = [
    "Codec",
    "UnknownFields",
    "compute_fingerprint",
    "dump_state",
    "dump_untyped",
    "get_codec",
    "load_state",
    "load_untyped",
    "parse_external_json",
]
