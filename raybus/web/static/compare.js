// Two runs side by side, usually a run and its fork. Turns of the same handler are paired in order.

import { buildRunPath, getJson } from "./api.js";
import { renderCard, renderFailure, renderPayload, renderProperties, renderRunLink, renderStatusPill } from "./components.js";
import { renderLoadAllLink, renderSteps } from "./conversation.js";
import { h } from "./dom.js";
import { formatCost, formatCount, formatDuration } from "./format.js";
import { getActiveSeconds, getDisplayStatus, renderNodeTitle } from "./timeline.js";
import { listOutputs, MAX_DETAIL_BYTES, renderOutputs } from "./turn.js";

const MAX_COMPARED_TURNS = 50;
const MAX_COMPARED_STEPS = 200;

export async function loadComparedRun(runId, query) {
  const clip = query.full ? null : MAX_DETAIL_BYTES;
  const [report, stepPage] = await Promise.all([
    getJson(buildRunPath(runId), { clip }), getJson(`${buildRunPath(runId)}/steps`, { clip, limit: MAX_COMPARED_STEPS }),
  ]);
  return { report, ...stepPage };
}

const listTurns = (nodes) => nodes.filter((node) => ["turn", "join", "person"].includes(node.kind));
const getHandlerName = (node) => `${node.agent}.${node.handler}`;

/** Return `[left, right]` pairs of turns, of which either may be missing. A fork is paired from the event that it repeats. */
function pairTurns(leftReport, rightReport) {
  const forkedEvent = rightReport.fork?.run === leftReport.id && rightReport.fork.event;
  const repeatedIds = new Set();
  for (const node of leftReport.tree) {
    if (!forkedEvent || node.event === forkedEvent || repeatedIds.has(node.parent)) repeatedIds.add(node.id);
  }
  const rightTurnsByHandler = Map.groupBy(listTurns(rightReport.tree), getHandlerName);
  const pairs = listTurns(leftReport.tree).filter((node) => repeatedIds.has(node.id))
    .map((node) => [node, rightTurnsByHandler.get(getHandlerName(node))?.shift()]);
  return [...pairs, ...[...rightTurnsByHandler.values()].flat().map((node) => [undefined, node])];
}

function renderSummary({ report }, index) {
  return h("div.body", renderProperties({
    [index ? "Compared run" : "This run"]: renderRunLink(report.id),
    Status: renderStatusPill(report.status),
    Took: formatDuration(getActiveSeconds(report)),
    Tokens: formatCount(report.tokens),
    Cost: report.usage && formatCost(report.usage.cost),
  }));
}

function renderTurnPair(runs, nodes) {
  const outputs = nodes.map((node, index) => (node ? listOutputs(runs[index].report, node) : []));
  const [leftOutputs, rightOutputs] = outputs.map((list) => JSON.stringify(list.map(({ topic, payload }) => [topic, payload])));
  function renderSide(node, index) {
    if (!node) return h("div.body", h("p.hint", "This run has no such turn."));
    const { report, steps } = runs[index];
    const otherNode = nodes[1 - index];
    return h("div.body",
      h("p", renderStatusPill(getDisplayStatus(node), node.status), " ", h("span.id", report.id)), node.failures.slice(-1).map(renderFailure),
      node.kind !== "join" && [h("h3", "Message"), renderPayload(node, renderLoadAllLink(), otherNode?.payload)],
      renderSteps(report.id, steps.filter((step) => step.turn === node.id)),
      outputs[index].length > 0 && [h("h3", "Published"), renderOutputs(outputs[index], otherNode && outputs[1 - index])]);
  }
  const isSettled = nodes.every((node) => node?.status !== "open");
  return renderCard(
    [renderNodeTitle(nodes[0] ?? nodes[1]), isSettled && (leftOutputs === rightOutputs ? h("small", "same output") : renderStatusPill("waiting", "output differs"))],
    h("div.comparison", nodes.map(renderSide)));
}

/** Render two results of `loadComparedRun`. */
export function renderComparison(runs) {
  const pairs = pairTurns(...runs.map(({ report }) => report));
  return h("div.stack",
    renderCard(null, h("div.comparison", runs.map(renderSummary))),
    pairs.slice(0, MAX_COMPARED_TURNS).map((nodes) => renderTurnPair(runs, nodes)),
    (pairs.length > MAX_COMPARED_TURNS || runs.some(({ next }) => next)) &&
      h("p.hint", `Only the first ${MAX_COMPARED_TURNS} turns and ${MAX_COMPARED_STEPS} steps are compared. Each run's page has the rest.`));
}
