// A turn's steps as a conversation: model requests with their responses, tool calls, steps and asks.

import { renderActionButton, retryRun, showToast } from "./actions.js";
import { buildRunPath, parseJson, postJson } from "./api.js";
import { renderDisclosure, renderJson, renderPayload, renderStatusPill, renderTraceback, renderValue } from "./components.js";
import { h } from "./dom.js";
import { renderMessageForm } from "./form.js";
import { formatCost, formatCount, formatDuration, formatQuantity, isContainer } from "./format.js";
import { buildHref } from "./state.js";

const PART_ROLES = {
  "system-prompt": "system", "user-prompt": "user", text: "model", thinking: "thinking", "retry-prompt": "retry",
  "tool-call": "tool call", "tool-return": "tool result", "builtin-tool-call": "tool call", "builtin-tool-return": "tool result",
};
const RESOLUTION_SCHEMAS = { result: { type: "object", properties: { result: { title: "Result of the step" } }, required: ["result"] } };

export const renderLoadAllLink = () => h("a", { href: buildHref({ full: true }) }, "Load all");
export const renderMessage = (role, ...content) => h("div.message", { "data-role": role }, h("small", role), h("div", content));

function parseToolArguments(value) {
  try {
    return typeof value === "string" ? parseJson(value) : value;
  } catch {
    return value; // A model can produce invalid JSON.
  }
}

function renderPart(part) {
  const content = "args" in part ? parseToolArguments(part.args) : "content" in part ? part.content : part;
  return renderMessage(PART_ROLES[part.part_kind] ?? part.part_kind ?? "part", part.tool_name && h("code.tool-name", part.tool_name), renderValue(content ?? null));
}

/** Return the parts of a message of Pydantic AI, or their equivalent for an item of OpenAI's Responses API. */
function getParts(message) {
  if (Array.isArray(message?.parts)) return message.parts;
  const unwrapText = (content) => (Array.isArray(content) ? content : [content]).map((part) => part?.text ?? part?.refusal ?? part);
  if (message?.type === "function_call") return [{ part_kind: "tool-call", tool_name: message.name, args: message.arguments }];
  if (message?.type === "function_call_output") return [{ part_kind: "tool-return", content: message.output }];
  if (message?.type === "reasoning") return unwrapText(message.summary ?? []).map((content) => ({ part_kind: "thinking", content }));
  if (typeof message?.role !== "string") return [{ part_kind: "message", content: message }];
  return unwrapText(message.content).map((content) => ({ part_kind: message.role === "assistant" ? "text" : message.role, content }));
}

const renderParts = (message) => getParts(message).map(renderPart);

function renderResponse({ parts, output }) {
  if (parts) return renderParts({ parts });
  return Array.isArray(output) && output.map(renderParts);
}

/** Render a model request. What `previousRequest` of the same turn has already shown is collapsed. */
function renderRequest(request, previousRequest, key) {
  const { instructions = [], messages } = request;
  const hasNewInstructions = JSON.stringify(instructions) !== JSON.stringify(previousRequest?.instructions);
  const isToolResult = (part) => part.part_kind === "tool-return";
  const visibleCount = previousRequest && getParts(messages.at(-1)).every(isToolResult) ? 0 : 1;
  const earlierMessages = messages.slice(0, messages.length - visibleCount);
  return [
    hasNewInstructions && instructions.map((text) => renderMessage("instructions", renderValue(text))),
    earlierMessages.length > 0 && renderDisclosure("details.inline", "history " + key, formatQuantity(earlierMessages.length, "earlier message"),
      () => h("div.messages", earlierMessages.map(renderParts))),
    messages.slice(earlierMessages.length).map(renderParts),
  ];
}

const getModelRequest = (step) => (step?.kind === "model" && Array.isArray(step.arguments?.payload?.messages) ? step.arguments.payload : undefined);

function renderStepContent(step, previousRequest, key) {
  const renderData = (role, view) => renderMessage(role, view.clipped ? renderPayload(view, renderLoadAllLink()) : renderValue(view.payload));
  const request = getModelRequest(step);
  const hasArguments = step.arguments && !(isContainer(step.arguments.payload) && !Object.keys(step.arguments.payload).length);
  return [
    request ? renderRequest(request, previousRequest, key) : hasArguments && renderData("arguments", step.arguments),
    (step.kind === "model" && renderResponse(step.result?.payload ?? {})) || (step.result && renderData("result", step.result)),
    step.error && renderTraceback(step.error),
    request && renderDisclosure("details.inline", "request " + key, "The exact request", () => renderJson(request)),
  ];
}

function renderResolution(runId, { resolve_name: name, id }) {
  async function resolveStep(outcome) {
    await postJson(`${buildRunPath(runId)}/resolve-step`, {}, { name, ...outcome });
    await retryRun(runId).catch((error) => showToast(`The step is resolved. ${error.message}`, "waiting"));
  }
  return h("div.notice.fields",
    h("p", "This step started, and its outcome is unknown. Check in the outside system whether it took effect."),
    renderMessageForm({
      key: `resolve ${runId} ${id}`, topics: ["result"], schemas: RESOLUTION_SCHEMAS, submitLabel: "It took effect: record and retry",
      sendMessage: ({ payload }) => resolveStep(payload),
    }),
    renderActionButton({
      key: `rerun ${runId} ${id}`, label: "It did not: run it again", confirmation: "Run this step again? If it took effect, that happens twice.",
      perform: () => resolveStep({ rerun: true }),
    }));
}

function describeUsage({ usage, duration }) {
  const tokensText = usage.request_count > 0 &&
    `${formatCount(usage.input_tokens)} in, ${formatCount(usage.output_tokens)} out · ${formatCost(usage.cost)}`;
  return [tokensText, duration !== null && formatDuration(duration)].filter(Boolean).join(" · ");
}

/** Render the `steps` of one turn. */
export function renderSteps(runId, steps) {
  const hasSeveralAttempts = steps.some((step) => step.attempt > 1);
  let previousRequest;
  return steps.map((step) => {
    const content = renderStepContent(step, previousRequest, `${runId} ${step.id}`);
    previousRequest = getModelRequest(step) ?? previousRequest;
    return h("article.step", { "data-key": step.id, class: step.parent && "nested" },
      h("p.step-title", h("span.kind", step.kind), h("strong", getModelRequest(step)?.model ?? step.name.replace(/^tool /, "")),
        step.status !== "done" && renderStatusPill(step.status, step.status.replace("_", " ")), step.is_reused && renderStatusPill("reused"),
        hasSeveralAttempts && h("small", `attempt ${step.attempt}`), h("small.usage", describeUsage(step))),
      h("div.messages", content), step.resolve_name && renderResolution(runId, step));
  });
}
