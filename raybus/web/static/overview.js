// The overview page: run counts, the wiring graph, throughput and per-agent statistics.

import { renderCard, renderIcon, renderPageHeader, renderTable, renderTile } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatDuration, formatQuantity, formatRate } from "./format.js";
import { renderNewRunButton } from "./publish.js";
import { getAgentIconName, renderWiring } from "./wiring.js";

const MAX_HISTORY_SAMPLES = 60;
const MIN_SAMPLE_INTERVAL_SECONDS = 1;

/** Computes turns per second from the counters in successive statuses. A broker restart resets its counters to zero. */
export class TurnRateTracker {
  totalRate = 0;
  totalRateHistory = [];
  #ratesByName = new Map();
  #previousSample;

  addSample(appStatus) {
    const turnCounts = new Map(appStatus.agents.flatMap(({ name, turns, handlers }) =>
      [[name, turns], ...handlers.map((handler) => [`${name}.${handler.name}`, handler.turns])]));
    const sample = { time: performance.now() / 1000, turnCounts };
    const previous = this.#previousSample;
    if (previous && sample.time - previous.time < MIN_SAMPLE_INTERVAL_SECONDS) return;
    this.#previousSample = sample;
    if (!previous) return;
    const computeRate = (name, turnCount) =>
      Math.max(0, turnCount - (previous.turnCounts.get(name) ?? turnCount)) / (sample.time - previous.time);
    this.#ratesByName = new Map([...sample.turnCounts].map(([name, turnCount]) => [name, computeRate(name, turnCount)]));
    this.totalRate = appStatus.agents.reduce((sum, agent) => sum + this.getRate(agent.name), 0);
    this.totalRateHistory = [...this.totalRateHistory.slice(1 - MAX_HISTORY_SAMPLES), this.totalRate];
  }

  /** `name` is that of an agent, or `agent.handler`. */
  getRate(name) {
    return this.#ratesByName.get(name) ?? 0;
  }
}

function renderRateChart(history) {
  const rates = history.length > 1 ? history : [history[0] ?? 0, history[0] ?? 0];
  const axisMaximum = Math.max(1, ...rates) * 1.1;
  const pathData = "M" + rates.map((rate, index) => `${(index * 100) / (rates.length - 1)} ${39 - (rate / axisMaximum) * 38}`).join("L");
  return h("svg.chart", { viewBox: "0 0 100 40", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path.area", { d: pathData + "V40H0z" }), h("path.line", { d: pathData }));
}

const renderCountTile = (title, count, href, status) => renderTile(title, formatCount(count), { href, "data-status": count > 0 && status });

function renderAgentTable(agents) {
  const rows = agents.map((agent) => [
    h("span.icon-label", renderIcon(getAgentIconName(agent)), agent.name),
    agent.human ? "–" : formatCount(agent.turns),
    agent.turns ? formatDuration(agent.seconds / agent.turns) : "–",
    formatCount(agent.tokens),
    h("span", { "data-status": agent.failures > 0 && "failed" }, formatCount(agent.failures)),
  ]);
  return renderTable(["Agent", "#Turns", "#Mean", "#Tokens", "#Failed"], rows.map((cells) => ({ cells })));
}

export const overviewPage = {
  render(_, { appStatus, turnRates }) {
    const agentCount = appStatus.agents.filter((agent) => !agent.human).length;
    const replicaCount = appStatus.agents.reduce((sum, agent) => sum + agent.replicas, 0);
    const nodeCount = new Set(appStatus.tree.map((process) => process.node).filter(Boolean)).size;
    const subtitle = `${formatQuantity(agentCount, "agent")} in ${formatQuantity(replicaCount, "replica")} on ${formatQuantity(nodeCount, "node")}`;
    return [
      renderPageHeader("Overview", subtitle, renderNewRunButton()),
      h("div.tiles",
        renderCountTile("Running", appStatus.running, "#/runs?status=running", "running"),
        renderCountTile("Waiting", appStatus.waiting, "#/runs?status=waiting", "waiting"),
        renderCountTile("Human requests", appStatus.requests, "#/inbox", "waiting"),
        renderCountTile("Dead letters", appStatus.dead_letters, "#/dead-letters", "failed")),
      h("div.split",
        renderWiring(appStatus, turnRates),
        h("div.stack",
          renderCard(["Turns", h("strong", formatRate(turnRates.totalRate))], renderRateChart(turnRates.totalRateHistory)),
          renderCard(["Agents", h("small", "since the broker started")], renderAgentTable(appStatus.agents)))),
    ];
  },
};
