import asyncio
import linecache
import pickle
import queue
import re
import sys
import threading
import traceback
import types
from contextvars import ContextVar
from decimal import Decimal

import pytest
from ray.cloudpickle import cloudpickle

from raybus import Agent, Event, WiringError, on
from raybus.cluster.bootstrap.pickling import pickle_child

CELL = """
from raybus import Agent, Event, on

class Divider(Agent):
    @on("sum")
    async def divide(self, event: Event) -> None:
        print(1 / 0)
"""


def test_notebook_agent_pickle_includes_only_its_own_cell_source(monkeypatch):
    monkeypatch.setattr(linecache, "cache", {})
    for name, source in (("/cells/1.py", "password = 'hunter2'"), ("/cells/2.py", CELL)):
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    notebook = {"__name__": "__main__"}
    exec(compile(CELL, "/cells/2.py", "exec"), notebook)
    data = pickle_child(notebook["Divider"].bind())
    linecache.cache.clear()

    with pytest.raises(ZeroDivisionError) as raised:
        asyncio.run(pickle.loads(data).cls().divide(None))
    assert "print(1 / 0)" in "".join(traceback.format_exception(raised.value))
    assert b"hunter2" not in data


SCRIPT_TEMPLATE = """
from __future__ import annotations
import contextvars, dataclasses, decimal, functools, queue, threading, typing
import pydantic, typing_extensions
from raybus import Agent, Event, on

{definitions}

class Worker(Agent):
    @on("work")
    async def work(self, event: Event) -> None: ...

    def evaluate(self):
        return {expression}
"""


def pickle_script(monkeypatch, definitions, expression):
    script = types.ModuleType("__main__")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script)
        exec(SCRIPT_TEMPLATE.format(definitions=definitions, expression=expression), vars(script))
        data = pickle_child(script.Worker.bind())
    # Otherwise cloudpickle would recognize the script's classes, and reuse them.
    cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    return data


@pytest.mark.parametrize(
    ("definitions", "expression", "expected"),
    [
        ("@functools.lru_cache(7)\ndef f(n): return n and n + f(n - 1)", "f(3), f.cache_info().maxsize", (6, 7)),
        ("class C:\n @functools.cached_property\n def size(self): return 3", "C().size", 3),
        ("class C:\n @functools.cache\n def get_size(self): return 3", "C().get_size()", 3),
        ("lock = threading.Lock(); lock.acquire()", "lock.locked()", False),
        ("lock = threading.RLock()", "lock.acquire()", True),
        ("local = threading.local()", "vars(local)", {}),
        ("v = contextvars.ContextVar('v', default=1); v.set(2)", "v.get()", 1),
        ("v = contextvars.ContextVar('v')", "v.name, v.get(None)", ("v", None)),
        ("Id = typing.NewType('Id', int)", "Id(3), Id.__supertype__", (3, int)),
        ("Ids = typing_extensions.TypeAliasType('Ids', list[int])", "Ids.__value__", list[int]),
        ("Ids = list['Id']; Id = int\ndef f() -> Ids: ...", "typing.get_type_hints(f)", {"return": list[int]}),
        (
            "class Row(typing_extensions.TypedDict):\n price: decimal.Decimal",
            "pydantic.TypeAdapter(Row).validate_python({'price': '1.10'})",
            {"price": Decimal("1.10")},
        ),
        (
            "@dataclasses.dataclass\nclass Row:\n price: decimal.Decimal",
            "pydantic.TypeAdapter(Row).validate_python({'price': '1.10'}).price",
            Decimal("1.10"),
        ),
        (
            "class Row(typing.NamedTuple):\n price: decimal.Decimal",
            "pydantic.TypeAdapter(Row).validate_python(['1.10'])",
            (Decimal("1.10"),),
        ),
        (
            "class Pool:\n jobs = queue.Queue()\ndef f(pool: Pool) -> decimal.Decimal: ...",
            "eval(f.__annotations__['return'], f.__globals__)",
            Decimal,
        ),
    ],
)
def test_a_global_of_the_script_works_after_unpickling(monkeypatch, definitions, expression, expected):
    assert pickle.loads(pickle_script(monkeypatch, definitions, expression)).cls().evaluate() == expected


@pytest.fixture
def helper_module(monkeypatch):
    module = types.ModuleType("script_helpers")
    vars(module).update(__file__="helpers.py", lock=threading.Lock(), jobs=queue.Queue(), tenant=ContextVar("tenant"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_an_unpicklable_global_of_an_imported_module_is_imported(monkeypatch, helper_module):
    data = pickle_script(monkeypatch, "from script_helpers import jobs, lock, tenant", "jobs, lock, tenant")
    assert pickle.loads(data).cls().evaluate() == (helper_module.jobs, helper_module.lock, helper_module.tenant)
    helper_module.jobs = None
    with pytest.raises(pickle.UnpicklingError, match=r"script_helpers\.jobs is a Queue in the script"):
        pickle.loads(data)


@pytest.mark.parametrize(
    ("definitions", "expression", "expected"),
    [
        ("jobs = queue.Queue()", "jobs", "The global 'jobs' of Worker.evaluate, a Queue,"),
        ("locks = {'a': threading.Lock()}\ndef f(): return locks, Worker", "f()", "The global 'locks' of f, a dict,"),
        ("class Pool:\n jobs = queue.Queue()", "Pool", "The attribute 'jobs' of Pool, a Queue,"),
        ("def f(jobs=queue.Queue()): ...", "f()", "The default of the parameter 'jobs' of f, a Queue,"),
        ("f = (lambda jobs: lambda: jobs)(queue.Queue())", "f()", "The closure variable 'jobs' of"),
        ("class C:\n def __reduce__(self): return 'UNSET'\nUNSET = C()", "UNSET", "The global 'UNSET' of"),
    ],
)
def test_an_unpicklable_variable_is_named(monkeypatch, definitions, expression, expected):
    with pytest.raises(WiringError, match=re.escape(expected)):
        pickle_script(monkeypatch, definitions, expression)


def test_a_lock_as_an_argument_is_rejected_by_name():
    class Worker(Agent):
        def __init__(self, lock): ...

        @on("work")
        async def work(self, event: Event) -> None: ...

    with pytest.raises(WiringError, match=r"Argument 'lock' of Worker\.bind"):
        pickle_child(Worker.bind(lock=threading.Lock()))
