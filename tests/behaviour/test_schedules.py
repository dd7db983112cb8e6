"""Schedules: each time fires exactly once, across crashes, restarts, resharding, purges and deploys."""

import asyncio
import random
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from raybus import Agent, App, Blob, Context, Event, Limits, Message, Schedule, WiringError, on, testing
from raybus.actors.broker import retention, server
from raybus.actors.broker.execution import deadlines
from raybus.actors.protocol import wire
from raybus.actors.protocol.schedules import ScheduleActivation, ScheduleFiring
from raybus.schedules.recurrence import build_rule, compute_next_time, find_due_time
from tests.support.polling import wait_until

NEW_YORK = ZoneInfo("America/New_York")
HOUR = 3_600


class Report(Message):
    label: str = ""
    scheduled_at: datetime | None = None
    attachment: Blob | None = None


class Reminder(Message):
    pass


class Reporter(Agent):
    def __init__(self, reports, open_seconds=0):
        self.reports, self.open_seconds = reports, open_seconds

    @on
    async def write_report(self, report: Report, ctx: Context) -> None:
        self.reports.append(report)
        ctx.spend(600)
        if self.open_seconds:
            ctx.publish(Reminder(), delay=self.open_seconds)

    @on
    async def ignore_reminder(self, reminder: Reminder) -> None:
        pass


def create_schedule(name, label=None, **options):
    return Schedule(name, lambda scheduled_at: Report(label=label or name, scheduled_at=scheduled_at), **options)


def build_app(reports, *schedules, open_seconds=0, **options):
    return App("test", Reporter.bind(reports, open_seconds), *schedules, **options)


def list_times(reports, *labels):
    return [report.scheduled_at.isoformat() for report in reports if not labels or report.label in labels]


@pytest.fixture
def set_time(monkeypatch):
    """Return a function that sets the wall clock, from which each new test system's clock starts."""
    real_time = time.time

    def set_time(iso_time):
        offset_seconds = datetime.fromisoformat(iso_time).timestamp() - real_time()
        monkeypatch.setattr(time, "time", lambda: real_time() + offset_seconds)

    return set_time


async def test_year_of_schedules_fires_each_time_exactly_once(set_time, monkeypatch):
    # `advance` stops at every timer, and a broker has three that fire hourly.
    monkeypatch.setattr(retention, "_MAX_INTERVAL_SECONDS", 1_000 * HOUR)
    monkeypatch.setattr(server, "_MAX_SLEEP_SECONDS", 1_000 * HOUR)
    monkeypatch.setattr(deadlines, "_HORIZON_SECONDS", 1_000 * HOUR)
    reports, generator = [], random.Random(7)

    def build_version(version, *extra_schedules):
        return build_app(
            reports,
            create_schedule("gap", f"gap{version}", cron="30 2 * * *", timezone="America/New_York"),
            create_schedule("repeat", cron="30 1 * * SUN", timezone="America/New_York", session=f"weekly{version}"),
            *extra_schedules,
            limits=Limits(max_tokens=1_000),
        )

    set_time("2026-01-01T00:00:00-05:00")
    async with testing.start(build_version(1, create_schedule("removed", cron="@monthly"))) as system:
        for day in range(0, 365, 5):
            if day == 180:
                await system.deploy(build_version(2, create_schedule("added", every=timedelta(days=30))))
            await system.advance(timedelta(days=5))
            await system.crash(generator.choice(["broker", "gap", "repeat", "reporter", "root"]))
        assert len(await system.runs()) < 50  # The others were purged.
        assert [schedule.name for schedule in await system.list_schedules()] == ["added", "gap", "repeat"]

    days = [datetime(2026, 1, 1, tzinfo=NEW_YORK) + timedelta(days=index) for index in range(365)]
    nightly_times = [day.replace(hour=2, minute=30).isoformat() for day in days]
    nightly_times[nightly_times.index("2026-03-08T02:30:00-05:00")] = "2026-03-08T03:00:00-04:00"
    assert (list_times(reports, "gap1"), list_times(reports, "gap2")) == (nightly_times[:180], nightly_times[180:])
    weekly_times = [day.replace(hour=1, minute=30).isoformat() for day in days if day.weekday() == 6]
    assert list_times(reports, "repeat") == weekly_times
    assert list_times(reports, "removed") == [f"2026-0{month}-01T00:00:00+00:00" for month in range(2, 7)]
    assert len(list_times(reports, "added")) == 6


@pytest.mark.parametrize(
    ("cron", "start", "expected_times"),
    [
        ("*/30 1 * * *", "2026-11-01T00:00-04:00", ["01 01:00-04:00", "01 01:30-04:00", "02 01:00-05:00"]),
        ("*/30 2 * * *", "2026-03-08T00:00-05:00", ["08 03:00-04:00", "09 02:00-04:00"]),
        ("0 */2 * * *", "2026-03-08T00:00-05:00", ["08 03:00-04:00", "08 04:00-04:00"]),
        ("0 * * * *", "2026-11-01T00:00-04:00", ["01 01:00-04:00", "01 01:00-05:00", "01 02:00-05:00"]),
        ("0 * * * *", "2026-03-08T00:00-05:00", ["08 01:00-05:00", "08 03:00-04:00", "08 04:00-04:00"]),
        ("30 1,3 * * *", "2026-11-01T01:15-05:00", ["01 03:30-05:00"]),
    ],
)
def test_skipped_and_repeated_local_times_fire_once(cron, start, expected_times):
    times = [datetime.fromisoformat(start)]
    activation = ScheduleActivation("test", build_rule(cron, None, "America/New_York"), times[0])
    for _ in expected_times:
        times.append(compute_next_time(activation, times[-1]))
    assert [time.astimezone(NEW_YORK).isoformat(" ", "minutes")[8:] for time in times[1:]] == expected_times


@pytest.mark.parametrize(
    ("cron", "every", "expected_time"),
    [("* * * 1 *", None, "2036-01-31T23:59:00"), (None, 0.5, "2036-07-01T00:00:00.500")],
)
def test_last_missed_time_is_found_after_years_of_downtime(cron, every, expected_time):
    since, now = datetime(2026, 1, 1, tzinfo=UTC), datetime(2036, 7, 1, microsecond=700_000, tzinfo=UTC)
    due_at = find_due_time(ScheduleActivation("test", build_rule(cron, every, "UTC"), since), since, now)
    assert due_at == datetime.fromisoformat(expected_time).replace(tzinfo=UTC)


async def test_restarts_make_up_one_firing_despite_resharding_and_purges(set_time, tmp_path):
    reports = []
    starts = [("01T00:30", 1, 0), ("04T09:00", 3, 48), ("06T10:00", 2, 0), ("02T10:00", 4, 0), ("09T02:00", 1, 2)]
    for start, shards, hours in starts:
        set_time(f"2026-05-{start}:00+00:00")
        app = build_app(reports, create_schedule("nightly", cron="0 3 * * *"), shards=shards, keep=HOUR * 10)
        async with testing.start(app, journal=tmp_path) as system:
            await system.settle()
            await system.advance(hours * HOUR)
            if hours == 48:
                assert [run.id for run in await system.runs()] == ["nightly:2026-05-06T03:00:00Z"]
    assert list_times(reports) == [f"2026-05-0{day}T03:00:00+00:00" for day in (4, 5, 6, 8, 9)]


async def test_firing_is_not_repeated_after_its_run_is_deleted(set_time, tmp_path):
    reports = []
    app = build_app(reports, create_schedule("hourly", cron="@hourly", session="reports"), shards=2)
    set_time("2026-05-01T00:30:00+00:00")
    async with testing.start(app, journal=tmp_path) as system:
        await system.advance(HOUR)
        await system.forget("reports")
    set_time("2026-05-01T01:40:00+00:00")
    async with testing.start(app, journal=tmp_path) as system:
        await system.settle()
        (schedule,) = await system.list_schedules()
        assert await system.runs() == []
    assert list_times(reports) == ["2026-05-01T01:00:00+00:00"]
    assert (schedule.name, schedule.last_run) == ("hourly", "hourly:2026-05-01T01:00:00Z")
    assert schedule.next_at == datetime(2026, 5, 1, 2, tzinfo=UTC)


async def test_firing_survives_a_crash_at_every_point():
    reports = []

    async def scenario(system):
        await system.advance(150)
        await system.settle()
        started_times = [(await run.events())[0].payload["scheduled_at"] for run in await system.runs()]
        assert len(set(started_times)) == len(started_times) == 2

    assert await testing.check_recovery(build_app(reports, create_schedule("tick", every=60)), scenario)


async def test_crashes_and_deploys_during_firings_repeat_none():
    reports, generator = [], random.Random(3)

    def build_version(version):
        schedule = create_schedule("tick", every=60, session=f"session{version}", overlap="allow")
        return build_app(reports, schedule, shards=2)

    async with testing.start(build_version(0)) as system:
        for index in range(1, 31):
            system._adjustable_clock.advance_by(60)  # Unlike `advance`, this does not wait for the firing.
            for _ in range(generator.randrange(30)):
                await asyncio.sleep(0)
            fault = generator.choice(["broker", "tick", "deploy"])
            await (system.deploy(build_version(index)) if fault == "deploy" else system.crash(fault))
            await system.settle()
        run_ids = [run.id for run in await system.runs()]
    assert len(run_ids) == len(set(run_ids)) == len(set(list_times(reports))) == 30


async def test_broker_ignores_firing_from_replaced_replica():
    reports = []
    async with testing.start(build_app(reports, create_schedule("tick", every=60))) as system:
        firing = ScheduleFiring("tick", datetime.now(UTC) + timedelta(days=1), "stale")
        request = wire.StartScheduledRun(0, "stale", "report", b"{}", False, False, firing=firing, replica="replaced")
        await system._client.call(0, request)
        await system.advance(61)
    assert [report.label for report in reports] == ["tick"]


@pytest.mark.parametrize(("overlap", "expected_minutes"), [("skip", [1, 4, 7]), ("allow", [1, 2, 3, 4, 5, 6, 7])])
async def test_overlap_decides_whether_an_open_run_skips_firings(set_time, overlap, expected_minutes):
    reports = []
    set_time("2026-05-01T00:00:10+00:00")
    app = build_app(reports, create_schedule("tick", cron="* * * * *", overlap=overlap), open_seconds=150, shards=2)
    async with testing.start(app) as system:
        await system.advance(7 * 60)
    assert [report.scheduled_at.minute for report in reports] == expected_minutes


async def test_changed_rule_makes_up_only_a_firing_that_was_due(set_time, tmp_path):
    reports = []
    for start, cron in [("01T04:00", "0 3 * * *"), ("01T14:30", "0 */6 * * *"), ("02T05:00", "0 4 * * *")]:
        set_time(f"2026-05-{start}:00+00:00")
        async with testing.start(build_app(reports, create_schedule("job", cron=cron)), journal=tmp_path) as system:
            await system.settle()
    assert list_times(reports) == ["2026-05-02T04:00:00+00:00"]


async def test_added_schedule_fires_until_it_is_removed():
    reports, schedule = [], Schedule("tick", Report(attachment=Blob.from_bytes(b"data")), every=60)
    async with testing.start(build_app(reports)) as system:
        await system.add(schedule)
        await system.advance(130)
        assert [await report.attachment.read_bytes() for report in reports] == [b"data"] * 2
        with pytest.raises(ValueError, match="'tick' is a Schedule, which has one replica"):
            await system.scale("tick", 2)
        await system.remove("tick")
        await system.advance(600)
        assert await system.list_schedules() == []
        await system.add(schedule)
        await system.advance(30)
    assert len(reports) == 2


async def test_failed_message_function_is_a_dead_letter_that_can_be_retried():
    reports, outages = [], [ConnectionError("the calendar is down")]

    async def build_report(scheduled_at):
        if outages:
            raise outages[0]
        return Report(scheduled_at=scheduled_at)

    async with testing.start(build_app(reports, Schedule("tick", build_report, every=60))) as system:
        await system.advance(61)
        (dead_letter,) = await system.dead_letters()
        assert dead_letter.failure.agent == "tick" and "the calendar is down" in dead_letter.failure.detail
        outages.clear()
        await system.advance(60)
        assert await system.retry_dead_letters(agent="tick") == 1
        await wait_until(lambda: len(reports) == 2)
    assert reports[0].scheduled_at - reports[1].scheduled_at == timedelta(seconds=60)


async def test_oversized_message_is_a_dead_letter():
    schedule = Schedule("tick", Event(topic="report", payload={"label": "x" * 2_000}), every=60)
    async with testing.start(build_app([], schedule, limits=Limits(max_bytes=1_000))) as system:
        await system.advance(121)
        assert [dead_letter.failure.reason for dead_letter in await system.dead_letters()] == ["size", "size"]


@pytest.mark.parametrize(("limits", "reason"), [(Limits(max_tokens=1_000), "tokens"), (Limits(max_spawns=2), "spawns")])
async def test_failure_of_a_run_that_renews_its_timer_points_to_schedule(limits, reason):
    class Renewer(Agent):
        @on
        async def renew_timer(self, reminder: Reminder, ctx: Context) -> None:
            ctx.spend(600)
            ctx.publish(Report(), session="reports")
            ctx.publish(reminder, delay=60)

    async with testing.start(build_app([], Renewer, limits=limits)) as system:
        await system.publish(Reminder())
        await system.advance(150)
        (dead_letter,) = await system.dead_letters()
    assert dead_letter.failure.reason == reason and "use a Schedule" in dead_letter.failure.detail


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "exactly one of cron= and every="),
        ({"cron": "@daily", "every": 60}, "exactly one of cron= and every="),
        ({"cron": "0 3 * *"}, "must have 5 fields, not 4"),
        ({"cron": "0 25 * * *"}, "cron='0 25 \\* \\* \\*' is invalid: bad hour"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 */31 2 MON#5"}, "matches no date"),
        ({"cron": 60}, "For an interval, use every="),
        ({"every": 0}, "every must be more than 0 seconds"),
        ({"every": 60, "timezone": "Europe/Pariss"}, "not a known time zone. Did you mean 'Europe/Paris'"),
        ({"every": 60, "timezone": "Europe"}, "not a known time zone"),
        ({"every": 60, "timezone": UTC}, "timezone must be a name"),
        ({"every": 60, "overlap": "queue"}, "overlap must be one of skip, allow"),
        ({"every": 60, "message": Report}, "message must be a message, or a function"),
        ({"every": 60, "message": lambda: Report()}, "must take the scheduled time"),
    ],
)
def test_invalid_argument_is_named(options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        Schedule("tick", **{"message": Report(), **options})


def test_message_without_handler_is_a_wiring_error():
    with pytest.raises(WiringError, match="The schedule 'tick' publishes 'reports', which nothing takes"):
        build_app([], Schedule("tick", Event(topic="reports"), every=60))
