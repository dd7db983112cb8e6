"""The order of `FairQueue`: priorities, then tenants, then sessions."""

import itertools
from collections import Counter
from random import Random

from raybus.actors.broker.state.fair_queue import FairQueue, Flow

entry_ids = itertools.count()


def push_entries(queue, count, priority=0, tenant=None, cost=1):
    for _ in range(count):
        queue.get_flow(priority, tenant).push((priority, tenant, cost, next(entry_ids)), "session")


def pop_entries(queue, count):
    entries = []
    for _ in range(count):
        flow = queue.select_flow()
        queue.charge(flow, flow.peek()[2])
        entries.append(flow.pop())
    return entries


def test_lower_priorities_take_turns_at_a_tenth():
    queue = FairQueue()
    for priority in (-5, 0, 7):
        push_entries(queue, 1000, priority)
    priorities = [entry[0] for entry in pop_entries(queue, 1000)]
    assert priorities[:9] == [7] * 9
    assert Counter(priorities) == {7: 900, 0: 50, -5: 50}


def test_occasional_entry_of_another_tenant_or_higher_priority_is_always_next():
    queue = FairQueue()
    push_entries(queue, 1000, tenant="batch")
    for priority, tenant in [(1, "batch"), (0, "chat")] * 20:
        pop_entries(queue, 2)
        push_entries(queue, 1, priority, tenant)
        assert pop_entries(queue, 1)[0][:2] == (priority, tenant)


def test_tenants_get_equal_costs():
    queue = FairQueue()
    push_entries(queue, 1000, tenant="small", cost=1)
    push_entries(queue, 1000, tenant="large", cost=9)
    assert Counter(entry[1] for entry in pop_entries(queue, 1000)) == {"small": 900, "large": 100}


def test_entry_that_is_returned_unserved_is_charged_once():
    queue = FairQueue()
    for tenant in "ab":
        push_entries(queue, 100, tenant=tenant)
    served = Counter(entry[1] for entry in pop_entries(queue, 20))
    served["a"] -= 6
    queue.refund(queue.get_flow(0, "a"), 6)
    served.update(entry[1] for entry in pop_entries(queue, 26))
    assert served == {"a": 20, "b": 20}


def test_tenant_that_returns_after_each_entry_gets_only_its_share():
    queue, tenants = FairQueue(), []
    push_entries(queue, 1000, tenant="batch")
    for _ in range(100):
        if not queue.get_flow(0, "chat").depth:
            push_entries(queue, 1, tenant="chat")
        tenants.append(pop_entries(queue, 1)[0][1])
    assert Counter(tenants) == {"batch": 50, "chat": 50}


def test_stream_of_new_tenants_does_not_starve_an_old_one():
    queue, tenants = FairQueue(), []
    push_entries(queue, 1000, tenant="old")
    for index in range(100):
        push_entries(queue, 1, tenant=f"new{index}")
        tenants.append(pop_entries(queue, 1)[0][1])
    assert tenants.count("old") >= 5


def test_new_session_waits_for_one_round_of_started_sessions():
    flow = Flow(0, None)
    for index in range(100):
        flow.push(("started", index), "started")
    flow.push("new", "new", is_new=True)
    assert [flow.pop() for _ in range(101)].index("new") == 1


def test_random_operations_lose_nothing_and_keep_each_session_in_order():
    random, queue, expected = Random(1), FairQueue(), {}
    for entry_id in range(20_000):
        operation, keys = random.random(), [key for key, entries in expected.items() if entries]
        if operation < 0.48 or not keys:
            key = random.randrange(3), random.choice((None, "a", "b")), random.choice("xyz")
            expected.setdefault(key, []).append(entry := (*key, entry_id))
            queue.get_flow(*key[:2]).push(entry, key[2], is_new=random.random() < 0.5)
        elif operation < 0.6:
            key = random.choice(keys)
            queue.flows[key[:2]].remove(expected[key].pop(random.randrange(len(expected[key]))), key[2])
        else:
            queue.charge(flow := queue.select_flow(), random.randint(1, 3))
            entry = flow.peek()
            assert flow.pop() is entry is expected[entry[:3]].pop(0)
    remaining = [entry for flow in queue.flows.values() for entry in flow]
    assert Counter(remaining) == Counter(entry for entries in expected.values() for entry in entries)
