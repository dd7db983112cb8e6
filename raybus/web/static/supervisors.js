// The supervisors page: the process tree and the latest restarts.

import {
  renderCard, renderDisclosure, renderEmptyState, renderIcon, renderListCard, renderPageHeader, renderStatusPill, renderTable, renderTimestamp,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount, summarizeTraceback, truncateText } from "./format.js";

const MAX_LISTED_RESTARTS = 100;

function renderProcessTree(processes) {
  const hasMultipleInstances = ({ kind, name }) => processes.some((other) => other.kind === kind && other.name === name && other.index);
  const rows = processes.map((process) => [
    h("span.icon-label.indented", { style: { "--depth": process.depth } }, renderIcon(process.kind), process.name,
      hasMultipleInstances(process) && h("small", `#${process.index}`), process.strategy && h("code", process.strategy)),
    renderStatusPill(process.status === "running" ? "done" : "waiting", process.status),
    h("span.id", { title: process.node }, truncateText(process.node, 20) || "–"),
    h("span.id", process.pid || "–"),
    h("span", { "data-status": process.restarts > 0 && "waiting" }, formatCount(process.restarts)),
  ]);
  return renderTable(["Process", "Status", "Node", "#PID", "#Restarts"], rows.map((cells) => ({ cells })));
}

function renderRestart({ time, child, supervisor, cause, counted }) {
  const summary = [
    h("div.entry-summary", h("p", h("strong", child), ` by ${supervisor}`), h("p.preview", summarizeTraceback(cause))),
    counted && renderStatusPill("waiting", "counted"), renderTimestamp(time),
  ];
  return renderDisclosure("details.entry", time + child, summary, () => h("div.body", h("pre", cause)));
}

export const supervisorsPage = {
  render: (_, { appStatus: { tree, restarts } }) => [
    renderPageHeader("Supervisors", "Every process of the app, under the supervisor that restarts it."),
    h("div.stack", renderCard(null, renderProcessTree(tree)),
      renderListCard("restarts", h("h2", "Latest restarts"), restarts.length
        ? h("div.entries", { "data-rows": true }, restarts.slice(-MAX_LISTED_RESTARTS).reverse().map(renderRestart))
        : renderEmptyState("check", "No restarts", "When a supervisor restarts a child, the cause is shown here."))),
  ],
};
