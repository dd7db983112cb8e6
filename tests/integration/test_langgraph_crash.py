"""The processes that run a LangGraph graph receive SIGKILL."""

from raybus.integrations.langgraph import InterruptAnswer
from tests.apps import refund_graph
from tests.support.effect_log import EffectLog
from tests.support.graphs import wait_for_requests
from tests.support.mock_llm_server import Reply, run_model_server
from tests.support.polling import wait_until
from tests.support.processes import get_running_pids, kill_and_await_restart


async def test_graph_killed_before_and_after_its_effect_repeats_no_finished_call(ray_cluster, tmp_path):
    respond = refund_graph.create_responder()
    with run_model_server() as server:
        server.script = [respond, respond, respond, Reply("The refund is", interruption="hang"), *[respond] * 5]
        async with refund_graph.build_app(server.url, tmp_path).start(tmp_path / "journal") as system:
            run = await system.publish(refund_graph.Ticket(text="Refund order 17."), "customer-1")
            (request,) = await wait_for_requests(system)
            await kill_and_await_restart(system, "support")
            assert await system.requests() == [request]
            await system.answer(request.id, InterruptAnswer(value=True))
            await wait_until(lambda: len(server.requests) == 4, timeout=60)
            await kill_and_await_restart(system, "support")
            resolution = (await run.result()).output
            assert resolution.text == "Done, in wording 3: Order 17 is refunded. Goodbye."
            assert (EffectLog(tmp_path).count("refund"), len(server.requests)) == (1, 5)

            broker_name = next(name for name in await get_running_pids(system) if "broker" in name)
            await kill_and_await_restart(system, broker_name)
            run = await system.publish(refund_graph.Ticket(text="Refund it again."), "customer-1")
            (request,) = await wait_for_requests(system)
            await system.answer(request.id, InterruptAnswer(value=False))
            assert (await run.result()).output.message_count == 2 * resolution.message_count
            assert EffectLog(tmp_path).count("refund") == 1
