// The usage page: model requests, tokens and cost, by tenant and model.

import { getJson } from "./api.js";
import {
  renderCard, renderEmptyState, renderListCard, renderPageHeader, renderPagination, renderSearchInput, renderTable, renderTabs, renderTile,
} from "./components.js";
import { h } from "./dom.js";
import { formatCost, formatCount } from "./format.js";
import { buildHref } from "./state.js";

const PERIOD_TITLES = { "": "all time", "1h": "last hour", "24h": "last day", "168h": "last week", "720h": "last 30 days" };
const FIGURE_TITLES = ["#Requests", "#Input tokens", "#Cached", "#Output tokens", "#Cost"];

const renderModel = (model) => (model ? h("code", model) : h("small", "no model"));
const renderFigures = (usage) => [
  ...[usage.request_count, usage.input_tokens, usage.cached_tokens, usage.output_tokens].map(formatCount),
  h("span", { title: usage.cost }, formatCost(usage.cost)),
];

function renderTotal(total) {
  const rows = Object.entries(total.by_model).map(([model, usage]) => ({ key: model, cells: [renderModel(model), ...renderFigures(usage)] }));
  const pricedCost = Object.values(total.by_model).reduce((sum, usage) => sum + Number(usage.cost), 0);
  return [
    h("div.tiles", renderTile(total.cost === null ? "Cost of priced models" : "Cost", formatCost(total.cost ?? pricedCost)),
      renderTile("Requests", formatCount(total.request_count)), renderTile("Input tokens", formatCount(total.input_tokens)),
      renderTile("Output tokens", formatCount(total.output_tokens))),
    renderCard("By model", renderTable(["Model", ...FIGURE_TITLES], rows)),
  ];
}

export const usagePage = {
  async load({ query }) {
    const since = query.period && new Date(Date.now() - parseInt(query.period) * 3_600_000).toISOString();
    return { ...(await getJson("usage", { tenant: query.tenant, cursor: query.cursor, since })), query };
  },
  render({ usage, total, next, query }) {
    const renderTenant = (tenant) => (tenant ? h("a.truncated", { href: buildHref({ tenant, cursor: null }) }, tenant) : h("small", "no tenant"));
    const rows = usage.map((row) =>
      ({ key: JSON.stringify([row.tenant, row.model]), cells: [renderTenant(row.tenant), renderModel(row.model), ...renderFigures(row)] }));
    return [
      renderPageHeader("Usage", "Model requests and their cost, including those of failed and deleted runs."),
      h("div.filters", renderTabs("period", PERIOD_TITLES), renderSearchInput("tenant", "Exact tenant")),
      rows.length
        ? h("div.stack", total && renderTotal(total),
          renderListCard(query, h("h2", "By tenant"), renderTable(["Tenant", "Model", ...FIGURE_TITLES], rows), renderPagination(next)))
        : renderCard(null, renderEmptyState("usage", "No usage", "Model requests and ctx.spend calls are counted here.")),
    ];
  },
};
