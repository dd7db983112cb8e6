"""Pickles agents in the process that declares them. Replicas get those bytes, which nobody pickles again."""

import pickle
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from msgspec import Struct
from ray import cloudpickle

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.errors import WiringError
from raybus.cluster.bootstrap import script_pickler


class AgentCode(Struct, frozen=True):
    """What a replica needs to load its agent. Every replica gets the arguments as they were when this was created."""

    pickled_spec: bytes
    bundle: bytes = b""
    """The source files of a deploy."""


class Shipment(Struct, frozen=True):
    """A child or an app that is sent to the driver, with the pickle of each of its agents."""

    pickled_spec: bytes
    pickled_agents: dict[str, bytes]
    bundle: bytes = b""


def pickle_agents(agents: Iterable[AgentSpec]) -> dict[str, bytes]:
    """Return the pickle of each of `agents` by name. Raises `WiringError` as `pickle_child` does."""
    return {agent.name: pickle_child(agent) for agent in agents}


def load_shipment(shipment: Shipment) -> Any:
    """Return the child or the app in `shipment`. Raises `WiringError` if this process cannot import its modules."""
    try:
        return pickle.loads(shipment.pickled_spec)
    except (Exception, SystemExit) as error:
        raise WiringError(
            f"The app's driver cannot load the new code: {type(error).__name__}: {error}. Its modules must be in the "
            "deployed directory, or be installed on every node."
        ) from None


def build_agent_code(pickled_agents: dict[str, bytes], bundle: bytes) -> dict[str, AgentCode]:
    return {name: AgentCode(pickled_spec, bundle) for name, pickled_spec in pickled_agents.items()}


def pickle_child(child: object) -> bytes:
    """Pickle an agent, or any other child of an app. Raise `WiringError`, naming the value that cannot be pickled."""
    try:
        return script_pickler.dumps(child)
    except script_pickler.UnpicklableError as failure:
        subject, error = _describe_argument(child) or failure.variable or _describe_child(child), failure.error
    if isinstance(error, NameError):  # From Python 3.14, pickling a function evaluates its annotations.
        hint = "Import it, or quote its annotation."
    else:
        hint = (
            "Create clients, locks and open files in the agent's __init__ or start(), from picklable arguments, "
            "or at the top level of a module that the script imports."
        )
    raise WiringError(f"{subject} cannot be pickled for its Ray actor: {error}. {hint}")


def register_pickle_by_value(module: ModuleType) -> None:
    """Pickle the classes and functions of `module` by value, like those of `__main__`."""
    cloudpickle.register_pickle_by_value(module)


def _describe_argument(child: object) -> str | None:
    """Describe the first argument of `bind` that cannot be pickled, if there is one."""
    if isinstance(child, AgentSpec):
        for label, value in (*enumerate(child.args, 1), *child.kwargs.items()):
            if not script_pickler.is_picklable(value):
                return f"Argument {label!r} of {child.cls.__name__}.bind(...), a {type(value).__name__},"
    return None


def _describe_child(child: object) -> str:
    return f"The class {child.cls.__name__}" if isinstance(child, AgentSpec) else "A value in this child"
