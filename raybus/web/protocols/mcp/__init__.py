"""Serves message types as the tools of an MCP server, with long runs as tasks."""

from raybus.web.protocols.mcp.server import McpServer

__all__ = ["McpServer"]
