"""An app whose state lists every committed turn.

`tests/journal_v1_logs/logs.msgpack` stores its agent, handler, topic and field names, so they must not change.
"""

from raybus import Agent, App, Context, Message, State, on


class Deposit(Message):
    n: int
    note: str = ""


class Checked(Message):
    n: int


class Receipt(Message):
    seen: list[int]


class DepositLog(State):
    seen: list[int] = []


class Clerk(Agent):
    @on
    async def check(self, deposit: Deposit, ctx: Context) -> Checked | None:
        if deposit.note == "bad":
            raise ValueError("a bad deposit")
        if deposit.note == "later":
            return ctx.publish(Checked(n=deposit.n), delay=3600)
        return Checked(n=deposit.n)


class Keeper(Agent):
    @on
    async def keep(self, checked: Checked, deposit_log: DepositLog) -> Receipt:
        deposit_log.seen.append(checked.n)
        return Receipt(seen=deposit_log.seen[-3:])


def build_bank_app(**options):
    return App("bank", Clerk, Keeper, outputs=[Receipt], **options)
