"""Durable, supervised multi-agent systems on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raybus import testing as testing
    from raybus.actors.agents.agent import Agent as Agent
    from raybus.actors.agents.agent import Human as Human
    from raybus.actors.agents.context import Context as Context
    from raybus.actors.agents.handlers import on as on
    from raybus.actors.blob import Blob as Blob
    from raybus.actors.errors import AlreadyAnswered as AlreadyAnswered
    from raybus.actors.errors import Diverged as Diverged
    from raybus.actors.errors import EffectBlocked as EffectBlocked
    from raybus.actors.errors import InDoubt as InDoubt
    from raybus.actors.errors import InvalidValue as InvalidValue
    from raybus.actors.errors import JournalError as JournalError
    from raybus.actors.errors import JournalUnavailable as JournalUnavailable
    from raybus.actors.errors import NotFound as NotFound
    from raybus.actors.errors import Overloaded as Overloaded
    from raybus.actors.errors import RaybusError as RaybusError
    from raybus.actors.errors import SystemStopped as SystemStopped
    from raybus.actors.errors import TooLarge as TooLarge
    from raybus.actors.errors import WiringError as WiringError
    from raybus.actors.messages import Chunk as Chunk
    from raybus.actors.messages import Event as Event
    from raybus.actors.messages import Failed as Failed
    from raybus.actors.messages import Failure as Failure
    from raybus.actors.messages import Gap as Gap
    from raybus.actors.messages import Message as Message
    from raybus.actors.messages import RunEnded as RunEnded
    from raybus.actors.messages import State as State
    from raybus.app import App as App
    from raybus.app import connect as connect
    from raybus.client.results import Result as Result
    from raybus.client.results import RunFailed as RunFailed
    from raybus.client.run import Run as Run
    from raybus.client.system import System as System
    from raybus.cluster.bridges.bridge import Bridge as Bridge
    from raybus.graph import END as END
    from raybus.graph import Graph as Graph
    from raybus.reports.steps import StepInfo as StepInfo
    from raybus.reports.usage import Usage as Usage
    from raybus.schedules.schedule import Schedule as Schedule
    from raybus.supervision.specs.budget import Budget as Budget
    from raybus.supervision.specs.budget import Price as Price
    from raybus.supervision.specs.limits import Limits as Limits
    from raybus.supervision.specs.limits import Rate as Rate
    from raybus.supervision.specs.supervisor import Supervisor as Supervisor
else:
    # Names load on first use, so that a broker, a supervisor or `raybus --help` imports only what it needs.
    _NAMES_BY_MODULE = {
        "actors.agents.agent": "Agent Human",
        "actors.blob": "Blob",
        "actors.errors": "AlreadyAnswered Diverged EffectBlocked InDoubt InvalidValue JournalError "
        "JournalUnavailable NotFound Overloaded RaybusError SystemStopped TooLarge WiringError",
        "actors.agents.handlers": "on",
        "actors.messages": "Chunk Event Failed Failure Gap Message RunEnded State",
        "actors.agents.context": "Context",
        "app": "App connect",
        "cluster.bridges.bridge": "Bridge",
        "graph": "END Graph",
        "client.results": "Result RunFailed",
        "schedules.schedule": "Schedule",
        "client.run": "Run",
        "reports.steps": "StepInfo",
        "reports.usage": "Usage",
        "supervision.specs.budget": "Budget Price",
        "supervision.specs.limits": "Limits Rate",
        "supervision.specs.supervisor": "Supervisor",
        "client.system": "System",
    }
    _MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name):
        if name == "testing":
            return import_module("raybus.testing")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'raybus' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"raybus.{_MODULE_BY_NAME[name]}"), name)
        return value

    def __dir__():
        return [*__all__, "testing"]
