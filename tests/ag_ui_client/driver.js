// Runs AG-UI's official client for tests/interfaces/test_ag_ui.py.
// Each input line starts a run. Each output line is one of its events, and the last is the client's state.

import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agentsByName = new Map();

function writeLine(value) {
  process.stdout.write(JSON.stringify(value) + "\n");
}

for await (const line of createInterface({ input: process.stdin })) {
  const { name, url, threadId, token, text, resume, abortAfter } = JSON.parse(line);
  if (!agentsByName.has(name)) agentsByName.set(name, new HttpAgent({ url, threadId }));
  const agent = agentsByName.get(name);
  agent.url = url;
  agent.headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (text) agent.addMessage({ id: `message-${agent.messages.length}`, role: "user", content: text });
  const onEvent = ({ event }) => {
    writeLine({ event });
    if (event.type === abortAfter) agent.abortRun();
  };
  let error = null;
  try {
    await agent.runAgent({ resume }, { onEvent });
  } catch (cause) {
    error = { message: cause.message, status: cause.status, payload: cause.payload };
  }
  writeLine({ error, messages: agent.messages, interrupts: agent.pendingInterrupts });
}
