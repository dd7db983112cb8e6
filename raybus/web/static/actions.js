// Buttons that change the app. Each reports the outcome that the gateway confirms.

import { buildRunPath, getJson, postJson } from "./api.js";
import { h } from "./dom.js";
import { summarizeTraceback } from "./format.js";
import { requestRefresh, requestRender } from "./state.js";

const TOAST_DURATION_MS = 5000;
const ERROR_TOAST_DURATION_MS = 12_000;
const RETRY_WAIT_SECONDS = 3;
const pendingActionKeys = new Set();

export function showToast(text, status = "done") {
  const toast = h("div.toast", { "data-status": status }, text);
  document.getElementById("toasts").append(toast);
  setTimeout(() => toast.remove(), status === "failed" ? ERROR_TOAST_DURATION_MS : TOAST_DURATION_MS);
}

/** Render a button that calls `perform` once at a time for `key`, after the user accepts `confirmation`, if there is one. */
export function renderActionButton({ key, label, className, confirmation, perform }) {
  async function onclick(event) {
    event.preventDefault();
    if (event.detail > 1 || (confirmation && !confirm(confirmation))) return;
    pendingActionKeys.add(key);
    requestRender();
    try {
      await perform();
    } catch (error) {
      showToast(error.message, "failed");
    }
    pendingActionKeys.delete(key);
    requestRefresh();
  }
  return h("button.button", { type: "button", onclick, class: className, "data-key": key, disabled: pendingActionKeys.has(key) }, label);
}

/** Wait briefly for a run that has just been retried, and report its status. */
export async function reportRetryOutcome(runId) {
  requestRefresh();
  const { status, errors } = await getJson(`${buildRunPath(runId)}/result`, { wait: RETRY_WAIT_SECONDS });
  if (status === "failed") showToast(`The retry of ${runId} failed again. ${summarizeTraceback(errors.at(-1)?.detail ?? "")}`, status);
  else showToast(status ? `The retry of ${runId} has ended as ${status}.` : `The run ${runId} is reopened, and has not ended yet.`, status ?? "running");
}

export async function retryRun(runId) {
  await postJson(`${buildRunPath(runId)}/retry`);
  await reportRetryOutcome(runId);
}

export async function cancelRun(runId) {
  await postJson(`${buildRunPath(runId)}/cancel`);
  const [{ status }] = (await getJson("runs", { id: runId })).runs;
  if (status === "cancelled") showToast("The run is cancelled.");
  else showToast(`The run had already ended as ${status}.`, "waiting");
}
