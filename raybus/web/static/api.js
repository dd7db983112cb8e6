// HTTP client for the gateway. Paths are relative, so the console works under any mount path.

const TOKEN_STORAGE_KEY = "raybus.token " + location.pathname;
const REQUEST_TIMEOUT_MS = 30_000;

export const setToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
export const hasToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;
export const buildRunPath = (runId) => "runs/" + encodeURIComponent(runId);
/** A schedule takes such a topic only to report that it could not build its message. */
export const isScheduleTopic = (topic) => topic.startsWith("raybus.schedule.");
export const buildSessionPath = (session) => "sessions/" + encodeURIComponent(session);

/** Like `JSON.parse`, but a number that a double would change, such as 1.10 or 2^63 + 1, keeps its text. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, { source }) => (typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value));

/** Parse a response. Only the app's own values, which are under `payload`, need their exact numbers. */
function parseResponse(text) {
  const restoreNumbers = (value) => {
    if (JSON.isRawJSON(value)) return Number(value.rawJSON);
    for (const name of value && typeof value === "object" ? Object.keys(value) : []) {
      if (name !== "payload") value[name] = restoreNumbers(value[name]);
    }
    return value;
  };
  return restoreNumbers(parseJson(text));
}

/** Append `query` to `path`, omitting parameters that are null, undefined or empty. An empty `error_type` is a filter. */
export function buildUrl(path, query = {}) {
  const parameters = Object.entries(query).filter(([name, value]) => value != null && (value !== "" || name === "error_type"));
  return parameters.length ? `${path}?${new URLSearchParams(parameters)}` : path;
}

/** Return a successful response. Throws an `Error`, which has `status` if the gateway responded. */
async function fetchResponse(url, { headers, signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options } = {}) {
  const authorization = hasToken() && { Authorization: "Bearer " + sessionStorage.getItem(TOKEN_STORAGE_KEY) };
  const response = await fetch(url, { ...options, signal, headers: { ...authorization, ...headers } }).catch(() => {
    throw new Error("The gateway did not respond. Check that the app is still running.");
  });
  if (response.ok) return response;
  const content = await response.json().catch(() => null);
  throw Object.assign(new Error(content?.detail ?? `The gateway returned HTTP status ${response.status}.`), { status: response.status });
}

async function sendRequest(path, query, options, parse = parseResponse) {
  const text = await (await fetchResponse(buildUrl(path, query), options)).text();
  return text ? parse(text) : null;
}

export const getJson = (path, query) => sendRequest(path, query);
export const postJson = (path, query, body, options) => sendRequest(path, query, { method: "POST", body: JSON.stringify(body), ...options });
export const deleteResource = (path, query) => sendRequest(path, query, { method: "DELETE", signal: null });
/** Return the JSON Schema of each topic, with exact numbers. */
export const getTopicSchemas = (query) => sendRequest("topics", query, undefined, parseJson);

/** Like `getJson`, but return null for status 404. */
export const getOptionalJson = (path, query) => getJson(path, query).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/** Yield the `name` and the `data` text of each server-sent event at `path`. `EventSource` cannot send the token. */
export async function* readEventStream(path, signal) {
  const reader = (await fetchResponse(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let remainder = "";
  for (let result; !(result = await reader.read()).done; ) {
    const frames = (remainder + result.value).split("\n\n");
    remainder = frames.pop();
    for (const match of frames.map((frame) => frame.match(/\nevent: (\w+)\ndata: (.*)/s))) {
      if (match) yield { name: match[1], data: match[2] };
    }
  }
}
