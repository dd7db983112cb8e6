"""The modules that a worker needs, for the processes that import them before they know their service."""

MODULES_BY_CHILD_KIND = {
    "agent": ("raybus.actors.replica.replica",),
    "broker": (
        "raybus.actors.broker.server",
        "raybus.supervision.policies.limit_checks",
        "raybus.cluster.journal.factory",
    ),
}
SERVICE_MODULES = tuple(name for names in MODULES_BY_CHILD_KIND.values() for name in names)
PRELOADED_MODULES = ("raybus.cluster.worker.actor", "raybus.app", *SERVICE_MODULES)
"""The imports of the fork server. None of them may start a thread, or keep a value that must differ between workers."""
SDK_MODULES = ("openai", "pydantic_ai", "pydantic_ai.models.openai", "pydantic_ai.mcp", "langgraph.graph")
"""The fork server also imports those of these that the driver has imported, which saves each replica seconds."""
SDK_MODULES_VARIABLE = "RAYBUS_FORK_SDK_MODULES"
"""The environment variable in which the driver lists them, separated by spaces."""
