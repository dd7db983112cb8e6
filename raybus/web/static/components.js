// UI components that several pages share.

import { buildRunPath, buildSessionPath } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatDateTime, formatQuantity, formatRelativeTime, formatValue, isContainer } from "./format.js";
import { buildHref, getQuery, readStored, updateQuery, writeStored } from "./state.js";

const MAX_HIGHLIGHTED_JSON_LENGTH = 50_000;
const MAX_FORMATTED_ITEM_COUNT = 200;
const SEARCH_DELAY_MS = 250;
const ICON_PATHS = {
  overview: "M9 3h6v5H9zM3 16h6v5H3zM15 16h6v5h-6zM12 8v4M6 16v-4h12v4",
  runs: "M3 5h9M7 12h14M11 19h7",
  warning: "M12 3 2 20h20zM12 10v4M12 17v.01",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1 3h6l1-3h5",
  supervisor: "M12 3 4 6v6c0 4 3 8 8 9 5-1 8-5 8-9V6z",
  broker: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5v.01M8 16.5v.01",
  agent: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  human: "M8 8a4 4 0 1 0 8 0 4 4 0 1 0-8 0M4 21c0-8 16-8 16 0",
  observer: "M2 12c5-9 15-9 20 0-5 9-15 9-20 0M9 12a3 3 0 1 0 6 0 3 3 0 1 0-6 0",
  timer: "M3 12a9 9 0 1 0 18 0 9 9 0 1 0-18 0M12 7v5l3 2",
  join: "M3 6h4l6 6h8M3 18h4l6-6M18 9l3 3-3 3",
  output: "M4 12h15M13 6l6 6-6 6",
  reply: "M9 5 4 10l5 5M4 10h10a6 6 0 0 1 6 6v3",
  spawn: "M7 17 17 7M8 7h9v9",
  retry: "M4 12a8 8 0 1 0 3-6L4 9M4 4v5h5",
  check: "M4 12l5 6L20 6",
  session: "M4 5h16v11h-9l-4 4v-4H4z",
  usage: "M5 20v-8M12 20V4M19 20V9",
  fork: "M6 4v16M6 14c0-5 12-1 12-10",
  plus: "M12 5v14M5 12h14",
};

export const renderIconPath = (name, attributes = {}) => h("path.icon-path", { d: ICON_PATHS[name], ...attributes });
export const renderIcon = (name) => h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, renderIconPath(name));
export const renderStatusPill = (status, text = status) => h("span.pill", { "data-status": status }, text);
export const renderRunLink = (runId, text = runId) => h("a.id", { href: "#/" + buildRunPath(runId), title: runId }, text);
export const renderEmptyState = (iconName, title, ...text) => h("div.empty", renderIcon(iconName), h("h3", title), h("p", text));
export const renderCard = (title, ...content) => h("section.card", title && h("h2", title), content);
export const renderPageHeader = (title, subtitle, ...actions) => h("header", h("div", h("h1", title), h("p", subtitle)), actions);

export const renderTimestamp = (timestamp) =>
  h("time", { datetime: timestamp, title: formatDateTime(timestamp) }, formatRelativeTime(timestamp));

/** Render a description list of the `properties` whose value is not null or undefined. */
export const renderProperties = (properties) =>
  h("dl.properties", Object.entries(properties).map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))));

export const renderSessionLink = (run) =>
  run.session === `run:${run.run ?? run.id}` ? null : h("a.truncated", { href: "#/" + buildSessionPath(run.session) }, run.session);

/** Render a table of `rows`, each `{key, cells}`. A `#` prefix in `columnTitles` marks a numeric, right-aligned column. */
export function renderTable(columnTitles, rows) {
  const getCellAttributes = (index) =>
    ({ class: columnTitles[index].startsWith("#") && "number", "data-title": columnTitles[index].replace("#", "") });
  const headerRow = h("tr", columnTitles.map((title, index) => h("th", getCellAttributes(index), title.replace("#", ""))));
  const bodyRows = rows.map(({ key, cells }) =>
    h("tr", { "data-key": key }, cells.map((cell, index) => h("td", getCellAttributes(index), cell))));
  return h("div.scroll", h("table", h("thead", headerRow), h("tbody", { "data-rows": true }, bodyRows)));
}

/** Render a card whose `data-rows` do not move under the pointer. A list with another `key` replaces it at once. */
export const renderListCard = (key, ...content) => h("section.card", { "data-list": true, "data-key": JSON.stringify(key) }, content);

/** Render links to the first, previous and next page. The query parameter `name` holds the cursor. */
export function renderPagination(nextCursor, name = "cursor") {
  const cursor = getQuery()[name];
  const renderLink = (text, linkCursor, onclick) => h("a.button", { href: buildHref({ [name]: linkCursor }), onclick }, text);
  const getStorageKey = (pageCursor) => "previous " + buildHref({ [name]: pageCursor });
  const previousCursor = cursor && readStored(getStorageKey(cursor));
  return (cursor || nextCursor) &&
    h("footer", cursor && renderLink("First", null), previousCursor && renderLink("Previous", previousCursor),
      nextCursor && renderLink("Next", nextCursor, () => writeStored(getStorageKey(nextCursor), cursor)));
}

/** Render one tab for each value of the query parameter `name`. `titlesByValue` has the default under the empty string. */
export const renderTabs = (name, titlesByValue) =>
  h("div.tabs", Object.entries(titlesByValue).map(([value, title]) =>
    h("a", { href: buildHref({ [name]: value, cursor: null }), "aria-current": (getQuery()[name] ?? "") === value && "true" }, title)));

export const renderSearchInput = (name, label) =>
  h("input.search", {
    type: "search", placeholder: label, "aria-label": label, "data-key": name, value: getQuery()[name] ?? "", maxlength: 200,
    oninput: (event) => updateQuery({ [name]: event.target.value, cursor: null }, SEARCH_DELAY_MS),
  });

export function renderSelectFilter(name, label, values) {
  const value = getQuery()[name] ?? "";
  const onchange = (event) => updateQuery({ [name]: event.target.value, cursor: null });
  return h("select", { "aria-label": label, "data-key": name, value, onchange },
    [...new Set(["", ...values, value])].map((choice) => h("option", { value: choice }, choice || `Any ${label.toLowerCase()}`)));
}

/** Render a `details` element, which stays open across navigation and reloads. `key` is unique within the app. */
export function renderDisclosure(selector, key, summary, renderContent) {
  const isOpen = readStored("open " + key) === true;
  function ontoggle({ target }) {
    if (target.open !== isOpen) writeStored("open " + key, target.open || undefined, { shouldRender: true });
  }
  return h(selector, { "data-key": key, open: isOpen, ontoggle }, h("summary", summary), isOpen && renderContent());
}

export function renderJson(value) {
  const text = JSON.stringify(value, null, 2);
  if (text.length > MAX_HIGHLIGHTED_JSON_LENGTH) return h("pre", text);
  const tokens = text.split(/("(?:[^"\\]|\\.)*":?)/);
  return h("pre", tokens.map((token, index) => (index % 2 ? h(token.endsWith(":") ? "span.key" : "span.string", token) : token)));
}

/** Render a JSON value as nested fields, with strings unescaped. Fields that differ from `baseline`, if given, are marked. */
export function renderValue(value, baseline) {
  if (!isContainer(value) || !Object.keys(value).length) {
    return typeof value === "string" && value ? h("span.text", value) : h("code.literal", JSON.stringify(value));
  }
  if (Object.keys(value).length > MAX_FORMATTED_ITEM_COUNT) return renderJson(value);
  return h("dl.value", Object.entries(value).map(([name, item]) => {
    const baselineItem = isContainer(baseline) ? baseline[name] : undefined;
    const isNested = isContainer(item) && Object.keys(item).length > 0;
    const isChanged = baseline !== undefined && !(isNested && isContainer(baselineItem)) && formatValue(item) !== formatValue(baselineItem);
    return h("div", { class: [isNested && "nested", isChanged && "changed"].filter(Boolean).join(" ") },
      h("dt", name), h("dd", renderValue(item, isChanged ? undefined : baselineItem)));
  }));
}

/** Render a payload. `truncationHint` is shown only if the gateway truncated it, and `baseline` is as for `renderValue`. */
export function renderPayload({ payload, clipped, size }, truncationHint, baseline) {
  if (!clipped) return h("div.payload", renderValue(payload, baseline));
  const text = payload.replace(/\\(.)/g, (escape, character) => ({ n: "\n", t: "\t" })[character] ?? escape);
  return [h("pre", text + "…"), h("p.hint", `The start of ${formatCount(size)} bytes. `, truncationHint)];
}

/** Render a traceback. Stack frames scroll horizontally, so that their carets stay aligned; other lines wrap. */
export const renderTraceback = (text) =>
  h("pre.traceback", text.split(/((?:^ .*\n)+)/m).map((segment, index) => (index % 2 ? h("span.frames", segment) : segment)));

export function renderFailure({ state, reason, agent, attempts, detail }) {
  const title = [renderStatusPill(state, reason), `${state}, in ${agent}`, attempts > 1 && `, ${formatQuantity(attempts, "attempt")}`];
  return h("div.failure", h("p", title), renderTraceback(detail));
}

export const renderTile = (title, text, attributes = {}) =>
  h(attributes.href ? "a.card.tile" : "div.card.tile", attributes, h("span", title), h("strong", text));
