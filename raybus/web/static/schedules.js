// The schedules page.

import { getJson } from "./api.js";
import { renderCard, renderEmptyState, renderPageHeader, renderRunLink, renderStatusPill, renderTable } from "./components.js";
import { h } from "./dom.js";
import { formatDateTime, formatDuration } from "./format.js";

async function addLastStatus(schedule) {
  const [lastRun] = schedule.last_run ? (await getJson("runs", { id: schedule.last_run })).runs : [];
  return { ...schedule, lastStatus: lastRun?.status };
}

function buildRow({ name, cron, every, timezone, next_at: nextAt, last_run: lastRun, lastStatus }) {
  const remainingSeconds = (Date.parse(nextAt) - Date.now()) / 1000;
  const cells = [
    h("strong", name),
    cron ? h("span", h("code", cron), " ", h("small", timezone)) : "every " + formatDuration(every),
    h("span", formatDateTime(nextAt), " ", h("small", remainingSeconds > 0 ? "in " + formatDuration(remainingSeconds) : "due")),
    lastRun ? renderRunLink(lastRun) : h("small", "no run yet"),
    lastRun && renderStatusPill(lastStatus ?? "deleted"),
  ];
  return { key: name, cells };
}

export const schedulesPage = {
  load: async () => Promise.all((await getJson("schedules")).map(addLastStatus)),
  render: (schedules) => [
    renderPageHeader("Schedules", "Each firing is a run of its own. Times are in this browser's time zone."),
    renderCard(null, schedules.length
      ? renderTable(["Schedule", "Rule", "Next", "Last run", "Status"], schedules.map(buildRow))
      : renderEmptyState("timer", "No schedules", "Add a Schedule to the App to start runs at fixed times.")),
  ],
};
