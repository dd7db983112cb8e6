"""Validates an app's wiring against a stored journal before the journal's format is upgraded."""

import time

from raybus.actors.journal.interface import Journal
from raybus.actors.protocol.plan import Plan


def check_wiring(plan: Plan, shard: int, journal: Journal) -> None:
    """Recover a broker from `journal` and discard it. Nothing is committed.

    Raises `WiringError` if `plan` cannot resume the shard's open runs or would orphan its state.
    """
    # Only a start that upgrades a journal pays for these imports in the driver.
    from raybus.actors.broker.state_machine import BrokerStateMachine
    from raybus.supervision.policies.limit_checks import DefaultSupervisionPolicy

    BrokerStateMachine(plan, shard, journal, DefaultSupervisionPolicy(), time.time())
