import pytest

from raybus import App, Limits, Message, TooLarge, testing
from raybus.actors.errors import RunIdConflict
from raybus.actors.protocol.wire import StartRun


class Reading(Message, topic="publisher.reading"):
    sensor: str
    value: int


def build_request(run_id, payload, session="plant"):
    return StartRun(
        call=0,
        run=run_id,
        topic=Reading.__topic__,
        payload=payload,
        wait=False,
        is_new_id=False,
        session=session,
        is_unvalidated=True,
    )


@pytest.mark.parametrize("shard_count", [1, 3])
async def test_publish_in_order_accepts_equal_duplicates_and_returns_each_rejection(shard_count):
    app = App("sensors", outputs=[Reading], shards=shard_count, limits=Limits(max_bytes=100))
    async with testing.start(app) as system:
        errors = await system.publisher.publish_in_order(
            [
                build_request("first", b'{"sensor":"a","value":1}'),
                build_request("first", b'{"value": 1, "sensor": "a"}'),
                build_request("first", b'{"sensor":"a","value":2}'),
                build_request("first", b'{"sensor":"a","value":1}', session="other"),
                build_request("large", b'{"sensor":"%s","value":1}' % (b"a" * 100)),
                build_request("last", b'{"sensor":"b","value":3}'),
            ]
        )
        runs = await system.runs()
        values = {run.id: (await run.result()).output.value for run in runs}
    assert [error and type(error) for error in errors] == [None, None, RunIdConflict, RunIdConflict, TooLarge, None]
    assert values == {"first": 1, "last": 3}
