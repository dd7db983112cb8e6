// The panel for the selected node of a run: its message, attempts, steps, outputs and state, and the form that forks from it.

import { buildRunPath, buildUrl, getJson, getOptionalJson, getTopicSchemas, postJson } from "./api.js";
import {
  renderDisclosure, renderFailure, renderIcon, renderPagination, renderPayload, renderProperties, renderRunLink, renderStatusPill,
  renderTraceback,
} from "./components.js";
import { renderLoadAllLink, renderSteps } from "./conversation.js";
import { h } from "./dom.js";
import { renderMessageForm } from "./form.js";
import { formatCount, formatDuration, formatQuantity, summarizeTraceback } from "./format.js";
import { buildHref } from "./state.js";
import { excludePauses, getDisplayStatus, isTurn, renderNodeTitle } from "./timeline.js";

export const MAX_DETAIL_BYTES = 200_000;
const MAX_LISTED_OUTPUTS = 10;
const FORK_OPTIONS = { allow_effects: { title: "Allow effects that this run has not had", type: "checkbox", initialValue: false } };

/** Return one node for each event that the turn `node` has published, other than its asks and its own failure. */
export function listOutputs(report, node) {
  const children = report.tree.filter((child) => child.parent === node.id && !child.asked && !child.topic.startsWith("error."));
  return [...new Map(children.map((child) => [child.event, child])).values()];
}

export const renderOutputs = (outputs, baselines) => outputs.slice(0, MAX_LISTED_OUTPUTS).map((output, index) =>
  [h("code", output.topic), renderPayload(output, renderLoadAllLink(), baselines && (baselines[index]?.payload ?? null))]);

/** Load what the report lacks about `node`. */
export async function loadNodeDetails(report, node, query) {
  const [path, clip] = [buildRunPath(report.id), query.full ? null : MAX_DETAIL_BYTES];
  const [stepPage, state, schemas] = await Promise.all([
    isTurn(node) && getJson(`${path}/steps`, { turn: node.id, cursor: query.steps, clip }),
    node.has_state && getOptionalJson(`${path}/turns/${node.id}/state`, { clip }),
    query.fork && getTopicSchemas(),
  ]);
  return { nodeId: node.id, stepPage, state, schemas };
}

function renderAttempts(report, node) {
  const isShownAsFailure = (attempt) => node.failures.some(({ detail }) => detail === attempt.detail) && attempt === node.attempts.at(-1);
  return node.attempts.filter((attempt) => node.attempts.length > 1 || (attempt.detail && !isShownAsFailure(attempt))).map((attempt) => {
    const summary = [
      h("span", `Attempt ${attempt.attempt}`), renderStatusPill(attempt.status, attempt.reason || attempt.status),
      h("span.preview", attempt.detail && summarizeTraceback(attempt.detail)),
      h("small.number", attempt.seconds !== null && formatDuration(attempt.seconds)),
    ];
    return attempt.detail
      ? renderDisclosure("details.attempt", `${report.id} ${node.id} ${attempt.attempt}`, summary, () => renderTraceback(attempt.detail))
      : h("div.attempt", summary);
  });
}

function renderState({ before, after, is_after_purged: isAfterPurged }) {
  const renderVersion = (view, baseline) => (view ? renderPayload(view, renderLoadAllLink(), baseline) : h("p.hint", "The default state."));
  return h("div.columns",
    h("div.state-before", h("h3", "State before"), renderVersion(before)),
    h("div.state-after", h("h3", "State after"),
      isAfterPurged ? h("p.hint", "It was purged with a later run.") : renderVersion(after, before?.clipped ? undefined : before?.payload)));
}

function renderForkForm(report, node, schemas) {
  const initialPayload = JSON.stringify(node.payload);
  async function sendMessage({ payload, options, idempotencyKey }) {
    const message = JSON.stringify(payload) === initialPayload ? undefined : payload;
    const headers = { "Idempotency-Key": idempotencyKey };
    const fork = await postJson(`${buildRunPath(report.id)}/fork`, {}, { event: node.event, message, ...options }, { headers });
    location.hash = buildUrl("#/" + buildRunPath(report.id), { compare: fork.id });
  }
  return h("div.notice.fields",
    h("p", "A fork handles this message again on the current code, in a new session. This run does not change. ",
      h("a", { href: buildHref({ fork: null }) }, "Close")),
    renderMessageForm({
      key: `fork ${report.id} ${node.id}`, topics: [node.topic], schemas, getInitialValue: () => node.payload, options: FORK_OPTIONS,
      submitLabel: "Fork and compare", sendMessage,
    }));
}

/** Render the panel of `node`. `details` is from `loadNodeDetails`, and may still be that of another node. */
export function renderNodeDetails(report, node, details, query) {
  const { stepPage, state, schemas } = details.nodeId === node.id ? details : {};
  const outputs = isTurn(node) || node.kind === "person" ? listOutputs(report, node) : [];
  const requestHref = node.kind === "person" && buildUrl("#/inbox", { request: `${report.id}/${node.id}` });
  const isForking = query.fork === String(node.id) && schemas && !node.clipped;
  return h("section.card", { "data-key": node.id },
    h("h2", renderNodeTitle(node), h("div.actions",
      ["turn", "part"].includes(node.kind) && !isForking &&
        h("a.button.small", { href: buildHref({ node: node.id, fork: node.id, full: node.clipped || query.full }) }, renderIcon("fork"), "Edit and fork"),
      renderStatusPill(getDisplayStatus(node), node.status))),
    h("div.body",
      renderProperties({
        [node.asked ? "Asked" : "Topic"]: h("code", node.topic),
        At: "+" + formatDuration(excludePauses(report, node.offset)),
        Took: node.seconds === null ? null : formatDuration(node.seconds),
        Tokens: node.tokens ? formatCount(node.tokens) : null,
        Started: node.spawned && renderRunLink(node.spawned),
      }),
      node.waits_for && h("p.hint", node.waits_for),
      requestHref && (node.status === "open" ? h("a.button.primary", { href: requestHref }, "Answer") : h("a", { href: requestHref }, "Show the outcome")),
      node.failures.filter((failure) => failure.state !== "retried" || !node.attempts.length).reverse().map(renderFailure),
      h("div.attempts", renderAttempts(report, node)),
      node.kind === "join"
        ? h("p.hint", `This join consumed ${formatQuantity(node.joins.length, "message")}, which are marked in the timeline.`)
        : [h("h3", "Message"), isForking ? renderForkForm(report, node, schemas) : renderPayload(node, renderLoadAllLink())],
      stepPage?.steps?.length > 0 && [h("h3", "Steps"), renderSteps(report.id, stepPage.steps), renderPagination(stepPage.next, "steps")],
      outputs.length > 0 && [h("h3", "Published", outputs.length > MAX_LISTED_OUTPUTS && ` (${MAX_LISTED_OUTPUTS} of ${formatCount(outputs.length)})`), renderOutputs(outputs)],
      state && renderState(state)));
}
