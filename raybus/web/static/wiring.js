// The wiring graph: agents with their rates and backlogs, and the topics between them.

import { isScheduleTopic } from "./api.js";
import { renderCard, renderIconPath } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatRate, truncateText } from "./format.js";
import { layOutGraph } from "./graph_layout.js";
import { readStored, writeStored } from "./state.js";

const WIDE_GRAPH_THRESHOLD_PX = 640;
const ZOOM_STEP = 1.25;
const [MIN_ZOOM, MAX_ZOOM] = [0.2, 3];
const CHARACTER_WIDTH_PX = 6.6;

export const getAgentIconName = (agent) =>
  agent.human ? "human" : agent.handlers.every((handler) => handler.observes) ? "observer" : "agent";

/** Map each `agent.handler` to its node. An agent whose handlers send to each other, as in a graph, gets a node per handler. */
function buildHandlerNodes(appStatus) {
  const getAgentName = (handlerKey) => handlerKey?.split(".")[0];
  const expandedAgentNames = new Set(appStatus.wiring
    .filter(({ source, target }) => source !== target && getAgentName(source) === getAgentName(target))
    .map(({ source }) => getAgentName(source)));
  return new Map(appStatus.agents.flatMap((agent) => {
    const agentNode = { agent, width: 184, height: 54 };
    return agent.handlers.map((handler) =>
      [`${agent.name}.${handler.name}`, expandedAgentNames.has(agent.name) ? { ...agentNode, handler } : agentNode]);
  }));
}

function buildGraph(appStatus) {
  const handlerNodes = buildHandlerNodes(appStatus);
  const [entryNode, systemNode, exitNode] = ["Publish", "System", "Output"].map((label) => ({ label, width: 84, height: 28 }));
  const edges = [];
  const routes = [...appStatus.wiring, ...appStatus.replies.map((route) => ({ ...route, isReply: true }))];
  for (const { source, target, topic, observes, isReply } of routes.filter((route) => !isScheduleTopic(route.topic))) {
    const from = handlerNodes.get(source) ?? (/^(error\.|\$)/.test(topic) ? systemNode : entryNode);
    const to = handlerNodes.get(target) ?? exitNode;
    const kind = observes ? "observer-edge" : isReply ? "reply-edge" : "";
    const existingEdge = edges.find((edge) => edge.from === from && edge.to === to && edge.kind === kind);
    if (existingEdge) existingEdge.topics.add(topic);
    else edges.push({ from, to, kind, topics: new Set([topic]) });
  }
  const isVisible = (node) => node.agent || edges.some((edge) => edge.from === node || edge.to === node);
  return { nodes: [entryNode, systemNode, ...new Set(handlerNodes.values()), exitNode].filter(isVisible), edges };
}

const getNodeRate = ({ agent, handler }, turnRates) => turnRates.getRate(handler ? `${agent.name}.${handler.name}` : agent.name);

function renderNode({ agent, handler, label, x, y, width, height }, turnRates) {
  const outline = h("rect", { width, height, rx: agent ? 10 : 14 });
  const transform = `translate(${x - width / 2} ${y - height / 2})`;
  if (!agent) return h("g.boundary-node", { transform }, outline, h("text", { x: width / 2, y: 18 }, label));
  const rate = getNodeRate({ agent, handler }, turnRates);
  // The handlers of one agent share its mailbox and its replicas, so only the first shows the backlog.
  const [busyCount, queuedCount] = [handler ? 0 : agent.busy, !handler || handler === agent.handlers[0] ? agent.queued : 0];
  const busyText = busyCount > 0 && !(rate && queuedCount) && `${formatCount(busyCount)} busy`;
  const activity = agent.human ? "human" : [rate > 0 && formatRate(rate), busyText].filter(Boolean).join(" · ") || formatRate(0);
  const inputTopics = (handler ? [handler] : agent.handlers).flatMap(({ takes }) => takes).join(", ");
  return h("g.node", { transform, class: (rate || busyCount) > 0 && "active" },
    h("title", `${agent.name} takes ${inputTopics}`), outline,
    renderIconPath(getAgentIconName(agent), { transform: "translate(12 17) scale(.83)" }),
    h("text.name", { x: 42, y: 23 }, truncateText(handler?.name.replace(/^node_/, "") ?? agent.name, agent.replicas > 1 ? 15 : 18)),
    agent.replicas > 1 && h("text.counter", { x: width - 10, y: 23 }, `×${agent.replicas}`),
    h("text.activity", { x: 42, y: 41 }, handler ? truncateText(`${activity} · ${agent.name}`, queuedCount ? 12 : 24) : activity),
    queuedCount > 0 &&
      h("text.counter.backlog", { x: width - 10, y: 41 }, `${formatCount(queuedCount)} ${agent.human ? "open" : "queued"}`));
}

function buildEdgePath({ from, points }) {
  if (!points) return `M${from.x + from.width / 2} ${from.y - 12}c28 -8 28 32 0 24`; // A self-loop.
  const curves = points.slice(1).map(([x, y], index) => {
    const [previousX, previousY] = points[index];
    return `C${previousX} ${(previousY + y) / 2} ${x} ${(previousY + y) / 2} ${x} ${y}`;
  });
  return `M${points[0].join(" ")}${curves.join("")}`;
}

function renderEdge(edge, turnRates) {
  const isActive = turnRates.totalRate > 0 &&
    [edge.from, edge.to].every((node) => !node.agent || node.agent.human || getNodeRate(node, turnRates) > 0);
  const className = edge.kind || (isActive && "active");
  return h("path.edge", { d: buildEdgePath(edge), class: className, "marker-end": "url(#arrow)" }, h("title", [...edge.topics].join(", ")));
}

function buildEdgeLabel({ points, topics, from }) {
  const topicNames = [...topics];
  const middleIndex = points && points.length / 2;
  const [x, y] = points
    ? [0, 1].map((axis) => (points[middleIndex - 1][axis] + points[middleIndex][axis]) / 2)
    : [from.x + from.width / 2 + 26, from.y];
  const text = truncateText(topicNames[0], 20) + (topicNames.length > 1 ? ` +${topicNames.length - 1}` : "");
  return { x, y, text, topicNames, isSelfLoop: !points, offsetY: 0 };
}

/** Render the labels of `edges`. Of two labels that would overlap, one moves up and the other down. */
function renderEdgeLabels(edges) {
  const labels = edges.filter((edge) => edge.kind !== "observer-edge").map(buildEdgeLabel).sort((a, b) => a.y - b.y || a.x - b.x);
  labels.forEach((label, index) => {
    const previous = labels[index - 1];
    if (previous?.y === label.y && label.x - previous.x < ((label.text.length + previous.text.length) / 2 + 1) * CHARACTER_WIDTH_PX) {
      previous.offsetY ||= -7;
      label.offsetY = -previous.offsetY;
    }
  });
  return labels.map(({ x, y, text, topicNames, isSelfLoop, offsetY }) =>
    h("text.topic", { x, y: y + offsetY + 2, class: isSelfLoop && "loop" }, h("title", topicNames.join(", ")), text));
}

export function renderWiring(appStatus, turnRates) {
  const { nodes, edges } = buildGraph(appStatus);
  if (!nodes.length) return null;
  const size = layOutGraph(nodes, edges);
  const width = size.width + (edges.some((edge) => edge.from === edge.to) ? 170 : 0);
  const arrowMarker = h("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" },
    h("path", { d: "M0 0 8 4 0 8z" }));
  const zoom = readStored("zoom") ?? 1;
  function renderZoomButton(text, label, computeZoom) {
    const onclick = () => writeStored("zoom", Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, computeZoom())), { shouldRender: true });
    return h("button.button.small", { "aria-label": label, onclick }, text);
  }
  const zoomButtons = h("div.actions",
    renderZoomButton("−", "Zoom out", () => zoom / ZOOM_STEP), renderZoomButton(`${Math.round(zoom * 100)}%`, "Reset zoom", () => 1),
    renderZoomButton("+", "Zoom in", () => zoom * ZOOM_STEP),
    renderZoomButton("Fit", "Fit to width", () => document.querySelector(".wiring").clientWidth / width));
  return renderCard(["Wiring", zoomButtons],
    h("div.wiring", { class: width > WIDE_GRAPH_THRESHOLD_PX && "wide", tabindex: 0, onpointermove: panByDragging },
      h("svg", { viewBox: `0 0 ${width} ${size.height}`, role: "img", "aria-label": "Wiring", style: { "--width": `${width * zoom}px` } },
        h("defs", arrowMarker), edges.map((edge) => renderEdge(edge, turnRates)), nodes.map((node) => renderNode(node, turnRates)),
        renderEdgeLabels(edges))),
    h("footer.hint", "Dashed lines are replies, and dotted lines lead to observers."));
}

function panByDragging(event) {
  if (event.buttons === 1 && event.pointerType === "mouse") event.currentTarget.scrollBy(-event.movementX, -event.movementY);
}
