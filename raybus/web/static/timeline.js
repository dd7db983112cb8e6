// A run's causal tree as a timeline. Its axis omits the pauses between a failure and its retry.

import { renderIcon, renderStatusPill } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatDuration, getSecondsSince } from "./format.js";
import { buildHref, updateQuery } from "./state.js";

const INITIAL_ROW_LIMIT = 300;
const MAX_INDENT_DEPTH = 12;
/** The icon of each kind of causal node, and the label of a node that has no agent. */
const NODE_KINDS = {
  turn: { icon: "agent" },
  join: { icon: "join" },
  part: { icon: "join" },
  person: { icon: "human" },
  observer: { icon: "observer" },
  timer: { icon: "timer", label: "timer" },
  spawn: { icon: "spawn", label: "new run" },
  output: { icon: "output", label: "output" },
  reply: { icon: "reply", label: "reply" },
  event: { icon: "output", label: "no handler" },
};

const getNodeLabel = (node) => node.agent ?? NODE_KINDS[node.kind].label;
const renderNodeIcon = (node) => renderIcon(NODE_KINDS[node.kind].icon);
export const renderNodeTitle = (node) => h("span.icon-label", renderNodeIcon(node), node.handler ? `${node.agent}.${node.handler}` : getNodeLabel(node));
export const getDisplayStatus = (node) => (node.status === "open" && ["person", "timer", "part"].includes(node.kind) ? "waiting" : node.status);
export const isTurn = (node) => ["turn", "join", "observer"].includes(node.kind);

/** Convert seconds since the run's start to a position on the axis. */
export const excludePauses = (report, offset) =>
  report.pauses.reduce((position, pause) => position - Math.min(pause.seconds, Math.max(0, offset - pause.offset)), offset);

/** Return the run's duration so far, without its pauses. */
export const getActiveSeconds = (report) => excludePauses(report, report.seconds ?? getSecondsSince(report.started));

export function renderTimeline(report, selectedNode, query) {
  const nowOffset = getSecondsSince(report.started);
  const getStart = (node) => excludePauses(report, node.offset);
  const getEnd = (node) => (node.status === "open" ? Math.max(getStart(node), excludePauses(report, nowOffset)) : getStart(node) + (node.seconds ?? 0));
  const totalSeconds = report.tree.reduce((maximum, node) => Math.max(maximum, getEnd(node)), 1e-4);
  const renderBar = (start, end, attributes) => h("i", { ...attributes, style: { "--start": start / totalSeconds, "--end": end / totalSeconds } });

  function renderRow(node) {
    const reason = node.failures.at(-1)?.reason ?? (node.status === "failed" && node.attempts.at(-1)?.reason);
    const attempts = node.attempts.filter(({ offset }) => offset !== null);
    const attributes = {
      onclick: () => updateQuery({ node: node.id, steps: null }),
      "aria-current": node === selectedNode && "true",
      class: selectedNode.joins.includes(node.id) ? "joined" : node.kind,
      "data-status": getDisplayStatus(node),
      "data-key": node.id,
    };
    return h("button.timeline-row", attributes,
      h("span.icon-label.indented", { style: { "--depth": Math.min(node.depth, MAX_INDENT_DEPTH) } }, renderNodeIcon(node),
        h("strong", getNodeLabel(node)), h("code", node.topic), node.tries > 1 && h("small", `×${node.tries}`),
        node.status === "stopped" && h("small", "stopped"), reason && renderStatusPill(node.failures.at(-1)?.state ?? "failed", reason)),
      h("span.track", renderBar(getStart(node), getEnd(node), { class: attempts.length > 0 && "span" }),
        attempts.map(({ offset, seconds, status }) =>
          renderBar(excludePauses(report, offset), seconds === null ? getEnd(node) : excludePauses(report, offset + seconds), { "data-status": status }))),
      h("span.number", node.seconds !== null || node.status === "open" ? formatDuration(getEnd(node) - getStart(node)) : ""));
  }

  const nodes = query.rows ? report.tree : report.tree.slice(0, INITIAL_ROW_LIMIT);
  return h("section.card.timeline", { "data-list": true },
    h("div.axis", h("span", "Timeline"), h("span.track", h("small", "0"), h("small", formatDuration(totalSeconds)))),
    h("div", { "data-rows": true }, nodes.map(renderRow)),
    h("footer", { hidden: nodes.length === report.tree.length },
      h("a.button", { href: buildHref({ rows: "all" }) }, `Show all ${formatCount(report.tree.length)} lines`)));
}
