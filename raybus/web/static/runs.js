// The run list page, with its filters.

import { getJson } from "./api.js";
import {
  renderEmptyState, renderListCard, renderPageHeader, renderPagination, renderRunLink, renderSearchInput, renderSelectFilter,
  renderSessionLink, renderStatusPill, renderTable, renderTabs, renderTimestamp,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatDuration, getSecondsSince } from "./format.js";
import { renderNewRunButton } from "./publish.js";

const RUN_STATUSES = ["running", "waiting", "done", "degraded", "failed", "cancelled"];
const STATUS_TITLES = Object.fromEntries([["", "all"], ...RUN_STATUSES.map((status) => [status, status])]);
const COLUMN_TITLES = ["Run", "Status", "Topic", "Session", "#Turns", "#Tokens", "#Start to end", "#Started"];

export const renderRunTable = (runs) =>
  renderTable(COLUMN_TITLES, runs.map((run) => ({
    key: run.id,
    cells: [
      renderRunLink(run.id), renderStatusPill(run.status), h("code", run.topic), renderSessionLink(run), formatCount(run.steps),
      formatCount(run.tokens), formatDuration(run.seconds ?? getSecondsSince(run.started)), renderTimestamp(run.started),
    ],
  })));

export const runListPage = {
  load: async ({ query }) => ({ ...(await getJson("runs", query)), query }),
  render({ runs, next, query }, { appStatus }) {
    const emptyState = Object.keys(query).length
      ? renderEmptyState("runs", "No runs match", h("a", { href: "#/runs" }, "Clear the filters"))
      : renderEmptyState("runs", "No runs yet", "Each message that is published from outside starts one.");
    const topics = [...appStatus.entries, ...runs.map((run) => run.topic)].sort();
    return [
      renderPageHeader("Runs", "Newest first.", renderNewRunButton()),
      h("div.filters", renderTabs("status", STATUS_TITLES),
        h("div.controls", renderSelectFilter("topic", "Topic", topics), renderSearchInput("search", "Search ids, sessions and topics"))),
      renderListCard(query, runs.length ? renderRunTable(runs) : emptyState, renderPagination(next)),
    ];
  },
};
