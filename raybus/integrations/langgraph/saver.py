"""A LangGraph checkpointer that stores its threads in a session's state."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from raybus.integrations.langgraph import checkpoints as stored_form
from raybus.integrations.langgraph.checkpoints import (
    CheckpointKey,
    Checkpoints,
    StoredChannel,
    StoredCheckpoint,
    StoredWrite,
    encode_struct,
)
from raybus.integrations.langgraph.values import decode_value, encode_value


class JournalSaver(BaseCheckpointSaver[int]):
    """A checkpointer on `checkpoints`, a field of a `State`. What it writes is journaled when the turn commits.

    The thread whose id is `session` is stored without its id, so that a fork of the session continues it.
    """

    def __init__(
        self, checkpoints: Checkpoints, session: str | None = None, *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        self.store = checkpoints
        self._session = session

    def get_thread(self, thread_id: object) -> str:
        """Return the name under which the thread `thread_id` is stored."""
        return "" if str(thread_id) == self._session else f"#{thread_id}"

    def _get_key(self, config: RunnableConfig) -> CheckpointKey:
        """Return the key that `config` names. Its id is empty if `config` has none."""
        configurable = config["configurable"]
        thread = self.get_thread(configurable["thread_id"])
        return CheckpointKey(thread, configurable.get("checkpoint_ns", ""), get_checkpoint_id(config) or "")

    def _resolve_key(self, config: RunnableConfig) -> CheckpointKey:
        """Return the key that `config` names, which by default is that of the latest checkpoint."""
        key = self._get_key(config)
        return key if key.id else next((each for each in stored_form.list_keys(self.store) if each[:2] == key[:2]), key)

    def _build_config(self, key: CheckpointKey) -> RunnableConfig:
        thread_id = key.thread[1:] if key.thread else self._session
        return {"configurable": {"thread_id": thread_id, "checkpoint_ns": key.namespace, "checkpoint_id": key.id}}

    def _load_items(self, keys: Sequence[str]) -> builtins.list[Any]:
        return [decode_value(self.serde, self.store.items[key]) for key in keys]

    def _encode_items(self, values: Sequence[object], subject: str) -> builtins.list[str]:
        return [encode_value(self.serde, value, subject) for value in values]

    def _set_entry(self, table: str, key: str, text: str) -> None:
        getattr(self.store, table)[key] = text

    def _load_channel(self, channel: StoredChannel) -> Any:
        keys = channel.list_keys()
        return self._load_items(keys) if channel.is_list else decode_value(self.serde, self.store.items[keys[0]])

    def _load_writes(self, writes: Sequence[StoredWrite]) -> builtins.list[tuple[str, str, Any]]:
        return [(write.task_id, write.channel, decode_value(self.serde, write.value)) for write in writes]

    def _load_tuple(self, key: CheckpointKey, stored: StoredCheckpoint) -> CheckpointTuple:
        checkpoint = decode_value(self.serde, stored.checkpoint)
        checkpoint["channel_values"] = {name: self._load_channel(each) for name, each in stored.channels.items()}
        return CheckpointTuple(
            self._build_config(key),
            checkpoint,
            decode_value(self.serde, stored.metadata),
            self._build_config(key._replace(id=stored.parent_id)) if stored.parent_id else None,
            self._load_writes(stored_form.list_writes(self.store, key)),
        )

    def _load_metadata(self, key: CheckpointKey) -> Any:
        return decode_value(self.serde, stored_form.decode_checkpoint(self.store.checkpoints[key.encode()]).metadata)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        key = self._resolve_key(config)
        stored = stored_form.find_checkpoint(self.store, key)
        return None if stored is None else self._load_tuple(key, stored)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        query = self._get_key(config) if config else None
        before_id = get_checkpoint_id(before) if before else None
        has_namespace = config and config["configurable"].get("checkpoint_ns") is not None

        def is_match(key: CheckpointKey) -> bool:
            if query and (key.thread != query.thread or query.id not in ("", key.id)):
                return False
            if (query and has_namespace and key.namespace != query.namespace) or (before_id and key.id >= before_id):
                return False
            return all(self._load_metadata(key).get(name) == value for name, value in (filter or {}).items())

        for key in islice((key for key in stored_form.list_keys(self.store) if is_match(key)), limit):
            yield self._load_tuple(key, stored_form.decode_checkpoint(self.store.checkpoints[key.encode()]))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """Unlike the inherited method, this decodes no other channel of the ancestors."""
        histories: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
        remaining_names = set(channels)
        for key, stored in islice(stored_form.iterate_ancestors(self.store, self._resolve_key(config)), 1, None):
            writes = [write for write in stored_form.list_writes(self.store, key) if write.channel in remaining_names]
            for write in reversed(self._load_writes(writes)):
                histories[write[1]]["writes"].append(write)
            for name in remaining_names & stored.channels.keys():
                histories[name]["seed"] = self._load_channel(stored.channels[name])
            remaining_names -= stored.channels.keys()
            if not remaining_names:
                break
        for history in histories.values():
            history["writes"].reverse()
        return histories

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        parent_key, values = self._get_key(config), checkpoint["channel_values"]
        key, parent = parent_key._replace(id=checkpoint["id"]), stored_form.find_checkpoint(self.store, parent_key)
        old_channels = parent.channels if parent else {}
        channels: dict[str, StoredChannel] = {}
        new_items: dict[str, str] = {}
        for name, value in values.items():
            if name in old_channels and name not in new_versions:
                channels[name] = old_channels[name]
                continue
            series = blake2b(encode_struct((*key[:2], name)).encode(), digest_size=6).hexdigest()
            texts = self._encode_items(value if type(value) is list else [value], f"The channel {name!r}")
            ranges, items = stored_form.match_texts(self.store, series, texts, old_channels.get(name))
            channels[name] = StoredChannel(series, ranges, type(value) is list)
            new_items |= items
        stored = StoredCheckpoint(
            parent.parent_id if parent and parent_key == key else parent_key.id or None,
            encode_value(self.serde, {**checkpoint, "channel_values": {}}, "The checkpoint"),
            encode_value(self.serde, get_checkpoint_metadata(config, metadata), "The checkpoint's metadata"),
            channels,
        )
        for item_key, text in new_items.items():
            self._set_entry("items", item_key, text)
        self._set_entry("checkpoints", key.encode(), encode_struct(stored))
        return self._build_config(key)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        key, lines = self._get_key(config).encode(), []
        for index, (channel, value) in enumerate(writes):
            text = encode_value(self.serde, value, f"A write to the channel {channel!r}")
            lines.append(
                encode_struct(StoredWrite(task_path, task_id, WRITES_IDX_MAP.get(channel, index), channel, text))
            )
        self._set_entry("writes", key, "\n".join([self.store.writes.get(key, ""), *lines]))

    def delete_thread(self, thread_id: str) -> None:
        self.prune([thread_id], strategy="delete")

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """With `keep_latest`, keep each namespace's latest checkpoint and the ancestors that a `DeltaChannel` needs."""
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"strategy must be 'keep_latest' or 'delete', got {strategy!r}.")
        threads = set(map(self.get_thread, thread_ids))
        if strategy == "delete":
            self.store.cancelled_runs = [run for run in self.store.cancelled_runs if run.thread not in threads]
        keys = [key for key in stored_form.list_keys(self.store) if key.thread in threads]
        latest_keys = {key[:2]: key for key in reversed(keys)} if strategy == "keep_latest" else {}
        retained_keys = {key for latest_key in latest_keys.values() for key in self._iterate_needed_keys(latest_key)}
        stored_form.delete_checkpoints(self.store, [key for key in keys if key not in retained_keys])

    def _iterate_needed_keys(self, latest_key: CheckpointKey) -> Iterator[CheckpointKey]:
        """Yield `latest_key`, and the keys of its ancestors back to a snapshot of each `DeltaChannel`."""
        delta_names = set(self._load_metadata(latest_key).get("counters_since_delta_snapshot") or ())
        for key, stored in stored_form.iterate_ancestors(self.store, latest_key):
            yield key
            delta_names -= stored.channels.keys()
            if not delta_names:
                return

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for checkpoint in self.list(config, filter=filter, before=before, limit=limit):
            yield checkpoint

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self.get_delta_channel_history(config=config, channels=channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self.put(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        self.delete_thread(thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self.prune(thread_ids, strategy=strategy)
