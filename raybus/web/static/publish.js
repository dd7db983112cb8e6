// The page that starts a run, and the button that leads to it.

import { buildRunPath, getTopicSchemas, isScheduleTopic, postJson } from "./api.js";
import { renderCard, renderEmptyState, renderIcon, renderPageHeader } from "./components.js";
import { h } from "./dom.js";
import { renderMessageForm } from "./form.js";

const OPTIONS = { session: { title: "Session" }, tenant: { title: "Tenant" } };

export const renderNewRunButton = () => h("a.button.primary", { href: "#/publish" }, renderIcon("plus"), "New run");

async function sendMessage({ topic, payload, options, idempotencyKey }) {
  const run = await postJson("topics/" + encodeURIComponent(topic), options, payload, { headers: { "Idempotency-Key": idempotencyKey } });
  location.hash = "#/" + buildRunPath(run.id);
}

export const publishPage = {
  load: () => getTopicSchemas({ publishable: true }),
  render(schemas, { appStatus }) {
    const topics = [...new Set([...appStatus.entries, ...Object.keys(schemas)])]
      .filter((topic) => Object.hasOwn(schemas, topic) && !isScheduleTopic(topic));
    return h("div.narrow", renderPageHeader("New run", "Sending the same message again after an error starts no second run."),
      renderCard(null, topics.length
        ? h("div.body", renderMessageForm({ key: "publish", topics, schemas, options: OPTIONS, submitLabel: "Publish", sendMessage }))
        : renderEmptyState("runs", "Nothing to publish", "No handler takes a named topic.")));
  },
};
