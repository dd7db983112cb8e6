"""The capability that makes a turn a durable execution engine for Pydantic AI.

Pydantic AI expects an engine to be attached when an agent is built, with named toolsets and registered models, since
other engines run operations in other processes. A step runs in the turn's own process, so this capability is attached
to one run and uses the run's own objects.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability
from pydantic_ai.durable_exec import DurabilityEngineSpec
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, ToolsetTool, WrapperToolset

from raybus.actors.errors import Diverged, InDoubt
from raybus.llm.backend import StepBackend, create_writer, get_tool_mode
from raybus.llm.codec import ResultCodec
from raybus.llm.metered_model import RetryingModel
from raybus.llm.pydantic_ai_internals import InProcessDurability


class TurnDurability(InProcessDurability):
    """Runs the model requests, tool calls and other operations of one agent run as steps."""

    engine_spec = DurabilityEngineSpec(
        engine_name="raybus",
        durable_unit_noun="step",
        durable_container_noun="turn",
        codec=ResultCodec(),
        tool_config_key="raybus",
        nondeterminism_error_types=(Diverged, InDoubt),
        accepts_cancellation_token=True,  # Steps are matched by content, so a cancelled run leaves valid records.
    )

    def __init__(self, backend: StepBackend, run_capabilities: Sequence[Any]) -> None:
        """`run_capabilities` are the other capabilities that were passed to the run."""
        super().__init__("raybus", backend.models)
        self._backend = backend
        self._run_capabilities = [item for item in run_capabilities if isinstance(item, AbstractCapability)]

    @property
    def in_durable_context(self) -> bool:
        return True

    def get_durable_operation_backend(self) -> StepBackend:
        return self._backend

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return super().for_agent(_BindingView(agent, self._run_capabilities))

    def get_wrapper_model(self, model: Model) -> Model:
        return RetryingModel(model, self._backend.policy, is_streaming=self._backend.is_streaming)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._backend.conversation = list(request_context.messages)
        return await super().prepare_model_request(ctx, request_context)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Record calls outside all toolsets, so that custom and wrapper toolsets are covered too."""
        toolset_ids: set[str] = set()

        def record_listing(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
            if not _has_variable_listing(leaf):
                return leaf
            toolset_id = leaf.id if leaf.id and leaf.id not in toolset_ids else f"toolset-{len(toolset_ids) + 1}"
            toolset_ids.add(toolset_id)
            return self.make_listing_durable(DynamicToolset(lambda _: leaf, per_run_step=False, id=toolset_id))

        if not self._backend.is_format_1:  # Format 1 identified a dynamic tool's call by its validated arguments.
            toolset = toolset.visit_and_replace(record_listing)
        return _EffectTracker(self.make_calls_durable(toolset), self._backend)


class _BindingView(WrapperAgent[Any, Any]):
    """An agent as `for_agent` binds it: with the run's capabilities, and no model or toolset to register."""

    def __init__(self, agent: AbstractAgent[Any, Any], run_capabilities: Sequence[AbstractCapability[Any]]) -> None:
        super().__init__(agent)
        self._capability = CombinedCapability([*agent.effective_root_capability.capabilities, *run_capabilities])

    @property
    def model(self) -> str:
        return "unregistered"

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return ()

    @property
    def root_capability(self) -> CombinedCapability[Any]:
        return self._capability


@dataclass
class _EffectTracker(WrapperToolset[Any]):
    """Logs which tool calls, recorded or not, may have had an effect."""

    backend: StepBackend

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        is_repeated = get_tool_mode(tool.tool_def) == "repeat"
        exchange = self.backend.exchanges.get_exchange(ctx.run_step)
        exchange.effect_count += 1
        try:
            call = super().call_tool(name, tool_args, ctx, tool)
            return await (self.backend.tracker.run_function(create_writer(tool, ctx), call) if is_repeated else call)
        except (ModelRetry, ValidationError):
            exchange.effect_count -= 1
            raise


def _has_variable_listing(toolset: AbstractToolset[Any]) -> bool:
    mcp = sys.modules.get("pydantic_ai.mcp")  # An optional dependency: without the module there is no such toolset.
    return isinstance(toolset, DynamicToolset) or (mcp is not None and isinstance(toolset, mcp.MCPToolset))
