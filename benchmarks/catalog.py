"""The systems that the suite measures, and the workloads that each one implements."""

import shutil
from dataclasses import dataclass

from workloads import WORKLOADS

SUITE_WORKLOADS = tuple(name for name, workload in WORKLOADS.items() if workload.shape != "blob")
"""The workloads that have peers."""


@dataclass(frozen=True, eq=False)
class SystemSpec:
    title: str
    durability: str
    """The data that survives a crash."""
    adapters: dict[str, str]
    """For each workload's name, the function that starts the system, as `module.function` under `systems`."""
    is_framework: bool = True
    """Whether the system is an agent or workflow framework."""
    is_durable: bool = False
    server: str | None = None
    """The executable of an optional server, without which the system is skipped."""

    @property
    def is_installed(self) -> bool:
        return self.server is None or shutil.which(self.server) is not None


def _map_workloads(adapter: str, *names: str) -> dict[str, str]:
    """Map the pipeline and the workloads in `names` to `adapter`."""
    return dict.fromkeys(("pipeline", *names), adapter)


def _map_workloads_except(adapter: str, *names: str) -> dict[str, str]:
    return {name: adapter for name in SUITE_WORKLOADS if name not in names}


RAYBUS = SystemSpec(
    "raybus",
    "every turn, synced",
    _map_workloads_except("raybus_adapters.start_default") | {"chat": "raybus_chat.start_chat"},
    is_durable=True,
)
AUTOGEN = SystemSpec(
    "AutoGen, in process", "nothing", _map_workloads_except("autogen.start_in_process", "loop", "chat")
)
PEERS = [
    AUTOGEN,
    SystemSpec("AutoGen, gRPC", "nothing", _map_workloads("autogen.start_with_grpc")),
    SystemSpec("Agent Framework", "nothing", _map_workloads("agent_framework.start_workflow")),
    SystemSpec("Pydantic AI", "nothing", {"chat": "pydantic_ai.start_chat"}),
    SystemSpec("LangGraph", "nothing", _map_workloads("langgraph.start_without_checkpoints")),
    SystemSpec(
        "LangGraph, SQLite",
        "each step, written behind the next",
        _map_workloads_except("langgraph.start_with_checkpoints", "waiting", "patterns")
        | {"chat": "langgraph_chat.start_chat"},
        is_durable=True,
    ),
    SystemSpec(
        "DBOS, SQLite",
        "every step, synced",
        _map_workloads("dbos.start_workflows", "broadcast", "fanout", "asks", "loop", "20kb", "1mb"),
        is_durable=True,
    ),
    SystemSpec(
        "Restate",
        "every step, synced",
        _map_workloads("restate.start_service", "20kb"),
        is_durable=True,
        server="restate-server",
    ),
    SystemSpec(
        "Temporal",
        "every activity, synced",
        _map_workloads("temporal.start_with_activities"),
        is_durable=True,
        server="temporal",
    ),
    SystemSpec(
        "Temporal, local activities",
        "a run's start and end, synced",
        _map_workloads("temporal.start_with_local_activities", "20kb"),
        is_durable=True,
        server="temporal",
    ),
    SystemSpec(
        "FastStream, JetStream",
        "messages, not synced; no state",
        _map_workloads("jetstream.start_faststream"),
        is_framework=False,
    ),
    SystemSpec(
        "Tuned JetStream consumers",
        "messages, not synced; no state",
        _map_workloads("jetstream.start_tuned_consumers"),
        is_framework=False,
    ),
    SystemSpec("One Ray call per event", "nothing", _map_workloads("baselines.start_ray_actors"), is_framework=False),
    SystemSpec("asyncio queues", "nothing", _map_workloads("baselines.start_asyncio_queues"), is_framework=False),
]
INTERFACES = {
    "`system.map`": "raybus_adapters.start_with_map",
    "`connect`": "raybus_adapters.start_with_connect",
    "synchronous `def` handlers": "raybus_adapters.start_with_sync_handlers",
    "a `ctx.step` in each turn": "raybus_adapters.start_with_steps",
    "`raybus run --input`": "raybus_adapters.start_with_cli",
    "HTTP": "raybus_adapters.start_with_http",
    "tracing on": "raybus_adapters.start_with_tracing",
    "tracing 1% of runs": "raybus_adapters.start_with_sampled_tracing",
    "memory journal": "raybus_adapters.start_with_memory_journal",
    "Redis journal": "raybus_adapters.start_with_redis_journal",
    "NATS journal": "raybus_adapters.start_with_nats_journal",
    "`raybus.testing`": "raybus_adapters.start_test_system",
}
