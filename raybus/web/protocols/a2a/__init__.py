"""The A2A protocol: a run is a task, and a session is a context. Requires the `a2a` extra."""

from raybus.web.protocols.a2a.server import A2aServer

__all__ = ["A2aServer"]
