"""The call forms that handlers and clients may use, and the errors for incorrect ones."""

import asyncio
import gc
import weakref

import pytest

from raybus import Agent, Context, Event, Failed, InvalidValue, NotFound, SystemStopped, on
from tests.apps.basic import Echo, Extra, FallbackAgent, NumberLog, Out, Ping, Pong, Start
from tests.support.systems import get_failure_reasons, start_system


def make_worker(handle, **options):
    class Worker(Agent):
        @on
        async def work(self, message: Start, ctx: Context):
            return await handle(ctx)

    return Worker.options(**options)


async def run_handler(handle, **options):
    async with start_system(make_worker(handle, **options), Echo) as system:
        return await system.run(Start(), check=False)


async def test_context_methods_accept_positional_and_keyword_arguments():
    async def handle(ctx):
        first = await ctx.ask(message=Ping(n=1), reply=Pong)
        second, failed = await ctx.gather([Ping(n=2), Extra()], Pong, True)
        (third,) = await ctx.gather(messages=[Ping(n=4)], reply=(Out, Pong))
        assert isinstance(failed, Failed)
        ctx.publish(Out(n=first.n + second.n + third.n), 0.001)

    assert (await run_handler(handle)).outputs == [Out(n=7)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("step", ("pay", print)), ("once", ("pay", print)), ("ask", (Ping(), Pong)), ("throttle", ("api",))],
)
async def test_missing_await_fails_the_turn(name, arguments):
    async def handle(ctx):
        getattr(ctx, name)(*arguments)
        return Out()

    result = await run_handler(handle)
    assert (result.status, result.outputs) == ("failed", [])
    assert f"Worker.work returned without awaiting ctx.{name}" in result.errors[0].detail


async def test_ask_cancelled_before_start_is_not_reported_as_missing_await():
    async def handle(ctx):
        asyncio.create_task(ctx.ask(Ping(), Pong)).cancel()
        return Out()

    assert (await run_handler(handle)).status == "done"


async def test_ask_in_sync_handler_error_suggests_async_def():
    class SyncWorker(Agent):
        @on
        def work(self, message: Start, ctx: Context) -> None:
            asyncio.run(ctx.ask(Ping(), Pong))

    async with start_system(SyncWorker, Echo, outputs=[Pong]) as system:
        result = await system.run(Start(), check=False)
    assert "Make the handler an `async def`" in result.errors[0].detail


async def test_task_that_outlives_its_step_publishes_and_spends_for_the_turn():
    async def handle(ctx):
        step_finished, tasks = asyncio.Event(), []

        async def publish_after_step():
            await step_finished.wait()
            ctx.publish(Out(n=1))
            ctx.spend(5)

        async def launch() -> None:
            tasks.append(asyncio.create_task(publish_after_step()))

        await ctx.step("launch", launch)
        step_finished.set()
        await tasks[0]

    result = await run_handler(handle)
    assert (result.outputs, result.tokens) == ([Out(n=1)], 5)


async def test_step_does_not_start_after_turn_is_cancelled_or_ended():
    effects, contexts, turn_started, turn_exited = [], [], asyncio.Event(), asyncio.Event()

    async def handle(ctx):
        contexts.append(ctx)
        try:
            turn_started.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await ctx.step("pay", effects.append, "after the cancel")
        finally:
            turn_exited.set()

    async with start_system(make_worker(handle)) as system:
        run = await system.publish(Start())
        await turn_started.wait()
        await run.cancel()
        await turn_exited.wait()
        with pytest.raises(RuntimeError, match="This turn has ended"):
            await contexts[0].step("pay", effects.append, "after the end")
    assert effects == []


async def test_steps_nested_in_finished_once_do_not_put_later_once_in_doubt():
    payments = []

    async def handle(ctx):
        async def pay(n: int) -> None:
            await ctx.step("send", payments.append, n)

        await ctx.once("pay", pay, 1)
        if ctx.attempt == 1:
            raise ConnectionError
        await ctx.once("pay", pay, 2)

    assert ((await run_handler(handle, retries=1)).status, payments) == ("done", [1, 2])


async def test_once_in_task_group_fails_as_in_doubt():
    async def pay() -> None:
        raise ConnectionError

    async def handle(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.once("pay", pay))

    assert get_failure_reasons(await run_handler(handle, retries=1)) == ["in_doubt"]


async def test_step_closure_is_freed_after_turn():
    references = []

    async def handle(ctx):
        captured_message = Out()
        references.append(weakref.ref(captured_message))

        async def read() -> list[int]:
            return [captured_message.n]

        await ctx.step("read", read)

    assert (await run_handler(handle)).status == "done"
    gc.collect()
    assert references[0]() is None


async def test_system_used_from_another_event_loop_raises():
    async with start_system(Echo, outputs=[Pong]) as system:
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(asyncio.run, system.run(Ping()))


async def test_stopped_system_rejects_reconfiguration():
    async with start_system(Echo, outputs=[Pong, Out]) as system:
        pass
    for call in (system.add(FallbackAgent), system.scale(Echo, 2), system.remove(Echo), system.crash(Echo)):
        with pytest.raises(SystemStopped):
            await call


async def test_wrong_argument_type_error_names_expected_type():
    async with start_system(Echo, outputs=[Pong]) as system:
        with pytest.raises(TypeError, match=r"system\.requests takes a Message subclass"):
            await system.requests("ping")
        with pytest.raises(TypeError, match="State subclass"):
            await system.state(Echo, "s", NumberLog())
        with pytest.raises(TypeError, match="since= takes a datetime"):
            await system.replay("ping", Echo, "yesterday")
        with pytest.raises(ValueError, match="A pattern is a string"):
            system.subscribe(Ping())
        with pytest.raises(TypeError, match=r"result\.one takes a Message subclass"):
            (await system.run(Ping())).one("pong")


async def test_invalid_output_event_error_names_source_agent():
    async def handle(ctx):
        return Event(topic="out", payload={"txet": "hi"})

    result = await run_handler(handle)
    assert "txet" in repr(result)
    with pytest.raises(InvalidValue, match="The 'out' from worker is not a valid Out"):
        result.one(Out)


async def test_unrouted_failure_explains_topic_with_only_observers():
    class Observer(Agent):
        @on(observe=True)
        async def observe(self, message: Start) -> None: ...

    async with start_system(Observer) as system:
        (failure,) = (await system.run(Start(), check=False)).errors
    assert "Topic 'start' has only observers" in failure.detail


async def test_events_of_forgotten_run_raise_not_found():
    async with start_system(Echo, outputs=[Pong]) as system:
        run = await system.get((await system.run(Ping(), "s")).id)
        await system.forget("s")
        with pytest.raises(NotFound):
            await run.events()


async def test_testing_start_rejects_server_url():
    with pytest.raises(ValueError, match="journal must be a directory"):
        async with start_system(Echo, outputs=[Pong], journal_directory="redis://127.0.0.1:1"):
            pass
