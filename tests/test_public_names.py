"""Pins the public API. A change to this file is a change for users."""

import ast
import pkgutil
import subprocess
import sys

import raybus
from tests.support.paths import REPOSITORY_ROOT

PUBLIC_NAMES = """
    Agent AlreadyAnswered App Blob Bridge Budget Chunk Context Diverged EffectBlocked END Event Failed Failure Gap Graph
    Human InDoubt InvalidValue JournalError JournalUnavailable Limits Message NotFound Overloaded Price Rate RaybusError
    Result Run RunEnded RunFailed Schedule State StepInfo Supervisor System SystemStopped TooLarge Usage WiringError
    connect on
"""

CLASS_MEMBERS = {
    "App": "mermaid run start",
    "Blob": "from_bytes from_path media_type read_bytes size",
    "Context": "ask attempt event gather get_state key once priority publish reserve retract run session spend step "
    "stream tenant throttle user",
    "Graph": "add fallback human mermaid",
    "Result": "check errors one output outputs usage",
    "Run": "cancel events fork get_fork_source list_steps resolve_step result retry status stream waits_for",
    "System": "add agents answer dead_letters forget get map publish remove replay requests restarts run runs scale "
    "discard_dead_letters list_schedules retry_dead_letters "
    "create_backup forget_user get_usage list_sessions serve state subscribe",
}

MODULE_MEMBERS = {
    "integrations.langgraph": "Checkpoints InterruptAnswer InterruptRequest JournalSaver get_context run_graph",
    "integrations.openai_agents": "History ToolApproval ToolCall ToolDecision ToolResult run_agent",
    "llm": "History ToolApproval ToolCall ToolDecision ToolResult run",
    "offline": "read",
    "reports": "answer dead_letters requests run runs status",
    "teams": "Crew Discussion GroupChat Job Line Said Task",
    "testing": "check_recovery start TestSystem.advance TestSystem.crash TestSystem.settle",
    "web": "gateway listen serve",
}


def test_exports_match_at_run_time_and_for_type_checkers():
    tree = ast.parse((REPOSITORY_ROOT / "raybus" / "__init__.py").read_text())
    type_checked_names = {
        name.asname for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for name in node.names
    }
    assert raybus.__all__ == sorted(PUBLIC_NAMES.split()) == sorted(type_checked_names - {None, "testing"})
    assert all(getattr(raybus, name) is not None for name in raybus.__all__)


def test_documented_class_members_exist():
    missing_members = [
        (class_name, name)
        for class_name, names in CLASS_MEMBERS.items()
        for name in names.split()
        if not hasattr(getattr(raybus, class_name), name)
    ]
    assert missing_members == []


def test_documented_module_members_exist():
    for module, names in MODULE_MEMBERS.items():
        for name in names.split():
            pkgutil.resolve_name(f"raybus.{module}:{name}")


def test_importing_every_name_imports_neither_ray_nor_an_extra():
    code = "import sys; from raybus import *; from raybus import testing; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "redis", "nats", "fastapi", "pydantic_ai", "opentelemetry"} & set(modules)
