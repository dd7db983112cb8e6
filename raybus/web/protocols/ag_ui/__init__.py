"""The AG-UI protocol: a thread is a session, and a request to a person is an interrupt. Requires the `ag-ui` extra."""

from raybus.web.protocols.ag_ui.server import AgUiServer

__all__ = ["AgUiServer"]
