// User state. It is in the URL or in the tab's session storage, and never only in the DOM, so it survives Back and a reload.

import { buildUrl } from "./api.js";

const STORAGE_KEY_PREFIX = `raybus ${location.pathname} `;
const storedValues = new Map();

/** Render the page again from the data that it has. */
export const requestRender = () => dispatchEvent(new Event("render"));
/** Load the page's data again after `delayMs`, and render it. */
export const requestRefresh = (delayMs = 0) => dispatchEvent(new CustomEvent("refresh", { detail: delayMs }));

export const getLocation = () => new URL("/" + location.hash.replace(/^#?\/*/, ""), location.origin);
export const getQuery = () => Object.fromEntries(getLocation().searchParams);
/** Return the current page's address with `overrides` in its query. */
export const buildHref = (overrides) => buildUrl("#" + getLocation().pathname, { ...getQuery(), ...overrides });

/** Change the query without adding a history entry, and refresh after `delayMs`. */
export function updateQuery(overrides, delayMs = 0) {
  history.replaceState(history.state, "", buildHref(overrides));
  requestRender();
  requestRefresh(delayMs);
}

export function readStored(key) {
  if (!storedValues.has(key)) storedValues.set(key, JSON.parse(sessionStorage.getItem(STORAGE_KEY_PREFIX + key)) ?? undefined);
  return storedValues.get(key);
}

/** Store `value`, or delete `key` if it is undefined. A value beyond the storage quota lasts until a reload. */
export function writeStored(key, value, { shouldRender = false } = {}) {
  storedValues.set(key, value);
  sessionStorage.removeItem(STORAGE_KEY_PREFIX + key);
  try {
    if (value !== undefined) sessionStorage.setItem(STORAGE_KEY_PREFIX + key, JSON.stringify(value));
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
  }
  if (shouldRender) requestRender();
}
