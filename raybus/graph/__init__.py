"""Graphs of nodes, which compile to agents."""

from raybus.graph.builder import Graph
from raybus.graph.nodes import END

__all__ = ["END", "Graph"]
