"""An OpenAI Agents SDK agent on real Ray, whose process is killed."""

import os
import signal
from dataclasses import replace

from raybus.integrations.openai_agents import ToolApproval, ToolDecision
from tests.apps.openai_support_desk import REQUEST_COUNT, Ticket, build_app, build_reply
from tests.support.effect_log import EffectLog
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until


async def test_agent_killed_after_an_approved_tool_repeats_no_finished_call(server, tmp_path, ray_cluster):
    def hang_after_text(request):
        return replace(build_reply(request), interruption="hang")

    server.script += [*[build_reply] * 4, hang_after_text, *[build_reply] * 2]
    async with build_app(server.url, tmp_path).start() as system:
        (replica,) = [agent for agent in await system.agents() if agent.name == "desk"]
        run = await system.publish(Ticket())
        (request,) = await wait_until(lambda: system.requests(ToolApproval), timeout=60)
        await system.answer(request.id, ToolDecision(approved=True))
        await wait_until(lambda: len(server.requests) == 5, timeout=60)
        os.kill(replica.pid, signal.SIGKILL)
        resolution = (await run.result()).output
    log = EffectLog(tmp_path)
    assert (resolution.agent, resolution.refunds) == ("Billing", [70])
    assert sorted(log.read_lines("prices")) == ["17", "18"]
    assert log.read_lines("refunds") == [request.message.arguments["reason"]]
    assert len(server.requests) == REQUEST_COUNT + 1
    assert server.requests[4] == server.requests[5]
