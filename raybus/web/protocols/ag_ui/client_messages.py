"""Mirrors the messages of an AG-UI client. Each change yields the events that make the client apply it too."""

from collections.abc import Iterable, Iterator

from ag_ui import core

Events = Iterator[core.BaseEvent]


class ClientMessages:
    """The messages of one client, starting from those of its input."""

    def __init__(self, messages: Iterable[core.Message]) -> None:
        self.by_id = {message.id: message for message in messages}
        """A message's content may be stale. `get_text` returns the current one."""
        self._appended_texts: dict[str, list[str]] = {}
        self._open_ids: dict[str, None] = {}
        """The text messages that have started and not ended."""
        self._tool_call_ids = self._collect_tool_call_ids()

    def _collect_tool_call_ids(self) -> set[str]:
        assistant_messages = (message for message in self.by_id.values() if isinstance(message, core.AssistantMessage))
        return {call.id for message in assistant_messages for call in message.tool_calls or ()}

    def has_tool_call(self, call_id: str) -> bool:
        """Return whether a message has the tool call `call_id`."""
        return call_id in self._tool_call_ids

    def get_tool_call(self, message_id: str) -> core.ToolCall | None:
        """Return the first tool call of a message, if it has one."""
        message = self.by_id.get(message_id)
        return message.tool_calls[0] if isinstance(message, core.AssistantMessage) and message.tool_calls else None

    def get_text(self, message_id: str) -> str | None:
        """Return the content of an assistant's text message, and `None` for any other."""
        message = self.by_id.get(message_id)
        if not isinstance(message, core.AssistantMessage) or message.tool_calls:
            return None
        message.content = "".join([message.content or "", *self._appended_texts.pop(message_id, ())])
        return message.content

    def append_text(self, message_id: str, text: str) -> Events:
        """Append `text` to an assistant's message, which is created if it does not exist."""
        if message_id not in self._open_ids:
            self._open_ids[message_id] = None
            self.by_id.setdefault(message_id, core.AssistantMessage(id=message_id))
            yield core.TextMessageStartEvent(message_id=message_id, role="assistant")
        self._appended_texts.setdefault(message_id, []).append(text)
        yield core.TextMessageContentEvent(message_id=message_id, delta=text)

    def end_text(self, message_id: str) -> Events:
        """End a text message, if it is open."""
        if message_id in self._open_ids:
            del self._open_ids[message_id]
            yield core.TextMessageEndEvent(message_id=message_id)

    def end_all_texts(self) -> Events:
        """End the open text messages, as a client requires before a run finishes."""
        for message_id in list(self._open_ids):
            yield from self.end_text(message_id)

    def add_tool_call(self, message_id: str, call: core.ToolCall) -> Events:
        """Add an assistant's message that has only `call`."""
        self.by_id[message_id] = core.AssistantMessage(id=message_id, tool_calls=[call])
        self._tool_call_ids.add(call.id)
        yield core.ToolCallStartEvent(
            tool_call_id=call.id, tool_call_name=call.function.name, parent_message_id=message_id
        )
        yield core.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
        yield core.ToolCallEndEvent(tool_call_id=call.id)

    def add_tool_result(self, message: core.ToolMessage) -> Events:
        """Add the result of a tool call."""
        self.by_id[message.id] = message
        yield core.ToolCallResultEvent(
            message_id=message.id, tool_call_id=message.tool_call_id, content=message.content, role="tool"
        )

    def revise(self, removed_ids: Iterable[str], texts_by_id: dict[str, str]) -> Events:
        """Remove messages, and replace the content of text messages. Only a snapshot can do either."""
        for message_id in removed_ids:
            yield from self.end_text(message_id)
            del self.by_id[message_id]
            self._appended_texts.pop(message_id, None)
        for message_id, text in texts_by_id.items():
            self.by_id[message_id] = core.AssistantMessage(id=message_id, content=text)
            self._appended_texts.pop(message_id, None)
        for message_id in list(self._appended_texts):
            self.get_text(message_id)
        self._tool_call_ids = self._collect_tool_call_ids()
        yield core.MessagesSnapshotEvent(messages=[message.model_copy() for message in self.by_id.values()])
