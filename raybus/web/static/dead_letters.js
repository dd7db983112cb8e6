// The dead letters page: unhandled failures grouped by cause, and the list of those that match the selected cause.

import { renderActionButton, reportRetryOutcome, showToast } from "./actions.js";
import { buildUrl, getJson, postJson } from "./api.js";
import {
  renderDisclosure, renderEmptyState, renderPageHeader, renderPagination, renderPayload, renderRunLink,
  renderStatusPill, renderTabs, renderTimestamp, renderTraceback,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatQuantity, summarizeTraceback } from "./format.js";

const MAX_PAYLOAD_BYTES = 1000;
const MAX_GROUP_COUNT = 20;

const getGroupFilter = ({ agent, reason, topic, error_type }) => ({ agent, reason, topic, error_type });
const formatDeadLetterCount = (count) => formatQuantity(count, "dead letter");

/** Render the buttons that retry and discard the dead letters that match `filter`. `scope` describes them in a confirmation. */
function renderActions(filter, scope, labelSuffix = "") {
  // A bulk change can take minutes, so it has no timeout.
  const applyOperation = async (name) => (await postJson("dead-letters/" + name, filter, undefined, { signal: null })).count;
  async function retry() {
    const count = await applyOperation("retry");
    if (!count) showToast("Nothing was retried. A run that is open or cancelled cannot be retried.", "waiting");
    else if (filter.run) await reportRetryOutcome(filter.run);
    else showToast(`Reopened ${formatDeadLetterCount(count)}. Those that fail again return to this page.`, "running");
  }
  const key = JSON.stringify(filter);
  return h("div.actions",
    renderActionButton({ key: "retry" + key, label: "Retry" + labelSuffix, confirmation: !filter.run && `Retry ${scope}?`, perform: retry }),
    renderActionButton({
      key: "discard" + key, label: "Discard" + labelSuffix, className: "danger", confirmation: `Discard ${scope}? This cannot be undone.`,
      perform: async () => showToast(`Discarded ${formatDeadLetterCount(await applyOperation("discard"))}.`),
    }));
}

const renderCause = (failure, ...extraContent) =>
  h("div.entry-summary",
    h("p", renderStatusPill(failure.state ?? "unhandled", failure.reason), h("strong", failure.agent), h("code", failure.topic), extraContent),
    h("p.preview", failure.summary ?? summarizeTraceback(failure.detail)));

function renderGroup(group, isPartial, query) {
  const filter = getGroupFilter(group);
  const isSelected = JSON.stringify(filter) === JSON.stringify(getGroupFilter(query));
  const scope = `${isPartial ? "at least " : ""}${formatDeadLetterCount(group.count)} of ${group.agent} with this cause`;
  return h("div.group", { "data-key": JSON.stringify(filter), "aria-current": isSelected && "true" },
    h("a", { href: buildUrl("#/dead-letters", isSelected ? {} : filter) },
      h("b.number", formatCount(group.count), isPartial && "+"), renderCause(group), renderTimestamp(group.time)),
    renderActions(filter, scope, " all"));
}

function renderDeadLetter(deadLetter) {
  const { run, agent, reason, topic, event, time, state } = deadLetter;
  const actions = state === "handled"
    ? h("small", "handled")
    : renderActions({ run, agent, reason, topic }, `the dead letters of ${agent} on ${topic} in the run ${run}`);
  return renderDisclosure("details.entry", event + agent + time, [renderCause(deadLetter, renderRunLink(run)), renderTimestamp(time), actions], () =>
    h("div.body", renderTraceback(deadLetter.detail), h("h3", "Payload"),
      renderPayload(deadLetter, renderRunLink(run, "The run has the full payload."))));
}

export const deadLettersPage = {
  async load({ query }) {
    const [page, summary] = await Promise.all([getJson("dead-letters", { ...query, clip: MAX_PAYLOAD_BYTES }), getJson("dead-letters/groups")]);
    return { ...page, ...summary, query };
  },
  render({ dead_letters: deadLetters, next, groups, is_partial: isPartial, query }, { appStatus }) {
    const emptyState = renderEmptyState("check", "No dead letters", "An event that fails permanently is kept until you retry or discard it.");
    return [
      renderPageHeader("Dead letters", "A retry reopens a run at its failures. No finished turn runs again.",
        groups.length > 1 && renderActions({}, `all ${formatDeadLetterCount(appStatus.dead_letters)}`, " everything")),
      h("div.stack", { "data-list": true, "data-key": JSON.stringify(query) },
        h("section.card", { hidden: !groups.length && !deadLetters.length },
          h("h2", "By cause", groups.length > MAX_GROUP_COUNT && h("small", `the largest ${MAX_GROUP_COUNT} of ${groups.length}`)),
          h("div", { "data-rows": true }, groups.slice(0, MAX_GROUP_COUNT).map((group) => renderGroup(group, isPartial, query)))),
        h("section.card",
          h("h2", query.agent ? `Of ${query.agent} on ${query.topic}` : "Newest first",
            query.agent ? h("a", { href: "#/dead-letters" }, "Show all causes") : renderTabs("handled", { "": "unhandled", true: "all" })),
          deadLetters.length ? h("div.entries", { "data-rows": true }, deadLetters.map(renderDeadLetter)) : emptyState, renderPagination(next))),
    ];
  },
};
