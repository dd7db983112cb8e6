// The application shell: routing, the login form, scroll restoration, and the single timer that refreshes the current page.
//
// A page is `{load(context), render(data, context)}`, and keeps no state in the DOM. `context` has the `query`, the `id` in the
// path, the `appStatus` and the `turnRates`, and a `cache` and an abort `signal` that last while the path is unchanged.

import { getJson, hasToken, setToken } from "./api.js";
import { renderIcon } from "./components.js";
import { deadLettersPage } from "./dead_letters.js";
import { h, holdListUnderPointer, patchChildren } from "./dom.js";
import { formatCount } from "./format.js";
import { inboxPage } from "./inbox.js";
import { overviewPage, TurnRateTracker } from "./overview.js";
import { publishPage } from "./publish.js";
import { runPage } from "./run.js";
import { runListPage } from "./runs.js";
import { schedulesPage } from "./schedules.js";
import { sessionListPage, sessionPage } from "./sessions.js";
import { getLocation, getQuery, readStored, writeStored } from "./state.js";
import { supervisorsPage } from "./supervisors.js";
import { usagePage } from "./usage.js";

const POLL_INTERVAL_MS = 2000;
const MAX_POLL_INTERVAL_MS = 6000;
/** The pause after a refresh is this multiple of its duration, so that a costly search takes little of a broker's time. */
const POLL_PAUSE_FACTOR = 25;
const UNRESPONSIVE_AFTER_MS = 4000;
const ROUTES = {
  "": { title: "Overview", icon: "overview", page: overviewPage },
  runs: { title: "Runs", icon: "runs", page: runListPage, itemPage: runPage },
  inbox: { title: "Inbox", icon: "inbox", page: inboxPage, badgeField: "requests", badgeStatus: "waiting" },
  "dead-letters": { title: "Dead letters", icon: "warning", page: deadLettersPage, badgeField: "dead_letters", badgeStatus: "failed" },
  sessions: { title: "Sessions", icon: "session", page: sessionListPage, itemPage: sessionPage },
  usage: { title: "Usage", icon: "usage", page: usagePage },
  schedules: { title: "Schedules", icon: "timer", page: schedulesPage },
  supervisors: { title: "Supervisors", icon: "supervisor", page: supervisorsPage },
  publish: { title: "New run", page: publishPage },
};

const [sidebar, pageContainer, errorBanner] = ["sidebar", "page", "error-banner"].map((id) => document.getElementById(id));
const turnRates = new TurnRateTracker();
let view, appStatus, pollTimer, updatedAt;
/** The position to scroll to once the page has rendered. */
let pendingScrollY = null;
let connectionState = "Connecting";
let latestRefreshId = 0;

const canOpen = (route) => !appStatus?.approver || route === ROUTES.inbox;

function renderShell(errorMessage) {
  const links = Object.entries(ROUTES).filter(([, route]) => route.icon && canOpen(route)).map(([name, route]) =>
    h("a", { href: "#/" + name, "aria-current": route === view.route && "page" }, renderIcon(route.icon), h("span", route.title),
      appStatus?.[route.badgeField] > 0 && h("b", { "data-status": route.badgeStatus }, formatCount(appStatus[route.badgeField]))));
  patchChildren(sidebar,
    h("div.brand", h("img", { src: "console/icon.svg", alt: "" }), h("div", h("strong", appStatus?.app ?? "Console"), h("small", "raybus"))),
    h("nav", links),
    h("p.connection-state", { "data-status": connectionState === "Live" ? "done" : "waiting" }, connectionState));
  const staleNotice = connectionState !== "Live" && updatedAt && ` This page shows the state of ${updatedAt.toLocaleTimeString()}.`;
  patchChildren(errorBanner, errorMessage && [errorMessage, staleNotice]);
  document.title = [view.route.title, appStatus?.app ?? "raybus"].join(" · ");
}

function renderLoginForm() {
  function onsubmit(event) {
    event.preventDefault();
    appStatus = undefined;
    setToken(event.target.elements.token.value.trim());
    refreshPage();
  }
  return h("form.card.login", { onsubmit },
    h("h1", "Sign in"), h("p.hint", "Enter an operator's or an approver's token for this app's gateway."),
    h("label.field", h("span", "Token"),
      h("input", { name: "token", type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off", autofocus: true })),
    hasToken() && h("p.error", "That token was not accepted."), h("button.button.primary", "Continue"));
}

const buildContext = () => ({ ...view, query: getQuery(), appStatus, turnRates });

function renderPage() {
  if (connectionState === "Locked") return patchChildren(pageContainer, renderLoginForm());
  if (view.path !== getLocation().pathname) return;
  const content = "data" in view ? view.page.render(view.data, buildContext()) : h("p.empty", "Loading…");
  patchChildren(pageContainer, h("div", { "data-key": view.path }, content));
}

/** Return the app's status. An approver may not read it, and gets one with only their name. A user gets status 401. */
async function loadAppStatus() {
  if (appStatus?.approver) return appStatus;
  try {
    return await getJson("status");
  } catch (error) {
    if (error.status !== 403) throw error;
    const { name, role } = await getJson("me");
    if (role !== "approver") throw Object.assign(error, { status: 401 });
    return { approver: name, agents: [] };
  }
}

/** Load the app's status and the page's data, and schedule the next poll. A later call supersedes this one. */
async function refreshPage() {
  const [refreshId, startTime] = [++latestRefreshId, performance.now()];
  clearTimeout(pollTimer);
  if (document.hidden && appStatus) return;
  pollTimer = setTimeout(() => {
    connectionState = "Not responding";
    renderShell("The app is not responding.");
  }, UNRESPONSIVE_AFTER_MS);
  let data, refreshError;
  try {
    const loadedStatus = await loadAppStatus();
    if (refreshId !== latestRefreshId) return;
    appStatus = loadedStatus;
    if (!canOpen(view.route)) return location.replace("#/inbox");
    if (!appStatus.approver) turnRates.addSample(appStatus);
    data = await view.page.load?.(buildContext());
  } catch (error) {
    refreshError = error;
  }
  if (refreshId !== latestRefreshId) return;
  clearTimeout(pollTimer);
  const isUnauthorized = refreshError?.status === 401;
  connectionState = isUnauthorized ? "Locked" : !refreshError ? "Live" : refreshError.status < 500 ? "Not updating" : "Not connected";
  if (!refreshError) [view.data, updatedAt] = [data, new Date()];
  renderShell(!isUnauthorized && refreshError?.message);
  const pauseMs = Math.min(MAX_POLL_INTERVAL_MS, Math.max(POLL_INTERVAL_MS, POLL_PAUSE_FACTOR * (performance.now() - startTime)));
  if (!isUnauthorized) pollTimer = setTimeout(refreshPage, pauseMs);
  renderPage();
  if (!refreshError && pendingScrollY !== null) {
    scrollTo(0, pendingScrollY);
    pendingScrollY = null;
  }
}

function showCurrentRoute() {
  const path = getLocation().pathname;
  const isNewPath = path !== view?.path;
  const isNewPage = isNewPath || getQuery().cursor !== view.cursor;
  if (isNewPath) {
    const [, routeName, encodedId] = path.split("/");
    const route = Object.hasOwn(ROUTES, routeName) ? ROUTES[routeName] : ROUTES[""];
    const id = route.itemPage && encodedId && decodeURIComponent(encodedId.replace(/%(?![0-9a-f]{2})/gi, "%25"));
    const controller = new AbortController();
    view?.controller.abort();
    view = { path, route, id, page: id ? route.itemPage : route.page, cache: {}, controller, signal: controller.signal };
  }
  view.cursor = getQuery().cursor;
  if (!history.state) history.replaceState({ entryId: Math.random() }, "");
  // `history.state` changes before `hashchange`, so a late scroll event would save the old page's position in the new entry.
  view.scrollKey = "scroll " + history.state.entryId;
  pendingScrollY = readStored(view.scrollKey) ?? (isNewPage ? 0 : scrollY);
  renderShell();
  renderPage();
  refreshPage();
}

function saveScrollPosition() {
  if (pendingScrollY === null) writeStored(view.scrollKey, scrollY);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", showCurrentRoute);
addEventListener("render", renderPage);
addEventListener("refresh", (event) => {
  latestRefreshId++;
  clearTimeout(pollTimer);
  pollTimer = setTimeout(refreshPage, event.detail);
});
["scroll", "click", "pagehide"].forEach((name) => addEventListener(name, saveScrollPosition));
["pointermove", "pointerdown"].forEach((name) => addEventListener(name, holdListUnderPointer));
document.addEventListener("visibilitychange", () => connectionState !== "Locked" && refreshPage());
showCurrentRoute();
