"""`run_agent`, against a mock server. The SDK's traces go to a list, and never to its exporter."""

import asyncio
import contextlib
import itertools
import json
from dataclasses import dataclass, field

import agents
import httpx2
import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel

from raybus import Agent, App, Chunk, Context, Human, Limits, Message, Rate, State, on, testing
from raybus.integrations.openai_agents import History, ToolApproval, ToolCall, ToolDecision, ToolResult, run_agent
from tests.apps import openai_support_desk as desk
from tests.support.effect_log import EffectLog
from tests.support.mock_llm_server import TOKENS_PER_REPLY, ErrorResponse, Reply, get_displayed_text
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until

APPROVAL = (ToolApproval, ToolDecision)
RETRY_IMMEDIATELY = {"Retry-After": "0"}


class Prompt(Message):
    text: str = "Hi"


class Answer(Message):
    text: str


class Memory(State):
    history: History = History()
    notes: list[str] = []


class Seat(BaseModel):
    row: int
    letter: str


@pytest.fixture(autouse=True)
def exported_traces(monkeypatch):
    """The traces and spans that the SDK would upload."""
    exported = []

    class Collector(agents.TracingProcessor):
        on_trace_start = on_span_start = exported.append
        on_trace_end = on_span_end = shutdown = force_flush = lambda *args: None

    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    monkeypatch.setattr("raybus.model_calls.metering.INITIAL_BACKOFF_SECONDS", 0.01)
    agents.set_trace_processors([Collector()])
    return exported


@pytest.fixture
def create_agent(server):
    model = desk.create_model(server.url)
    return lambda name="Assistant", **options: agents.Agent(name=name, model=model, **options)


def start_app(agent=None, *, handle=None, fails_once=False, rates=None, **options):
    """Start an app that answers with `agent`. With `fails_once`, the first attempt fails after the agent's run."""

    class Assistant(Agent):
        @on
        async def answer(self, prompt: Prompt, memory: Memory, ctx: Context) -> Answer:
            if handle:
                output = await handle(ctx, memory)
            else:
                output = (await run_agent(ctx, agent, prompt.text, history=memory.history, **options)).final_output
            if fails_once and ctx.attempt == 1:
                raise RuntimeError("The first attempt fails.")
            return Answer(text=str(output))

    return testing.start(
        App("chat", Assistant.options(retries=1), Human(*APPROVAL), outputs=[Answer], rates=rates or {})
    )


async def run_prompt(system, *decisions, **options):
    """Return the result, the chunks and the steps of a run, whose approvals are answered with `decisions`."""

    async def answer_requests():
        for decision in decisions:
            (request,) = await wait_until(lambda: system.requests(ToolApproval))
            await system.answer(request.id, decision)

    run = await system.publish(Prompt(), **options)
    async with asyncio.TaskGroup() as tasks, contextlib.aclosing(run.stream()) as items:
        tasks.create_task(answer_requests())
        chunks = [item async for item in items if isinstance(item, Chunk)]
    return await run.result(check=False), chunks, await run.list_steps()


def get_tool_texts(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


async def test_hand_off_tools_and_approval_recover_from_every_crash_point(server, tmp_path):
    log = EffectLog(tmp_path)

    async def scenario(system):
        for path in tmp_path.iterdir():
            path.unlink()
        server.script[:], server.requests[:] = [desk.build_reply] * 20, []
        run = await system.publish(desk.Ticket(), session="ana")
        (request,) = await wait_until(lambda: system.requests(ToolApproval))
        await system.answer(request.id, ToolDecision(approved=True))
        resolution = (await run.result()).output
        assert (resolution.agent, resolution.refunds) == ("Billing", [70])
        assert log.read_lines("refunds") == [request.message.arguments["reason"]]
        finished_steps = [step for step in await run.list_steps() if step.status == "done"]
        assert sum(step.kind == "model" for step in finished_steps) == desk.REQUEST_COUNT
        assert sum(step.name == "tool get_price" for step in finished_steps) == 2
        assert len(server.requests) <= desk.REQUEST_COUNT + 1  # The crash can interrupt one.
        items = (await system.state(desk.Desk, "ana", desk.Customer)).history.items
        assert [item.get("role") for item in items].count("user") == 1

    crash_points = await testing.check_recovery(desk.build_app(server.url, tmp_path), scenario, timeout=60)
    assert len(crash_points) > desk.REQUEST_COUNT


@pytest.mark.parametrize("stream", [True, False])
async def test_second_attempt_replays_requests_and_tools_and_streams_them_again(server, create_agent, stream):
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> dict[str, int]:
        cities.append(city)
        return {"degrees": 21}

    server.script += [Reply("One moment.", [("get_weather", {"city": "Łódź"})]), "It is 21 °C."]
    settings = agents.ModelSettings(extra_headers={"X-Gateway": "secret"})
    agent = create_agent(instructions="Be brief.", tools=[get_weather], model_settings=settings)
    async with start_app(agent, fails_once=True, stream=stream) as system:
        result, chunks, steps = await run_prompt(system)
    assert (result.output.text, result.tokens, cities) == ("It is 21 °C.", 2 * TOKENS_PER_REPLY, ["Łódź"])
    assert [bool(request.get("stream")) for request in server.requests] == [stream] * 2
    assert get_displayed_text(chunks) == ("One moment.\n\nIt is 21 °C." if stream else "")
    expected_data = [
        ToolCall(id="c1_0", name="get_weather", arguments={"city": "Łódź"}),
        ToolResult(id="c1_0", name="get_weather", result={"degrees": 21}),
    ]
    assert [chunk.data for chunk in chunks if chunk.data] == expected_data * 2 * stream
    assert [step.kind for step in steps] == ["model", "tool", "model"]
    assert steps[0].usage.cost > 0
    assert (steps[0].arguments["instructions"], steps[0].arguments["messages"][0]["content"]) == (["Be brief."], "Hi")
    assert "secret" not in json.dumps(steps[0].arguments)
    assert (steps[1].arguments, steps[1].result) == ({"city": "Łódź"}, "{'degrees': 21}")


@pytest.mark.parametrize(
    ("decision", "expected_amounts", "expected_text"),
    [
        (ToolDecision(approved=True), [500], "Paid 500."),
        (ToolDecision(approved=True, arguments={"amount": 50}), [50], "Paid 50."),
        (ToolDecision(approved=False, reason="Too much."), [], "The tool call was denied. Reason: Too much."),
    ],
)
async def test_decision_reaches_the_tool_and_the_model(server, create_agent, decision, expected_amounts, expected_text):
    amounts = []

    async def exceeds_limit(run, arguments, call_id):
        return arguments["amount"] > 100

    @agents.function_tool(needs_approval=exceeds_limit)
    def pay(amount: int) -> str:
        amounts.append(amount)
        return f"Paid {amount}."

    server.script += [Reply("", [("pay", {"amount": 500})]), "Done."]
    async with start_app(create_agent(tools=[pay]), approval=APPROVAL, fails_once=True) as system:
        result, chunks, _ = await run_prompt(system, decision)
    assert (result.output.text, amounts) == ("Done.", expected_amounts)
    assert get_tool_texts(server.requests[1]) == [expected_text]
    tool_result = [chunk.data for chunk in chunks if chunk.data][-1]
    assert (tool_result.result if decision.approved else tool_result.error) == expected_text


async def test_streamed_agent_tool_is_recorded_and_can_ask_for_approval(server, create_agent):
    effects, events = [], []

    @agents.function_tool(needs_approval=True)
    def book() -> str:
        effects.append("booked")
        return "Booked."

    clerk = create_agent("Clerk", tools=[book], output_type=Seat)
    tool = clerk.as_tool("ask_clerk", "Books seats.", on_stream=events.append)
    server.script += [Reply("", [("ask_clerk", {"input": "A seat."})]), Reply("", [("book", {})])]
    server.script += ['{"row": 3, "letter": "C"}', "You have 3C."]
    async with start_app(create_agent(tools=[tool]), approval=APPROVAL, fails_once=True) as system:
        result, chunks, _ = await run_prompt(system, ToolDecision(approved=True))
    assert (result.tokens, effects, get_displayed_text(chunks)) == (4 * TOKENS_PER_REPLY, ["booked"], "You have 3C.")
    assert get_tool_texts(server.requests[3]) == ["row=3 letter='C'"]
    assert "raw_response_event" in {event["event"].type for event in events}


async def test_history_continues_a_session_and_is_trimmed_at_a_prompt(server, create_agent):
    server.script += ["Hello, Ana.", "You are Ana.", "I do not know."]
    async with start_app(create_agent(), fails_once=True) as system:
        for text, session in [("I am Ana.", "ana"), ("Who am I?", "ana"), ("Who am I?", "bo")]:
            await system.run(Prompt(text=text), session=session)
        history = (await system.state("assistant", "ana", Memory)).history
    texts = [[message["content"] for message in request["messages"]] for request in server.requests]
    assert texts == [["I am Ana."], ["I am Ana.", "Hello, Ana.", "Who am I?"], ["Who am I?"]]
    history.items = [{"role": "system", "content": "Be kind."}, *history.items]
    history.trim(1)
    assert [item["role"] for item in history.items] == ["system", "user", "assistant"]


async def test_interrupted_exchange_stays_in_the_history_with_a_result_for_every_call(server, create_agent):
    started_tools, may_finish = [], asyncio.Event()

    @agents.function_tool
    def get_balance() -> int:
        return 40

    @agents.function_tool
    async def pay() -> str:
        started_tools.append("pay")
        await may_finish.wait()
        return "Receipt 7."

    @agents.function_tool
    async def send_mail() -> None:
        started_tools.append("send_mail")
        await asyncio.Event().wait()

    @agents.function_tool(needs_approval=True)
    def close_account() -> None: ...

    tools = [get_balance, pay, send_mail, close_account]
    server.script += [Reply("", [("get_balance", {})]), Reply("", [(tool.name, {}) for tool in tools[1:]])]
    server.script += [Reply("I have ", interruption="hang"), "Stopped."]
    async with start_app(create_agent(tools=tools), approval=APPROVAL, tool_modes={"pay": "once"}) as system:
        await system.publish(Prompt(text="Pay and leave."), session="ana")
        await wait_until(lambda: len(started_tools) == 2)
        run = await system.publish(Prompt(text="Wait."), session="ana", if_busy="interrupt")
        may_finish.set()
        async with contextlib.aclosing(run.stream()) as items:
            async for item in items:
                if isinstance(item, Chunk) and "have" in item.text:
                    break
        await system.run(Prompt(text="Stop."), session="ana", if_busy="interrupt")
    assert [message["content"] for message in server.requests[-1]["messages"] if message["content"]] == [
        "Pay and leave.",
        "40",
        "Receipt 7.",
        "The tool call was interrupted after it had started. It may have taken effect.",
        "The call has no result, since the conversation was interrupted.",
        "Wait.",
        "I have",
        "Stop.",
    ]


async def test_changes_to_the_context_by_tools_and_hand_offs_are_replayed(server, create_agent):
    flight_numbers, trips = itertools.count(100), []

    @dataclass
    class Trip:
        memory: Memory
        flight: int | None = None
        seat: Seat | None = None
        holds: dict[str, Seat] = field(default_factory=lambda: {"old": Seat(row=1, letter="A")})
        lock: object = None

    def assign_flight(run):
        run.context.flight = next(flight_numbers)

    @agents.function_tool
    def move_seat(run: agents.RunContextWrapper[Trip]) -> str:
        trip = run.context
        trip.seat, trip.lock = Seat(row=3, letter="C"), asyncio.Lock()
        trip.holds["new"] = trip.holds.pop("old")
        trip.memory.notes.append("Moved.")
        return "Moved."

    seats = create_agent("Seats", tools=[move_seat])
    triage = create_agent(handoffs=[agents.handoff(seats, on_handoff=assign_flight)])

    async def handle(ctx, memory):
        trip = Trip(memory)
        await run_agent(ctx, triage, "Move me.", context=trip, history=memory.history)
        trips.append((trip.flight, trip.seat, trip.holds))

    server.script += [Reply("", [("transfer_to_seats", {})]), Reply("", [("move_seat", {})]), "Done."]
    async with start_app(handle=handle, fails_once=True) as system:
        await system.run(Prompt(), session="ana")
        assert (await system.state("assistant", "ana", Memory)).notes == ["Moved."]
    assert trips == [(100, Seat(row=3, letter="C"), {"new": Seat(row=1, letter="A")})] * 2


@pytest.mark.parametrize("mode", ["step", "repeat"])
async def test_context_change_that_cannot_be_stored_fails_unless_the_tool_is_repeated(server, create_agent, mode):
    calls = []

    @agents.function_tool
    def pick_seat(run: agents.RunContextWrapper[dict]) -> str:
        calls.append(None)
        run.context["seat"] = Seat(row=3, letter="C")
        return "Picked."

    async def handle(ctx, memory):
        context = {}
        await run_agent(ctx, create_agent(tools=[pick_seat]), "Hi", context=context, tool_modes={"pick_seat": mode})
        return context["seat"].letter

    server.script += [Reply("", [("pick_seat", {})]), "Done."]
    async with start_app(handle=handle, fails_once=True) as system:
        result, _, _ = await run_prompt(system)
    if mode == "repeat":
        assert (result.output.text, len(calls)) == ("C", 2)
    else:
        assert "'pick_seat' changed context.seat" in result.errors[0].detail
        assert len(calls) == 1


async def test_tool_outputs_keep_their_type_or_their_text_in_a_replay(server, create_agent):
    outputs = []

    @agents.function_tool
    def get_seat() -> Seat:
        return Seat(row=3, letter="C")

    @agents.function_tool
    def get_handle():
        return object()

    @agents.function_tool
    def get_caption():
        return [agents.ToolOutputText(text="A map.")]

    @agents.function_tool
    def divide() -> float:
        return 1 / 0

    tools = [get_seat, get_handle, get_caption, divide]

    async def handle(ctx, memory):
        result = await run_agent(ctx, create_agent(tools=tools), "Hi")
        outputs.append([item.output for item in result.new_items if item.type == "tool_call_output_item"])

    server.script += [Reply("", [(tool.name, {}) for tool in tools]), "Done."]
    async with start_app(handle=handle, fails_once=True) as system:
        _, chunks, steps = await run_prompt(system)
    assert outputs[0] == outputs[1]
    assert outputs[0][0] == Seat(row=3, letter="C")
    assert get_tool_texts(server.requests[1])[1:3] == [outputs[0][1], [{"type": "text", "text": "A map."}]]
    assert [(step.name, "ZeroDivisionError" in step.error) for step in steps if step.error] == [("tool divide", True)]
    errors = [chunk.data.error for chunk in chunks if isinstance(chunk.data, ToolResult) and chunk.data.error]
    assert errors == ["The tool failed."] * 2


async def test_unfinished_once_in_an_agent_tool_is_in_doubt_until_it_is_resolved(server, create_agent):
    effects = []

    @agents.function_tool
    async def pay() -> str:
        effects.append("paid")
        await asyncio.Event().wait()

    tool = create_agent("Cashier", tools=[pay]).as_tool("ask_cashier", "Pays.")
    server.script += [Reply("", [("ask_cashier", {"input": "Pay."})]), Reply("", [("pay", {})]), "Paid.", "Done."]
    async with start_app(create_agent(tools=[tool]), tool_modes={"pay": "once"}) as system:
        run = await system.publish(Prompt())
        await wait_until(lambda: effects)
        await system.crash("assistant")
        assert [error.reason for error in (await run.result(check=False)).errors] == ["in_doubt"]
        await run.resolve_step("tool pay", result="Receipt 7.")
        await run.retry()
        assert (await run.result()).output.text == "Done."
    assert (effects, get_tool_texts(server.requests[2])) == (["paid"], ["Receipt 7."])


@pytest.mark.parametrize(
    "fault",
    [
        ErrorResponse(503, RETRY_IMMEDIATELY),
        Reply("Half a", interruption="reset"),
        Reply("Half a", interruption="clean"),
    ],
)
async def test_transient_error_is_retried_within_the_rate_and_its_text_is_retracted(server, create_agent, fault):
    server.script += [fault, "Whole."]
    async with start_app(create_agent(), rates={"model": Rate(1, per=100)}, rate="model") as system:
        task = asyncio.create_task(run_prompt(system))
        await wait_until(lambda: server.requests)
        await system.advance(50)
        assert len(server.requests) == 1
        await system.advance(51)
        result, chunks, steps = await task
    assert (result.output.text, get_displayed_text(chunks)) == ("Whole.", "Whole.")
    assert [step.attempt for step in steps] == [1]


async def test_request_over_the_token_budget_is_not_sent(server, create_agent):
    async with start_app(create_agent(model_settings=agents.ModelSettings(max_tokens=500))) as system:
        result, _, _ = await run_prompt(system, limits=Limits(max_tokens=500))
    assert ([error.reason for error in result.errors], server.requests) == (["tokens"], [])


async def test_response_without_usage_counts_as_an_estimate(server, create_agent):
    server.script += [Reply("word " * 400, has_usage=False)]
    async with start_app(create_agent()) as system:
        assert 500 <= (await system.run(Prompt())).tokens < 600


async def test_invalid_output_is_requested_again_without_repeating_the_tool(server, create_agent):
    effects = []

    @agents.function_tool
    def book() -> None:
        effects.append("booked")

    server.script += [Reply("", [("book", {})]), "Row three.", '{"row": 3, "letter": "C"}']
    async with start_app(create_agent(tools=[book], output_type=Seat)) as system:
        result, chunks, _ = await run_prompt(system)
    assert (result.output.text, effects, get_displayed_text(chunks)) == ("row=3 letter='C'", ["booked"], "")


@pytest.mark.parametrize("kind", ["input", "output"])
@pytest.mark.parametrize("label", ["safe", "unsafe"])
async def test_guardrail_agent_is_recorded_and_text_waits_for_its_result(
    server, create_agent, exported_traces, kind, label
):
    has_response = asyncio.Event()

    class Hooks(agents.RunHooks):
        async def on_llm_end(self, *args):
            has_response.set()

    async def check_text(run, agent, text):
        await has_response.wait()
        result = await agents.Runner.run(create_agent("Classifier"), "Is it safe?")
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=result.final_output == "unsafe")

    guardrail = agents.input_guardrail(check_text) if kind == "input" else agents.output_guardrail(check_text)
    server.script += ["The code is 1234.", label]
    agent = create_agent(**{f"{kind}_guardrails": [guardrail]})
    async with start_app(agent, fails_once=True, hooks=Hooks()) as system:
        result, chunks, _ = await run_prompt(system)
    assert {chunk.text for chunk in chunks} == ({"The code is 1234."} if label == "safe" else set())
    assert ["Tripwire" in error.detail for error in result.errors] == ([] if label == "safe" else [True])
    assert (len(server.requests), exported_traces) == (2, [])


async def test_tool_result_is_streamed_after_its_output_guardrail(server, create_agent):
    @agents.tool_output_guardrail
    def redact(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Redacted.")

    @agents.function_tool(tool_output_guardrails=[redact])
    def get_card() -> str:
        return "4111 1111 1111 1111"

    server.script += [Reply("", [("get_card", {})]), "Sorry."]
    async with start_app(create_agent(tools=[get_card])) as system:
        _, chunks, _ = await run_prompt(system)
    assert [chunk.data.result for chunk in chunks if isinstance(chunk.data, ToolResult)] == ["Redacted."]


async def test_tool_refused_by_its_input_guardrail_is_not_called(server, create_agent):
    @agents.tool_input_guardrail
    def refuse(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Refused.")

    tool = agents.function_tool(lambda: "Called.", name_override="pay", tool_input_guardrails=[refuse])
    server.script += [Reply("", [("pay", {})]), "Sorry."]
    async with start_app(create_agent(tools=[tool])) as system:
        result, _, _ = await run_prompt(system)
    assert (result.output.text, get_tool_texts(server.requests[1])) == ("Sorry.", ["Refused."])


async def test_input_guardrail_checks_the_arguments_of_the_approver(server, create_agent):
    checked_amounts = []

    @agents.tool_input_guardrail
    def limit_amount(data):
        texts = (data.context.tool_arguments, data.context.tool_call.arguments)
        checked_amounts.extend(json.loads(text)["amount"] for text in texts)
        return agents.ToolGuardrailFunctionOutput.reject_content("Refused.")

    @agents.function_tool(needs_approval=True, tool_input_guardrails=[limit_amount])
    def pay(amount: int) -> None: ...

    server.script += [Reply("", [("pay", {"amount": 50})]), "Sorry."]
    async with start_app(create_agent(tools=[pay]), approval=APPROVAL) as system:
        await run_prompt(system, ToolDecision(approved=True, arguments={"amount": 5000}))
    assert (checked_amounts, get_tool_texts(server.requests[1])) == ([5000, 5000], ["Refused."])


async def test_cancel_after_the_run_keeps_its_hand_off_and_its_guarded_reply(server, create_agent):
    accept = agents.output_guardrail(lambda *args: agents.GuardrailFunctionOutput(None, tripwire_triggered=False))
    triage, results = create_agent(handoffs=[create_agent("Billing", output_guardrails=[accept])]), []

    async def handle(ctx, memory):
        results.append(await run_agent(ctx, triage, "Refund me.", history=memory.history))
        await asyncio.Event().wait()

    server.script += [Reply("", [("transfer_to_billing", {})]), "You are refunded."]
    async with start_app(handle=handle) as system:
        run = await system.publish(Prompt(), session="ana")
        await wait_until(lambda: results)
        await run.cancel()
        assert (await system.state("assistant", "ana", Memory)).history.items == results[0].to_input_list()


async def test_agent_run_in_a_synchronous_tool_is_counted(server, create_agent):
    @agents.function_tool
    def translate() -> str:
        return asyncio.run(agents.Runner.run(create_agent("Translator"), "Hello")).final_output

    server.script += [Reply("", [("translate", {})]), "Hallo", "It is Hallo."]
    async with start_app(create_agent(tools=[translate]), fails_once=True) as system:
        result, chunks, _ = await run_prompt(system)
    assert (result.tokens, get_displayed_text(chunks)) == (3 * TOKENS_PER_REPLY, "It is Hallo.")


async def test_traces_are_exported_only_on_request_and_the_sdk_is_unchanged_outside(
    server, create_agent, exported_traces
):
    server.script += ["Hello."] * 3
    for tracing in (False, True):
        async with start_app(create_agent(), tracing=tracing) as system:
            await system.run(Prompt())
        assert bool(exported_traces) == tracing
    result = agents.Runner.run_streamed(create_agent(), "Hi")
    assert [event async for event in result.stream_events()]
    assert result.final_output == "Hello."


async def test_responses_api_with_reasoning_and_a_hosted_mcp_approval():
    requests = []
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"}
    call = {"type": "mcp_approval_request", "id": "mcpr_1", "server_label": "crm", "name": "erase", "arguments": "{}"}
    text = {"type": "output_text", "text": "Erased.", "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}

    def respond(request):
        requests.append(json.loads(request.content))
        usage = {
            "input_tokens": 20,
            "output_tokens": 10,
            "total_tokens": 30,
            "input_tokens_details": {"cached_tokens": 5},
        }
        output = [reasoning, call] if len(requests) == 1 else [message]
        events = [{"type": "response.output_text.delta", "delta": "Erased."}] * (len(requests) - 1)
        events += [{"type": "response.completed", "response": {"id": "resp_1", "output": output, "usage": usage}}]
        return httpx2.Response(200, text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
    client = AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http_client)
    tool = agents.HostedMCPTool({"type": "mcp", "server_label": "crm", "server_url": "http://127.0.0.1/mcp"})
    agent = agents.Agent(name="Clerk", model=agents.OpenAIResponsesModel("gpt-5", client), tools=[tool])
    async with start_app(agent, approval=APPROVAL, fails_once=True) as system:
        result, chunks, steps = await run_prompt(system, ToolDecision(approved=True))
    assert (result.output.text, result.tokens, get_displayed_text(chunks)) == ("Erased.", 60, "Erased.")
    assert (len(requests), steps[0].usage.cached_tokens) == (2, 5)
    approval = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}
    assert requests[1]["input"][1:] == [reasoning, call, approval]


@pytest.mark.parametrize(
    ("tools", "options", "expected_message"),
    [
        ([], {"session": object()}, "pass it as history="),
        ([], {"history": []}, "history= takes an openai_agents.History"),
        ([], {"tool_modes": {"pay": "twice"}}, "tool_modes['pay']"),
        ([agents.LocalShellTool(executor=print)], {}, "has a LocalShellTool"),
        ([agents.function_tool(lambda: None, name_override="pay", needs_approval=True)], {}, "Pass approval="),
    ],
)
async def test_unsupported_use_fails_with_its_cure(server, create_agent, tools, options, expected_message):
    server.script += [Reply("", [("pay", {})])]
    async with start_app(handle=lambda ctx, _: run_agent(ctx, create_agent(tools=tools), "Hi", **options)) as system:
        result, _, _ = await run_prompt(system)
    assert expected_message in result.errors[0].detail
