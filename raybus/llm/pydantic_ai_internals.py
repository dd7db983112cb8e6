"""Every use of Pydantic AI's private members. The import fails if the installed version lacks one of them."""

import pkgutil
from typing import Any, cast

import pydantic_ai
from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, WrapperCapability
from pydantic_ai.capabilities.abstract import leaf_capabilities
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.messages import ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, FunctionToolset, ToolsetTool

_DURABILITY = "pydantic_ai.durable_exec:BaseDurabilityCapability"

PRIVATE_MEMBERS = {
    f"{_DURABILITY}._bind_capability_operations": "(self, agent)",
    f"{_DURABILITY}._build_dynamic_toolset": "(self, toolset)",
    f"{_DURABILITY}._build_function_toolset": "(self, toolset)",
    f"{_DURABILITY}._find_model_id": "(self, model)",
    f"{_DURABILITY}._has_unbound_operations": "(self, capability)",
    f"{_DURABILITY}._model_id_for_request": "(self, ctx, request_context)",
    f"{_DURABILITY}._refuse_durable_opt_out": "(self, tool, tool_name)",
    f"{_DURABILITY}._registered_model_id": "(self, model)",
    f"{_DURABILITY}._resolve_model_for_request": "async (self, model_id, run_context)",
    f"{_DURABILITY}._runs_outside_durable_unit": "(self, tool, tool_name)",
    "pydantic_ai.durable_exec._capability_operation:_declares_durable_operations": "(cls)",
    "pydantic_ai.durable_exec._toolset:unwrap_tool_call_result": "(result)",
    "pydantic_ai._tool_execution:build_tool_return_part": "(tool_result, *, call, tool_kind)",
    "pydantic_ai.models.wrapper:WrapperModel._start_request_deadline": "(self, model_settings, *, stream)",
    "pydantic_ai.models._request_timeout:enforce_request_deadline": "(deadline)",
    "pydantic_ai.models._request_timeout:start_request_deadline": "(model, model_settings, *, stream)",
    "pydantic_ai.models._request_timeout:stream_under_deadline": "(deadline, stream)",
}
"""The private functions that this module calls or overrides, each with the signature that it expects."""


def require_private_members() -> None:
    """Raise `ImportError` if a private member is missing. An override of a removed method would be ignored silently."""
    for name in PRIVATE_MEMBERS:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise ImportError(
                f"raybus.llm requires {name}, which pydantic-ai {pydantic_ai.__version__} does not have. "
                "Upgrade raybus, or install an earlier pydantic-ai-slim."
            ) from None


require_private_members()

from pydantic_ai._tool_execution import build_tool_return_part  # noqa: E402
from pydantic_ai.durable_exec import _toolset  # noqa: E402
from pydantic_ai.durable_exec._capability_operation import _declares_durable_operations  # noqa: E402
from pydantic_ai.models import _request_timeout  # noqa: E402

enforce_request_deadline = _request_timeout.enforce_request_deadline
start_request_deadline = _request_timeout.start_request_deadline
stream_under_deadline = _request_timeout.stream_under_deadline
unwrap_tool_call_result = _toolset.unwrap_tool_call_result


def build_return_part(result: object, call: ToolCallPart) -> ToolReturnPart:
    """Return the part in which the model gets the `result` of `call`."""
    return build_tool_return_part(result, call=call, tool_kind=call.tool_kind)[0]


class SelfTimedModel(WrapperModel):
    """A wrapper model that starts the deadlines of its requests itself."""

    def _start_request_deadline(self, model_settings: ModelSettings | None, *, stream: bool) -> None:
        """Start no deadline in the caller, where it would include the wait for the budget and the rate."""


def _may_declare_operations(capability: AbstractCapability[Any]) -> bool:
    """Return False if `capability` certainly has no durable operation. The result for each class is cached."""
    return isinstance(capability, WrapperCapability) or _declares_durable_operations(type(capability))


class InProcessDurability(BaseDurabilityCapability[Any]):
    """A durability capability whose operations run in the caller's process, so models and tools need no registration.

    Each model instance that the run uses is added to `models`, under the `model_id` of its operations.
    """

    def __init__(self, name: str, models: dict[str | None, Model]) -> None:
        super().__init__(name=name)
        self._used_models = models

    def make_listing_durable(self, toolset: DynamicToolset[Any]) -> AbstractToolset[Any]:
        """Return `toolset` with its tool listings as durable operations."""
        return self._build_dynamic_toolset(toolset)

    def make_calls_durable(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Return `toolset` with its tool calls as durable operations."""
        return self._build_function_toolset(cast(FunctionToolset[Any], toolset))

    def _bind_capability_operations(self, agent: AbstractAgent[Any, Any]) -> None:
        """Skip the scan of every capability's members, which is meant to run once for an agent, not for each run."""
        if any(map(_may_declare_operations, leaf_capabilities(agent.root_capability))):
            super()._bind_capability_operations(agent)

    def _has_unbound_operations(self, capability: AbstractCapability[Any]) -> bool:
        return _may_declare_operations(capability) and super()._has_unbound_operations(capability)

    def _find_model_id(self, model: Model) -> str:
        model_id = f"{model.model_id}#{id(model)}"
        self._used_models[model_id] = model
        return model_id

    def _model_id_for_request(self, ctx: RunContext[Any], request_context: ModelRequestContext) -> str:
        return self._find_model_id(request_context.model)

    def _registered_model_id(self, model: Model) -> tuple[bool, str | None]:
        return True, self._find_model_id(model)

    async def _resolve_model_for_request(self, model_id: str | None, run_context: RunContext[Any]) -> Model:
        return self._used_models.get(model_id) or cast(Model, run_context.model)

    def _runs_outside_durable_unit(self, tool: ToolsetTool[Any] | None, tool_name: str) -> bool:
        """Leave the choice to the backend's `config_for_tool`: any tool can run in this process."""
        return False

    def _refuse_durable_opt_out(self, tool: ToolsetTool[Any] | None, tool_name: str) -> None:
        """Accept `durable=False` on the tools of a dynamic toolset too."""
