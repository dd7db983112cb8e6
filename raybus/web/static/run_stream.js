// Collects the text and the messages that a run's turns stream.

import { buildRunPath, readEventStream } from "./api.js";
import { requestRefresh, requestRender } from "./state.js";

const RENDER_DELAY_MS = 50;

/** Follows the event stream of one run, until `signal` aborts. */
export class RunStream {
  /** `{agent, attempt, parts}` for each turn that has streamed. A part is `{text}`, or `{topic, payload}` for a message. */
  turns = new Map();
  lostChunkCount = 0;
  /** Whether the last read received the stream's `end` event. Otherwise `turns` lacks the chunks that followed. */
  isComplete = false;
  #runId;
  #signal;
  #isReading = false;
  #renderTimer;

  constructor(runId, signal) {
    [this.#runId, this.#signal] = [runId, signal];
  }

  /** Read the stream from its start, unless a read is in progress. The text of an earlier read stays until chunks replace it. */
  async start() {
    if (this.#isReading) return;
    [this.#isReading, this.isComplete] = [true, false];
    // A browser allows six connections to a host, so a hidden tab gives its own up.
    const controller = new AbortController();
    document.addEventListener("visibilitychange", () => document.hidden && controller.abort(), { signal: controller.signal });
    const turns = new Map();
    this.lostChunkCount = 0;
    try {
      for await (const { name, data } of readEventStream(`${buildRunPath(this.#runId)}/events`, AbortSignal.any([this.#signal, controller.signal]))) {
        if (name === "chunk") this.#addChunk(turns, JSON.parse(data));
        else if (name === "gap") this.lostChunkCount += JSON.parse(data).lost;
        else if (name === "end") {
          this.isComplete = true;
          requestRefresh();
        }
      }
    } catch {
      // The page's next refresh reports a lost connection, and starts another read.
    }
    controller.abort();
    this.#isReading = false;
  }

  #addChunk(turns, chunk) {
    const key = `${chunk.event} ${chunk.agent}`;
    if (turns.get(key)?.attempt !== chunk.attempt) turns.set(key, { agent: chunk.agent, attempt: chunk.attempt, parts: [] });
    const { parts } = turns.get(key);
    if (chunk.data) parts.push(chunk.data);
    else if (parts.at(-1)?.text) parts.at(-1).text += chunk.text;
    else if (chunk.text) parts.push({ text: chunk.text });
    this.turns.set(key, turns.get(key));
    this.#renderTimer ??= setTimeout(() => {
      this.#renderTimer = undefined;
      requestRender();
    }, RENDER_DELAY_MS);
  }
}
