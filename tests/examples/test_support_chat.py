import os
import re
import signal

import httpx
import pytest

from examples import support_chat
from examples.support_chat import Approval, Decision, Refund, Said, Settled, run_conversation
from raybus import App, Context, Human, Rate, on, testing
from raybus.web import gateway
from tests.support.mock_llm_server import MODEL_NAME, Reply
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until

USER = "customer-1"


async def test_chat_continues_while_refund_awaits_approval(capsys):
    async with testing.start(support_chat.build_app()) as system:
        await run_conversation(system, support_chat.DEMO_CONVERSATION)
    assert [line for line in capsys.readouterr().out.splitlines() if not line.startswith("customer")] == [
        "assistant: Your teapot is on its way.",
        "assistant: Your kettle was delivered. Its refund waits for approval.",
        "assistant: You have no order 1002.",
        "assistant: Your kettle was delivered. Its refund waits for approval.",
        "staff: approves $40 for 1001",
        "bank: paid $40 for order 1001",
        "assistant, to customer-1: The refund of order 1001 was paid.",
        "assistant: Your kettle was delivered. Its refund was paid.",
        'assistant: You asked: "Where is order 1002?"',
        "assistant: Returns are free for 30 days after delivery.",
        "assistant: I will remember that.",
        'assistant: Notes from earlier conversations: ["I prefer email."]',
        "assistant: Notes from earlier conversations: []",
    ]


async def test_refunds_survive_restart_and_are_decided_once(tmp_path, capsys):
    for lines in (["Refund 1001", "Refund 1001", "Refund 1002"], ["/decline", "/approve", "Refund 1002", "/approve"]):
        async with testing.start(support_chat.build_app(), journal=tmp_path) as system:
            await run_conversation(system, [(USER, line) for line in lines])
    output = capsys.readouterr().out
    assert "order 1001 was declined" in output
    assert [line for line in output.splitlines() if line.startswith("bank")] == ["bank: paid $25 for order 1002"]
    assert output.endswith("has no refund to decide on.\n")


async def test_a_model_can_ask_for_a_refund_only_of_the_users_own_order(server, capsys):
    server.script += [Reply(tool_calls=[("ask_for_refund", {"order": order}) for order in ("2001", "1001")]), "Asked."]
    async with testing.start(support_chat.build_app(MODEL_NAME)) as system:
        await run_conversation(system, [(USER, "Money back, please.")])
        requests = await wait_until(lambda: system.requests(Approval))
    assert [request.message for request in requests] == [Approval(order="1001", dollars=40)]
    assert "assistant: Asked.\n" in capsys.readouterr().out


async def test_customers_behind_the_gateway_share_nothing_and_staff_approve(monkeypatch, capsys):
    for variable in support_chat.PRINCIPALS_BY_VARIABLE:
        monkeypatch.setenv(variable, f"secret-of-{variable}")

    async def call(variable, method, path, body=None):
        return await http.request(method, path, json=body, headers={"Authorization": f"Bearer secret-of-{variable}"})

    async def say(variable, session, text):
        path = f"/topics/said?session={session}&if_busy=interrupt&wait=60"
        result = (await call(variable, "POST", path, {"text": text})).json()
        await system.settle()
        return result["outputs"][0]["payload"]["text"]

    first, second, staff = support_chat.PRINCIPALS_BY_VARIABLE
    async with testing.start(support_chat.app) as system:
        transport = httpx.ASGITransport(gateway(system, authenticate=support_chat.authenticate))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            assert (await call("NOBODY", "POST", "/topics/said", {"text": "Hello"})).status_code == 401
            await say(first, "monday", "Remember that I prefer email.")
            assert "I prefer email." in await say(first, "tuesday", "What do you know about me?")
            assert "email" not in await say(second, "monday", "What do you know about me?")
            assert await say(second, "monday", "Refund 1001") == "You have no order 1001."
            assert not (await call(second, "POST", "/topics/refund", {"order": "2001", "dollars": 900})).is_success
            for session in ("monday", "tuesday"):
                await say(first, session, "Refund 1001")
            (request,) = await system.requests(Approval)
            answer_path, decision = f"/requests/{request.id}/answer", {"approved": True}
            assert (await call(first, "POST", answer_path, decision)).status_code == 403
            assert (await call(staff, "POST", answer_path, decision)).is_success
            await system.settle()
            assert await say(first, "friday", "Any news on 1001?") == "Your kettle was delivered. Its refund was paid."
    assert capsys.readouterr().out.count("bank: paid") == 1


class LoopbackChat(support_chat.Chat):
    def __init__(self, url):
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none")
        super().__init__(MODEL_NAME)


class CrashingCashier(support_chat.Cashier):
    """Logs payments to a file, and kills its own process once, between the payment and the commit."""

    def __init__(self, directory):
        def pay(order: str, dollars: int) -> None:
            with (directory / "payments").open("a") as file:
                print(order, dollars, file=file)

        support_chat.pay = pay
        self.crash_marker = directory / "crashed"

    @on
    async def refund(self, refund: Refund, ctx: Context) -> Settled:
        settled = await super().refund(refund, ctx)
        if not self.crash_marker.exists():
            self.crash_marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return settled


@pytest.mark.timeout(900)
async def test_refund_survives_kills_before_and_after_approval(server, tmp_path, ray_cluster):
    def reword_response(request):
        """Never respond in the same way: a second tool call would be for another order."""
        request_count = len(server.requests)
        if request["messages"][-1]["role"] != "tool":
            return Reply(f"One moment ({request_count}).", [("ask_for_refund", {"order": str(1000 + request_count)})])
        return Reply(f"I have asked for approval ({request_count}).", interruption="hang" if request_count == 2 else "")

    async def kill_agent(name):
        (replica,) = [replica for replica in await system.agents() if replica.name == name]
        os.kill(replica.pid, signal.SIGKILL)

    server.script += [reword_response] * 9
    app = App(
        "support_chat",
        LoopbackChat.options(name="chat").bind(server.url),
        CrashingCashier.options(name="cashier").bind(tmp_path),
        support_chat.Accounts,
        Human(Approval, Decision),
        outputs=[support_chat.Reply],
        rates={"model": Rate(500, per=60)},
    )
    async with app.start() as system:
        run = await system.publish(Said(text="The kettle leaks. I want my money back."), session=USER, tenant=USER)
        await wait_until(lambda: len(server.requests) == 2, timeout=300)
        await kill_agent("chat")
        (request,) = await wait_until(lambda: system.requests(Approval), timeout=300)
        await kill_agent("cashier")
        await system.answer(request.id, Decision(approved=True))
        refund_run = await system.get(request.run)
        outputs = [*(await run.result()).outputs, *(await refund_run.result()).outputs]
        topics = [event.topic for event in await refund_run.events()]

        server.script[:] = [Reply("Our history began in ", interruption="hang"), "Goodbye."]
        story = await system.publish(Said(text="Tell me about the shop."), session=USER, tenant=USER)
        async for item in story.stream():
            if getattr(item, "text", None) == "in ":
                break
        await kill_agent("chat")
        await system.run(Said(text="Never mind."), session=USER, tenant=USER, if_busy="interrupt")
    assert [message["content"] for message in server.requests[-1]["messages"] if message["role"] != "system"][-3:] == [
        *("Tell me about the shop.", "Our history began in", "Never mind.")
    ]
    assert [output.text for output in outputs] == [
        "I have asked for approval (3).",
        "The refund of order 1001 was paid.",
    ]
    assert (topics.count("approval"), (tmp_path / "payments").read_text()) == (1, "1001 40\n")
    assert (tmp_path / "crashed").exists()
    assert len({re.search(r"The time is (\S+)", str(request))[1] for request in server.requests[:3]}) == 3
