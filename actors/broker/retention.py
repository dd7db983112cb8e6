"""Deletes the runs that ended more than `Plan.keep` seconds ago."""

import contextlib
from collections.abc import Callable

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.requests.queries import find_oldest_spawn_time
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import RaybusError
from raybus.actors.protocol.wire import GetOldestSpawnTime

_INITIAL_DELAY_SECONDS = 1.0
_MIN_INTERVAL_SECONDS = 0.25
_MAX_INTERVAL_SECONDS = 3_600


class RetentionTask:
    """Schedules and runs the purges of one shard.

    Only a spawned run's stored id prevents it from starting twice, so it is retained while any outbox may resend it.
    """

    def __init__(self, context: BrokerContext, shard: int, client: BrokerClient) -> None:
        self._context = context
        self._client = client
        self._other_shards = [index for index in range(client.shard_count) if index != shard]
        self._cutoff_time = 0.0
        self.is_due = False
        """Whether `purge_expired_runs` has work."""

    async def schedule_purges(self, wake_broker: Callable[[], None]) -> None:
        """Periodically set `is_due` and call `wake_broker`. No purge is scheduled while any shard is down."""
        client, delay_seconds = self._client, _INITIAL_DELAY_SECONDS
        with contextlib.suppress(RaybusError):  # The system has stopped.
            while True:
                await client.clock.sleep(delay_seconds)
                if (retention_seconds := self._context.routing.plan.keep) is None:  # A deploy can change it.
                    delay_seconds = _MAX_INTERVAL_SECONDS
                    continue
                now = client.clock.utc()
                spawn_times = [await client.query_shard(shard, GetOldestSpawnTime()) for shard in self._other_shards]
                spawn_times.append(find_oldest_spawn_time(self._context.projection))
                self._cutoff_time, self.is_due = min(now, *spawn_times) - retention_seconds, True
                wake_broker()
                delay_seconds = min(max(retention_seconds / 10, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)

    def purge_expired_runs(self) -> None:
        """Delete one batch of expired runs, between two commits. `is_due` stays set while more remain."""
        self.is_due = self._context.journal.purge(self._cutoff_time, self._context.now)
