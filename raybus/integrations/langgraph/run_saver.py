"""The checkpointer of one `run_graph` call."""

from collections.abc import Callable, Sequence
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from raybus.actors.serialization import compute_fingerprint
from raybus.integrations.langgraph import checkpoints as stored_form
from raybus.integrations.langgraph.checkpoints import Checkpoints
from raybus.integrations.langgraph.saver import JournalSaver
from raybus.integrations.langgraph.values import ItemTracker, encode_value


class RunSaver(JournalSaver):
    """Decodes and encodes only the items that `tracker` lacks.

    It calls `on_change(table, key, text)` before it sets an entry of a field of `checkpoints`.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        session: str,
        serde: SerializerProtocol | None,
        tracker: ItemTracker,
        on_change: Callable[[str, str, str], None],
    ) -> None:
        super().__init__(checkpoints, session, serde=serde)
        self.tracker = tracker
        self._on_change = on_change

    def _load_items(self, keys: Sequence[str]) -> list[Any]:
        return self.tracker.load_items(self.serde, keys, self.store.items)

    def _encode_items(self, values: Sequence[object], subject: str) -> list[str]:
        return [
            encode_value(self.serde, value, subject) if item is None else item.text
            for value, item in zip(values, self.tracker.match_items(values), strict=True)
        ]

    def _set_entry(self, table: str, key: str, text: str) -> None:
        self._on_change(table, key, text)
        super()._set_entry(table, key, text)

    def hash_item_keys(self, thread_id: str) -> str:
        """Return a hash of the keys of the list items in the latest checkpoint of `thread_id`."""
        stored = stored_form.find_checkpoint(self.store, self._resolve_key({"configurable": {"thread_id": thread_id}}))
        channels = stored.channels.values() if stored else ()
        return compute_fingerprint({each.series: each.ranges for each in channels if each.is_list and each.ranges})

    def finish_run(self, thread_id: str) -> None:
        """Delete the checkpoints of `thread_id` that no later run can read, and cache the decoded items."""
        self.prune([thread_id])
        thread = self.get_thread(thread_id)
        keys = [key for key in stored_form.list_keys(self.store) if key.thread == thread]
        latest_id = next((key.id for key in keys if not key.namespace), None)
        # A namespace with a task's id belongs to one call of a subgraph, which only its parent checkpoint can resume.
        stored_form.delete_checkpoints(
            self.store,
            [
                key
                for key in keys
                if ":" in key.namespace and self._load_metadata(key).get("parents", {}).get("") != latest_id
            ],
        )
        self.tracker.release_items(self.store.items)
