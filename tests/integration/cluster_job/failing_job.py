"""A job that always fails: `failing_job.py module|error`."""

import sys

from job_agents import HostInfo, Parcel, Receipt, Sorter

from raybus import Agent, App, on


class FailingAgent(Agent):
    @on
    async def fail(self, parcel: Parcel) -> None:
        raise RuntimeError("handler failed")


agent = {
    "module": Sorter.options(replicas=3).bind(1),
    "error": FailingAgent,
}[sys.argv[1]]
App(f"failing-{sys.argv[1]}", agent, outputs=[Receipt, HostInfo]).run(Parcel(number=1))
