// Text formatting for numbers, durations, timestamps and payloads.

const STANDARD_FORMAT = new Intl.NumberFormat("en");
const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const COST_FORMAT = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const SMALL_COST_FORMAT = new Intl.NumberFormat("en", { style: "currency", currency: "USD", minimumSignificantDigits: 2, maximumSignificantDigits: 2 });

export const formatCount = (count) => (count < 100_000 ? STANDARD_FORMAT : COMPACT_FORMAT).format(count);
export const formatRate = (perSecond) => COMPACT_FORMAT.format(perSecond) + "/s";
export const formatQuantity = (count, singular, plural = singular + "s") => `${formatCount(count)} ${count === 1 ? singular : plural}`;
export const truncateText = (text, maxLength) => (text.length > maxLength ? text.slice(0, maxLength - 1) + "…" : text);
export const getSecondsSince = (timestamp) => Math.max(0, (Date.now() - Date.parse(timestamp)) / 1000);

export const formatCost = (cost) => (cost == null ? "no price" : (cost > 0 && cost < 0.1 ? SMALL_COST_FORMAT : COST_FORMAT).format(cost));
export const formatDateTime = (timestamp) => new Date(timestamp).toLocaleString();
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const isContainer = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON(value);

/** Return one line with the values of a payload. A truncated payload is JSON text, whose keys and escapes are removed. */
export function formatPreview({ payload, clipped }) {
  if (clipped) return payload.replace(/^\{"\w+":"?/, "").replace(/"?,"\w+":"?/g, " · ").replace(/\\[nrt]/g, " ");
  return isContainer(payload) ? Object.values(payload).map(formatValue).join(" · ") : formatValue(payload);
}

export function formatDuration(seconds) {
  if (seconds < 0.01) return `${Math.max(0, seconds * 1000).toFixed(1)} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function formatRelativeTime(timestamp) {
  const seconds = getSecondsSince(timestamp);
  return seconds < 5 ? "just now" : seconds < 60 ? `${Math.round(seconds)} s ago` : `${formatDuration(seconds)} ago`;
}

/** Return the exception line of a failure's `detail`, or else its first line. An exception group gives its first leaf. */
export function summarizeTraceback(detail) {
  const blocks = detail.split("\nThe events that led here")[0].split(/^ +(?:\+-)?\+-+ \d+ -+$/m);
  const summaries = blocks.slice(blocks.length > 1 ? 1 : 0).map((block) => {
    const lines = block.replace(/^ +\| ?/gm, "").trim().split("\n");
    return lines.slice(lines.findLastIndex((line) => line.startsWith('  File "')) + 1).find((line) => /^\S/.test(line)) ?? lines[0];
  });
  return summaries.find((summary) => !/\(\d+ sub-exceptions?\)$/.test(summary)) ?? summaries[0];
}
