// The page of one run: its summary, streamed text and timeline, and the panel of the selected node.

import { cancelRun, renderActionButton, retryRun } from "./actions.js";
import { buildRunPath, buildUrl, getJson } from "./api.js";
import { loadComparedRun, renderComparison } from "./compare.js";
import {
  renderCard, renderEmptyState, renderIcon, renderPageHeader, renderProperties, renderRunLink, renderSessionLink, renderStatusPill,
  renderTimestamp, renderValue,
} from "./components.js";
import { renderMessage } from "./conversation.js";
import { h } from "./dom.js";
import { formatCost, formatCount, formatDuration } from "./format.js";
import { RunStream } from "./run_stream.js";
import { buildHref } from "./state.js";
import { getActiveSeconds, isTurn, renderTimeline } from "./timeline.js";
import { loadNodeDetails, renderNodeDetails } from "./turn.js";

const MAX_PAYLOAD_BYTES = 4000;
const MAX_WAIT_REASONS = 5;
const MAX_STREAMED_TURNS = 10;
const MAX_STREAMED_PARTS = 200;
/** The stream repeats every payload, so it is not read for an ended run that is larger. */
const MAX_REPLAYED_BYTES = 2 ** 20;

const isOpen = (report) => ["running", "waiting"].includes(report.status);

const findSelectedNode = ({ tree }, query) =>
  tree.find((node) => String(node.id) === query.node) ??
  tree.find((node) => node.failures.some((failure) => failure.state === "unhandled")) ??
  tree.find((node) => node.kind === "person" && node.status === "open") ??
  tree.find((node) => isTurn(node) && node.status === "open") ??
  tree.findLast((node) => node.tokens > 0) ??
  tree.findLast((node) => node.kind === "output") ??
  tree[0];

async function loadRun({ id, query, cache, signal, data: previousData }) {
  const [summary] = (await getJson("runs", { id })).runs;
  if (!summary) return null;
  if (query.compare) return { comparedRuns: await Promise.all([id, query.compare].map((runId) => loadComparedRun(runId, query))) };
  // The report of an ended run changes only by a retry, which changes `ended`, or when its dead letters are discarded.
  const version = JSON.stringify([summary.ended, query.full]);
  const isCurrent = summary.ended && previousData?.version === version && !previousData.report.retryable;
  const report = isCurrent ? previousData.report : await getJson(buildRunPath(id), { clip: query.full ? null : MAX_PAYLOAD_BYTES });
  const detailsVersion = JSON.stringify(query);
  const details = isCurrent && previousData.detailsVersion === detailsVersion
    ? previousData.details
    : await loadNodeDetails(report, findSelectedNode(report, query), query);
  const isSmall = report.tree.reduce((sum, node) => sum + node.size, 0) < MAX_REPLAYED_BYTES;
  const isRetried = previousData?.report?.ended && previousData.report.ended !== report.ended;
  if (isRetried) delete cache.stream;
  if (isOpen(report) || (cache.stream ? !cache.stream.isComplete : isSmall)) (cache.stream ??= new RunStream(id, signal)).start();
  return { report, version, details, detailsVersion };
}

function renderHeader(report, query) {
  const title = [h("a", { href: "#/runs" }, "Runs"), h("span.breadcrumb-separator", "/"), report.topic, renderStatusPill(report.status)];
  const comparisonHref = report.fork && buildUrl("#/" + buildRunPath(report.fork.run), { compare: report.id });
  return renderPageHeader(title, h("span.id", report.id),
    query.compare
      ? h("a.button", { href: buildHref({ compare: null }) }, "Close the comparison")
      : comparisonHref && h("a.button", { href: comparisonHref }, renderIcon("fork"), "Compare with the source"),
    report.retryable &&
      renderActionButton({ key: "retry " + report.id, label: [renderIcon("retry"), "Retry"], className: "primary", perform: () => retryRun(report.id) }),
    isOpen(report) && renderActionButton({
      key: "cancel " + report.id, label: "Cancel run", confirmation: "Cancel this run? It cannot be reopened.", perform: () => cancelRun(report.id),
    }));
}

const renderSummary = (report) =>
  h("section.card.body.summary", renderProperties({
    Started: renderTimestamp(report.started),
    Took: formatDuration(getActiveSeconds(report)),
    "Idle before retry": report.pauses.length ? formatDuration(report.pauses.reduce((sum, pause) => sum + pause.seconds, 0)) : null,
    Turns: formatCount(report.steps),
    Tokens: formatCount(report.tokens),
    Cost: report.usage && formatCost(report.usage.cost),
    Tenant: report.tenant,
    Session: renderSessionLink(report),
    "Started by": report.origin && renderRunLink(report.origin.replace(/\/\d+$/, "")),
    "Fork of": report.fork && renderRunLink(report.fork.run),
    Trace: report.trace_id && h("span.id", report.trace_id),
  }));

const renderStreamPart = ({ text, topic, payload }) => (topic ? h("div.payload", renderValue({ [topic]: payload })) : h("span.text", text));

function renderStream(stream) {
  const turns = [...(stream?.turns.values() ?? [])].filter(({ parts }) => parts.length).slice(-MAX_STREAMED_TURNS);
  return turns.length > 0 && h("section.card.stream",
    h("h2", "Streamed text", stream.lostChunkCount > 0 && h("small", `${formatCount(stream.lostChunkCount)} chunks are no longer available`)),
    h("div.body", turns.map(({ agent, parts }) => renderMessage(agent, parts.slice(-MAX_STREAMED_PARTS).map(renderStreamPart)))));
}

export const runPage = {
  load: loadRun,
  render(data, { query, cache }) {
    if (!data) {
      const explanation = "It never started, was deleted, or is older than the app's retention period.";
      return renderCard(null, renderEmptyState("runs", "There is no such run", explanation));
    }
    if (data.comparedRuns) return [renderHeader(data.comparedRuns[0].report, query), renderComparison(data.comparedRuns)];
    const { report, details } = data;
    const selectedNode = findSelectedNode(report, query);
    return [
      renderHeader(report, query),
      h("div.stack", renderSummary(report),
        h("div.master-detail", { class: query.node ? "run has-selection" : "run" },
          h("div.stack", renderTimeline(report, selectedNode, query),
            report.waits_for.length > 0 &&
              h("ul.notice.wait-reasons", report.waits_for.slice(0, MAX_WAIT_REASONS).map((reason) => h("li", renderIcon("timer"), reason))),
            renderStream(cache.stream)),
          h("div.detail", h("a.button.close", { href: buildHref({ node: null, fork: null, steps: null }) }, "Back to the timeline"),
            renderNodeDetails(report, selectedNode, details, query)))),
    ];
  },
};
