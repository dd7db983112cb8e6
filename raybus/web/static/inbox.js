// The inbox page: open human requests. The selected request is in the URL, so an answer goes to the request that the user read.

import { getJson, getOptionalJson, getTopicSchemas, postJson } from "./api.js";
import {
  renderCard, renderEmptyState, renderListCard, renderPageHeader, renderPagination, renderPayload, renderProperties, renderRunLink,
  renderSearchInput, renderSelectFilter, renderSessionLink, renderStatusPill, renderTimestamp,
} from "./components.js";
import { h } from "./dom.js";
import { hasDraft, renderMessageForm } from "./form.js";
import { formatDateTime, formatDuration, formatPreview, formatQuantity } from "./format.js";
import { buildHref, requestRefresh } from "./state.js";

const MAX_PREVIEW_BYTES = 300;
const NAME_STORAGE_KEY = "raybus.name";
const CLOSED_DESCRIPTIONS = {
  expired: "This request has expired.",
  withdrawn: "This request was withdrawn, because its run or its asker has stopped.",
};

const buildRequestPath = (requestId) => "requests/" + encodeURIComponent(requestId);

function renderAnswerForm(request, schemas, approver) {
  async function sendMessage({ topic, payload, options }) {
    if (!approver) localStorage.setItem(NAME_STORAGE_KEY, options.by);
    await postJson(`${buildRequestPath(request.id)}/answer`, { topic, by: options.by?.trim() }, payload).finally(requestRefresh);
  }
  const listNames = (object) => String(Object.keys(object ?? {}).sort());
  return renderMessageForm({
    key: request.id, topics: request.answers, schemas, submitLabel: "Send answer", sendMessage,
    getInitialValue: (topic) => (listNames(request.payload) === listNames(schemas[topic]?.properties) ? request.payload : undefined),
    options: approver ? {} : { by: { title: "Your name", initialValue: localStorage.getItem(NAME_STORAGE_KEY) ?? "" } },
  });
}

function renderOutcome({ id, run, state, answer }, approver) {
  return [
    h("p.outcome", answer
      ? ["Answered", answer.by && [" by ", h("strong", answer.by)], ` on ${formatDateTime(answer.time)} with `, h("code", answer.topic)]
      : CLOSED_DESCRIPTIONS[state]),
    answer && renderPayload(answer),
    hasDraft(id) && h("p.hint", "The request closed before this page could confirm your own answer."),
    !approver && h("p", renderRunLink(run, "Follow the run")),
  ];
}

function renderRequest(request, schemas, approver) {
  if (!request) return renderCard(null, renderEmptyState("inbox", "There is no such request", "Its run may have been deleted."));
  const isOpen = request.state === "open";
  return renderCard([request.topic, renderStatusPill(isOpen ? "waiting" : request.answer ? "done" : "stopped", request.state)],
    h("div.body",
      renderProperties({
        Run: approver ? request.run : renderRunLink(request.run),
        Session: approver ? request.session : renderSessionLink(request),
        Asked: formatDateTime(request.time),
        Expires: request.expires && "in " + formatDuration((Date.parse(request.expires) - Date.now()) / 1000),
      }),
      renderPayload(request)),
    h("h2", isOpen ? "Your answer" : "Outcome"),
    h("div.body", isOpen ? renderAnswerForm(request, schemas, approver) : renderOutcome(request, approver)));
}

const renderListItem = (request, selectedId) =>
  h("a", { href: buildHref({ request: request.id }), "aria-current": request.id === selectedId && "true", "data-key": request.id },
    h("p", h("strong", request.topic), renderTimestamp(request.time)), h("p.preview", formatPreview(request)));

export const inboxPage = {
  async load({ query: { request: selectedId, ...filters } }) {
    const [page, request, schemas] = await Promise.all([
      getJson("inbox", { ...filters, clip: MAX_PREVIEW_BYTES }),
      selectedId && getOptionalJson(buildRequestPath(selectedId)),
      selectedId && getTopicSchemas(),
    ]);
    return { ...page, filters, selectedId, request, schemas };
  },
  render({ requests, next, filters, selectedId, request, schemas }, { appStatus }) {
    const { approver } = appStatus;
    const topics = appStatus.agents.filter((agent) => agent.human).flatMap((agent) => agent.handlers.flatMap(({ takes }) => takes));
    const emptyState = Object.keys(filters).length
      ? renderEmptyState("inbox", "No requests match", h("a", { href: "#/inbox" }, "Clear the filters"))
      : renderEmptyState("inbox", "Nothing to answer", "When a run needs a human, its request arrives here.");
    return [
      renderPageHeader("Inbox",
        approver ? `Signed in as ${approver}.` : `${formatQuantity(appStatus.requests, "open request")}, oldest first.`),
      h("div.filters",
        h("div.controls", renderSearchInput("search", "Search requests"), !approver && renderSelectFilter("topic", "Topic", topics))),
      h("div.master-detail", { class: selectedId && "has-selection" },
        renderListCard(filters,
          requests.length ? h("div.requests", { "data-rows": true }, requests.map((item) => renderListItem(item, selectedId))) : emptyState,
          renderPagination(next)),
        selectedId && h("div.detail", { "data-key": selectedId },
          h("a.button.close", { href: buildHref({ request: null }) }, "Back to the list"), renderRequest(request, schemas, approver))),
    ];
  },
};
