// The list of named sessions, and the page of one session with its states, its runs and its erasure.

import { renderActionButton, showToast } from "./actions.js";
import { buildSessionPath, deleteResource, getJson } from "./api.js";
import {
  renderCard, renderEmptyState, renderListCard, renderPageHeader, renderPagination, renderPayload, renderSearchInput, renderSessionLink,
  renderTable, renderTimestamp,
} from "./components.js";
import { h } from "./dom.js";
import { renderRunTable } from "./runs.js";
import { buildHref } from "./state.js";

const MAX_STATE_BYTES = 50_000;

export const sessionListPage = {
  load: async ({ query }) => ({ ...(await getJson("sessions", query)), query }),
  render({ sessions, next, query }) {
    const rows = sessions.map(({ name, updated }) => ({ key: name, cells: [renderSessionLink({ session: name }), renderTimestamp(updated)] }));
    const emptyState = renderEmptyState("session", "No sessions", "A named session is listed while it has state or retained runs.");
    return [
      renderPageHeader("Sessions", "In order of name."),
      h("div.filters", renderSearchInput("prefix", "Name starts with")),
      renderListCard(query, rows.length ? renderTable(["Session", "#Updated"], rows) : emptyState, renderPagination(next)),
    ];
  },
};

function renderEraseButton(session) {
  async function perform() {
    await deleteResource(buildSessionPath(session), { cancel: true });
    showToast("The session is erased.");
    location.replace("#/sessions");
  }
  const confirmation = `Erase the session ${session}? Its open runs are cancelled, and its state, runs and dead letters are deleted permanently.`;
  return renderActionButton({ key: "erase " + session, label: "Erase session", className: "danger", confirmation, perform });
}

export const sessionPage = {
  async load({ id, query }) {
    const [{ states }, page] = await Promise.all([
      getJson(buildSessionPath(id), { clip: query.full ? null : MAX_STATE_BYTES }), getJson("runs", { session: id, cursor: query.cursor }),
    ]);
    return { states, ...page, cursor: query.cursor };
  },
  render({ states, runs, next, cursor }, { id }) {
    const renderState = (state) =>
      renderCard([state.agent, h("small", "state")], h("div.body", renderPayload(state, h("a", { href: buildHref({ full: true }) }, "Load all"))));
    const isEmpty = !states.length && !runs.length && !cursor;
    return [
      renderPageHeader([h("a", { href: "#/sessions" }, "Sessions"), h("span.breadcrumb-separator", "/"), id], null, !isEmpty && renderEraseButton(id)),
      isEmpty
        ? renderCard(null, renderEmptyState("session", "This session has no data", "It has neither state nor retained runs."))
        : h("div.stack", states.length > 0 && h("div.columns", states.map(renderState)),
          runs.length > 0 && renderListCard([cursor], h("h2", "Runs"), renderRunTable(runs), renderPagination(next))),
    ];
  },
};
