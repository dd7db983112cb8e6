"""A conversation that can be stored in a `State`, and the SDK's `Session` on it."""

import json
from collections.abc import Sequence

from agents import SessionABC, TResponseInputItem
from pydantic import BaseModel

from raybus.actors.validation import require_int
from raybus.model_calls.records import encode_json


class History(BaseModel):
    """A conversation, for a field of a `State`. `run_agent(..., history=)` reads and extends it."""

    entries: list[str] = []
    """The JSON of each of the SDK's input items."""

    @property
    def items(self) -> list[TResponseInputItem]:
        """A copy of the items. Assign to it to change them."""
        return _decode_entries(self.entries)

    @items.setter
    def items(self, items: Sequence[TResponseInputItem]) -> None:
        self.entries = list(map(encode_json, items))

    def trim(self, prompts: int) -> None:
        """Keep only the last `prompts` user messages, the items after them, and the system and developer messages."""
        prompts, roles = require_int("prompts", prompts), [item.get("role") for item in self.items]
        start_indexes = [index for index, role in enumerate(roles) if role == "user"]
        if len(start_indexes) > prompts:
            self.entries = [
                entry
                for index, entry in enumerate(self.entries)
                if index >= start_indexes[-prompts] or roles[index] in ("system", "developer")
            ]


class HistorySession(SessionABC):
    """Reads and changes `history`, which is saved only if the turn completes."""

    def __init__(self, history: History, session_id: str) -> None:
        self._history = history
        self.session_id = session_id

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        entries = self._history.entries
        return _decode_entries(entries if limit is None else entries[max(len(entries) - limit, 0) :])

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        self._history.entries = [*self._history.entries, *map(encode_json, items)]

    async def pop_item(self) -> TResponseInputItem | None:
        return _decode_entries([self._history.entries.pop()])[0] if self._history.entries else None

    async def clear_session(self) -> None:
        self._history.entries = []


def _decode_entries(entries: Sequence[str]) -> list[TResponseInputItem]:
    items: list[TResponseInputItem] = json.loads(f"[{','.join(entries)}]")
    return items
