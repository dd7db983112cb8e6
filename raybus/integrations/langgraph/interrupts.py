"""Answers `interrupt()` where it is raised, so that the rest of the graph goes on and nothing finished runs again."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt, is_invalid_resume
from langgraph.types import Interrupt
from pydantic_core import to_jsonable_python

from raybus.actors.replica.runtime.operations import Operation, run_operation
from raybus.actors.serialization.arguments import describe_arguments, encode_arguments
from raybus.integrations.langgraph.internals import ScratchpadFactory
from raybus.integrations.langgraph.messages import InterruptAnswer, InterruptRequest
from raybus.integrations.langgraph.scopes import GraphStep, Scope
from raybus.model_calls.approvals import ApprovalTypes, request_approval

T = TypeVar("T")


async def run_passes(
    scope: Scope, source: str, config: RunnableConfig, run_pass: Callable[[Any], Awaitable[T]], call_hash: str = ""
) -> T:
    """Call `run_pass(scratchpad)` until it raises no interrupt, each time with one more answer in the scratchpad.

    `scope` is that of the node or tool `source`. A call that has none passes its caller's, and its own `call_hash`.
    """
    factory, interrupt, rejection = ScratchpadFactory(config), None, None
    answers: list[Any] = []
    pass_count = 0
    while True:
        try:
            return await run_pass(factory.create_scratchpad(answers))
        except GraphInterrupt as signal:
            if not signal.args[0]:  # A subgraph's static breakpoint ends the run.
                raise
            interrupt, rejection = signal.args[0][0], None
        except ValueError as error:
            if interrupt is None or not is_invalid_resume(error) or scope.run.on_interrupt is not None:
                raise
            rejection = str(error)
            answers.pop()
        pass_count += 1
        step = GraphStep(
            name="interrupt",
            function=partial(_answer_interrupt, source=source, interrupt=interrupt, rejection=rejection),
            describe_result=lambda answer: describe_arguments({"answer": answer}),
            identity={"call": f"{source} {call_hash}", "pass": str(pass_count)},
            encode_arguments=lambda: encode_arguments({"source": source}),
        )
        answers.append((await scope.run_step(step)).value)
        if not call_hash:
            scope.start_pass()


async def _answer_interrupt(scope: Scope, source: str, interrupt: Interrupt[Any], rejection: str | None) -> Any:
    async def build_request() -> InterruptRequest:
        value = to_jsonable_python(
            interrupt.value, bytes_mode="base64", fallback=lambda each: describe_arguments({"": each})[""]
        )
        schema = interrupt.response_schema if isinstance(interrupt.response_schema, dict) else None
        return InterruptRequest(source=source, value=value, response_schema=schema, error=rejection)

    # Every attempt must make the first one's request, although the value may have the time in it.
    operation = Operation(
        kind="step", name="interrupt request", function=build_request, result_type=InterruptRequest, identity={}
    )
    return await _get_answer(scope, await run_operation(scope.run.ctx, operation))


async def _get_answer(scope: Scope, request: InterruptRequest) -> Any:
    run, value = scope.run, request.value
    if run.approval is not None and isinstance(value, dict):  # The two forms of LangChain's HumanInTheLoopMiddleware.
        if value.get("type") == "tool_approval":
            return await _request_decision(scope, run.approval, value["tool_call_id"], value)
        if "action_requests" in value:
            actions = value["action_requests"]
            calls = zip(_find_call_ids(scope.graph_state, actions), actions, strict=True)
            return {"decisions": [await _request_decision(scope, run.approval, *call) for call in calls]}
    if run.on_interrupt is not None:
        return await run.on_interrupt(request)
    return (await run.ctx.ask(request, InterruptAnswer)).value


def _find_call_ids(state: object, actions: list[dict[str, Any]]) -> list[str]:
    """Return the model's id of the tool call behind each of `actions`, or else the action's index."""
    messages = state.get("messages", ()) if isinstance(state, Mapping) else ()
    calls = next((list(each.tool_calls) for each in reversed(messages) if hasattr(each, "tool_calls")), [])
    call_ids = []
    for index, action in enumerate(actions):
        matches = [call for call in calls if (call["name"], call["args"]) == (action["name"], action["args"])]
        call_ids.append(calls.pop(calls.index(matches[0]))["id"] if matches else str(index))
    return call_ids


async def _request_decision(
    scope: Scope, approval: ApprovalTypes, call_id: str, action: Mapping[str, Any]
) -> dict[str, Any]:
    decision = await request_approval(scope.run.ctx, approval, call_id, action["name"], action["args"])
    if not decision.approved:
        return {"type": "reject", "message": decision.reason}
    if decision.arguments is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": action["name"], "args": decision.arguments}}
