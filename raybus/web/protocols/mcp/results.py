"""Converts the result of a run to the result of a tool call."""

from mcp import types

from raybus.web.protocols.message_mapping import format_payload
from raybus.web.run_views import CallerResult


def build_error_result(text: str) -> types.CallToolResult:
    """Return a tool error, which a client shows to its model."""
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def build_tool_result(result: CallerResult) -> types.CallToolResult:
    """Return one text for each output, and the run with its outputs as structured content."""
    texts = [format_payload(output["payload"]) for output in result.outputs]
    if result.error is not None:
        texts.append(result.error)
    elif result.status == "degraded":
        texts.append("A part of the run failed, so its outputs may be incomplete.")
    return types.CallToolResult(
        content=[types.TextContent(text=text) for text in texts or ["The run ended without an output."]],
        structured_content={
            "id": result.id,
            "session": result.session,
            "status": result.status,
            "output": result.view["output"],
            "outputs": result.outputs,
        },
        is_error=result.error is not None,
    )
