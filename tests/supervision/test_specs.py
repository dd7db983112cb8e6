"""Options, limits and supervisors are validated when they are constructed."""

import dataclasses
import pickle
from datetime import timedelta

import pytest

from raybus.actors.agents.agent import Agent, AgentSpec, Human
from raybus.actors.agents.handlers import on
from raybus.actors.errors import WiringError
from raybus.actors.messages import Message
from raybus.actors.protocol.plan import AgentPlan, HandlerPlan, InputPlan, ResolvedLimits
from raybus.supervision.specs.limits import MAX_BYTES, Limits, Rate
from raybus.supervision.specs.supervisor import Supervisor


class Order(Message, topic="shop.order"):
    pass


class Approval(Message):
    pass


class Rejection(Message):
    pass


class OrderProcessor(Agent):
    def __init__(self, key="", *, cls=None):
        self.key = key

    @on
    async def process_order(self, order: Order): ...


class Packer(Agent):
    @on
    def pack_order(self, order: Order): ...


def test_agent_spec_defaults():
    spec = AgentSpec.from_agent(OrderProcessor)
    assert (spec.name, spec.replicas, spec.concurrency) == ("order_processor", (1, 1), 1000)
    assert spec.build_plan() == AgentPlan(
        "order_processor", (HandlerPlan("process_order", (InputPlan("order", ("shop.order",)),)),)
    )
    assert AgentSpec.from_agent(Packer).concurrency == 1
    assert Packer.options(concurrency=8).concurrency == 8


def test_options_and_bind_chain_without_mutating_the_base_spec():
    base_spec = OrderProcessor.options(replicas=(1, 8), num_gpus=0.5, restart_on=OSError)
    spec = base_spec.bind("secret", cls=1).options(timeout=timedelta(minutes=1), resources={"tpu": 1}, retries=2)
    assert (spec.replicas, spec.restart_on, spec.build_plan().timeout, spec.build_plan().retries) == (
        (1, 8),
        (OSError,),
        60,
        2,
    )
    assert spec.ray_options == {"num_gpus": 0.5, "resources": {"tpu": 1}}
    assert spec.build().key == "secret"
    assert "secret" not in repr(spec)
    assert (base_spec.args, base_spec.timeout, base_spec.ray_options) == ((), None, {"num_gpus": 0.5})


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"replica": 2}, TypeError, "Did you mean 'replicas'"),
        ({"max_restarts": 2}, TypeError, "Supervisor"),
        ({"max_concurrency": 2}, TypeError, "Use concurrency"),
        ({"lifetime": "detached"}, TypeError, "sets that itself"),
        ({"replicas": 0}, ValueError, "replicas of Packer must be at least 1"),
        ({"replicas": (3, 2)}, ValueError, r"\(2, 3\)"),
        ({"replicas": (1, 2, 3)}, ValueError, "must be an integer"),
        ({"concurrency": True}, ValueError, "must be an integer"),
        ({"timeout": 0}, ValueError, "more than 0"),
        ({"retries": -1}, ValueError, "at least 0"),
        ({"restart_on": "OSError"}, ValueError, "exception classes"),
        ({"overflow": "drop-oldest"}, ValueError, "Did you mean 'drop_oldest'"),
        ({"num_cpus": float("nan")}, ValueError, "0 or more"),
        ({"resources": {"tpu": -1}}, ValueError, "'tpu' in resources"),
        ({"runtime_env": "pip"}, ValueError, "dict"),
        *(({"name": name}, ValueError, "only letters") for name in ("", "a.b", "@a", "a b", "a\n")),
    ],
)
def test_invalid_agent_option_is_rejected(options, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        Packer.options(**options)


def test_bind_rejects_arguments_that_do_not_match_the_constructor():
    with pytest.raises(TypeError, match="unexpected keyword argument 'keys'"):
        OrderProcessor.bind(keys="a")
    with pytest.raises(TypeError, match="too many"):
        Packer.bind(1)


def test_human_plan_lists_the_allowed_answer_topics():
    handler_plan = HandlerPlan("answer", (InputPlan("request", ("shop.order",)),), emits=("approval", "rejection"))
    plan = AgentPlan("human_shop_order", (handler_plan,), timeout=3600, human=True)
    assert Human(Order, Approval | Rejection, timeout=timedelta(hours=1)).build_plan() == plan
    with pytest.raises(TypeError, match="bool is not one"):
        Human(Order, bool)


def test_limits_distinguish_explicit_fields_from_defaults():
    limits = pickle.loads(pickle.dumps(Limits(max_hops=10, max_steps=None, deadline=timedelta(minutes=2))))
    assert limits.get_overrides() == {"max_hops": 10, "max_steps": None, "deadline": 120}
    assert limits.resolve_limits() == ResolvedLimits(max_steps=None, deadline=120)
    assert limits.timeout == 300
    assert Limits(max_hops=10) != Limits()
    assert repr(Limits(max_spawns=0)) == "Limits(max_spawns=0)"
    assert Limits(max_bytes=None).get_overrides() == {"max_bytes": MAX_BYTES}
    with pytest.raises(dataclasses.FrozenInstanceError):
        limits.max_hops = 3


@pytest.mark.parametrize("name", ResolvedLimits.__struct_fields__)
@pytest.mark.parametrize("value", [-1, True, float("nan"), float("inf"), "5", 10**400])
def test_invalid_limit_value_is_rejected(name, value):
    with pytest.raises(ValueError, match=name):
        Limits(**{name: value})


def test_out_of_range_limits_and_rates_are_rejected():
    for invalid_limits in ({"max_hops": 0}, {"max_steps": 1.5}, {"timeout": 0}, {"max_bytes": MAX_BYTES + 1}):
        with pytest.raises(ValueError, match="must be"):
            Limits(**invalid_limits)
    with pytest.raises(TypeError, match="Did you mean 'max_hops'"):
        Limits(max_hop=3)
    assert Rate(5) == Rate(5, per=timedelta(minutes=1))
    for invalid_arguments in ((0, 1), (1, 0)):
        with pytest.raises(ValueError, match="of a Rate"):
            Rate(*invalid_arguments)


@pytest.mark.parametrize(
    ("children", "options", "error_type", "expected_message"),
    [
        ([Packer], {"strategy": "one_for_al"}, ValueError, "Did you mean 'one_for_all'"),
        ([Packer], {"max_restarts": -1}, ValueError, "at least 0"),
        ([Packer], {"within": 0}, ValueError, "more than 0"),
        ([Packer, Supervisor("inner", Packer)], {}, WiringError, "named 'packer'"),
        ([Packer, Supervisor("packer", OrderProcessor)], {}, WiringError, "named 'packer'"),
        ([Packer()], {}, TypeError, r"Packer.bind\(...\)"),
        ([[Packer]], {}, TypeError, r"put a \*"),
        ([Order], {}, TypeError, "Order is not an agent"),
    ],
)
def test_invalid_supervisor_is_rejected(children, options, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        Supervisor("shop", *children, **options)
