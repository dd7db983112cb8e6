"""`load` publishes until killed and prints the accepted count. `resume COUNT` finishes and verifies those runs."""

import asyncio
import itertools
import sys

from raybus import JournalError, SystemStopped
from raybus.cluster.journal import ownership
from tests.apps.bank import Deposit, DepositLog, Keeper, build_bank_app

SESSION_COUNT = 50


async def publish_until_killed(system):
    for first_number in itertools.count(step=SESSION_COUNT):
        numbers = range(first_number, first_number + SESSION_COUNT)
        await asyncio.gather(*(system.publish(Deposit(n=n), f"s{n % SESSION_COUNT}", f"r{n}") for n in numbers))
        print("accepted", numbers.stop)
        await asyncio.sleep(0.01)


async def resume_and_verify(system, accepted_count):
    results = await asyncio.gather(*(run.result() for run in await system.runs(limit=None)))
    assert {(result.status, result.steps) for result in results} == {("done", 2)}
    numbers = sorted(int(result.id[1:]) for result in results)
    assert numbers[:accepted_count] == list(range(accepted_count))
    for session in range(SESSION_COUNT):
        deposit_log = await system.state(Keeper, f"s{session}", DepositLog)
        assert deposit_log.seen == [n for n in numbers if n % SESSION_COUNT == session]
    print("verified")

    await asyncio.to_thread(sys.stdin.readline)
    try:
        await system.run(Deposit(n=0))
    except (JournalError, SystemStopped) as error:
        print(error)


async def main():
    ownership.LEASE_TIMEOUT_SECONDS = 1
    async with build_bank_app().start() as system:
        await (publish_until_killed(system) if sys.argv[1] == "load" else resume_and_verify(system, int(sys.argv[2])))


asyncio.run(main())
