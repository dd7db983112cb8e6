"""A run's tenant and priority are stored with it, and inherited by everything that it causes."""

import pytest

from raybus import Agent, App, Context, Message, on, testing


class Visit(Message):
    next_sessions: list[str] = []
    delay: float | None = None


def build_app(visits):
    class Visitor(Agent):
        @on
        async def record_visit(self, visit: Visit, ctx: Context) -> None:
            visits.append((ctx.session, ctx.tenant, ctx.priority))
            if visit.next_sessions:
                ctx.publish(Visit(next_sessions=visit.next_sessions[1:]), visit.delay, visit.next_sessions[0])

    return App("visits", Visitor, shards=2)


async def test_spawned_runs_inherit_tenant_and_priority_across_a_timer_and_a_broker_crash():
    visits = []
    async with testing.start(build_app(visits)) as system:
        await system.publish(Visit(next_sessions=["b", "c", "d"], delay=60), "a", tenant="acme", priority=-3)
        await system.settle()
        await system.crash("broker")
        await system.advance(61)
        await system.settle()
    assert visits == [(session, "acme", -3) for session in "abcd"]


async def test_run_and_map_pass_tenant_and_priority():
    visits = []
    async with testing.start(build_app(visits)) as system:
        await system.run(Visit(), "a")
        await system.run(Visit(), "a", tenant="acme")
        async for _ in system.map([Visit()], session=lambda _: "a", tenant="zeta", priority=2):
            pass
    assert visits == [("a", None, 0), ("a", "acme", 0), ("a", "zeta", 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 1.5}, "priority must be an integer, not 1.5"),
        ({"priority": "high"}, "priority must be an integer, not 'high'"),
        ({"priority": None}, "priority must be an integer, not None"),
        ({"priority": False}, "priority must be an integer, not False"),
        ({"priority": 2**70}, "priority must be at most 1,000,000"),
        ({"tenant": 7}, "tenant must be a string, not 7"),
        ({"tenant": ""}, "tenant must have 1 to 1,024 characters"),
    ],
)
async def test_invalid_tenant_or_priority_is_rejected(options, message):
    async with testing.start(build_app([])) as system:
        with pytest.raises((TypeError, ValueError), match=message):
            await system.publish(Visit(), **options)
        assert await system.runs() == []
