"""Renders an app's wiring as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raybus.actors.protocol.plan import AgentPlan, Plan
from raybus.actors.topics import is_topic, matches_pattern


class Subgraph(NamedTuple):
    """A supervisor in the flowchart. Each child is a nested subgraph or an agent's name."""

    label: str
    children: Sequence["Subgraph | str"]


def render_mermaid(plan: Plan, root_children: Sequence[Subgraph | str] | None = None) -> str:
    """Render agents as rectangles, humans as hexagons and topics as rounded nodes, with dotted edges to observers.

    `root_children` are the root supervisor's children. If it is `None`, no supervisor is rendered.
    """
    builder = _FlowchartBuilder(plan)
    if root_children is None:
        root_children = [agent.name for agent in plan.agents]
    lines = list(builder.render_children(root_children))
    edges = dict.fromkeys(builder.render_edges())
    lines += [f"{node_id}([{quote_label(topic)}])" for topic, node_id in builder.topic_node_ids.items()]
    if plan.outputs:
        lines.append('caller(("caller"))')
    return "\n".join(["flowchart LR", *(f"    {line}" for line in (*lines, *edges))])


def quote_label(text: str) -> str:
    """Quote `text`, with entity codes for every character that Mermaid could parse as syntax, HTML or Markdown."""
    return '"' + re.sub(r"[^\w .,-]|(?<![^\W_])_|^-", lambda match: f"#{ord(match[0])};", text) + '"'


class _FlowchartBuilder:
    """Assigns numbered node ids, so that user-chosen names appear only inside labels."""

    def __init__(self, plan: Plan) -> None:
        self.topic_node_ids: dict[str, str] = {}
        self._plan = plan
        self._agent_nodes: dict[str, tuple[str, AgentPlan]] = {
            agent.name: (f"a{index}", agent) for index, agent in enumerate(plan.agents)
        }
        self._subgraph_count = 0
        for agent in plan.agents:
            for handler in agent.handlers:
                patterns = (pattern for handler_input in handler.inputs for pattern in handler_input.patterns)
                for topic in (*filter(is_topic, patterns), *handler.emits):
                    self._register_topic(topic)

    def render_children(self, children: Sequence[Subgraph | str]) -> Iterator[str]:
        for child in children:
            if isinstance(child, str):
                node_id, agent = self._agent_nodes[child]
                yield node_id + ("{{" + quote_label(child) + "}}" if agent.human else f"[{quote_label(child)}]")
            else:
                self._subgraph_count += 1
                yield f"subgraph s{self._subgraph_count} [{quote_label(child.label)}]"
                yield from (f"    {line}" for line in self.render_children(child.children))
                yield "end"

    def render_edges(self) -> Iterator[str]:
        for node_id, agent in self._agent_nodes.values():
            for handler in agent.handlers:
                arrow = "-.->" if handler.observe else "-->"
                for handler_input in handler.inputs:
                    for source_id in self._resolve_sources(handler_input.patterns):
                        yield f"{source_id} {arrow} {node_id}"
                yield from (f"{node_id} --> {self._register_topic(topic)}" for topic in handler.emits)
        yield from (f"{source_id} --> caller" for source_id in self._resolve_sources(self._plan.outputs))

    def _resolve_sources(self, patterns: Sequence[str]) -> Iterator[str]:
        """Yield the node ids of the registered topics that match. A pattern without a match gets its own node."""
        for pattern in patterns:
            topics = () if is_topic(pattern) else filter(is_topic, self.topic_node_ids)
            yield from map(
                self._register_topic, [topic for topic in topics if matches_pattern(pattern, topic)] or [pattern]
            )

    def _register_topic(self, topic: str) -> str:
        """Return the node id of `topic`, assigning one on first use."""
        return self.topic_node_ids.setdefault(topic, f"t{len(self.topic_node_ids)}")
