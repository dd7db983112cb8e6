"""An app whose join fires without a failed branch, and again with that branch after a retry."""

from raybus import Agent, App, Context, Message, on


class Start(Message): ...


class Branch(Message):
    should_fail: bool


class BranchResult(Message): ...


class Total(Message):
    count: int


class Splitter(Agent):
    @on
    async def split(self, start: Start) -> list[Branch]:
        return [Branch(should_fail=True), Branch(should_fail=False)]

    @on
    async def process(self, branch: Branch, ctx: Context) -> BranchResult:
        if branch.should_fail and ctx.attempt == 1:
            raise ConnectionError
        return BranchResult()

    @on
    async def count(self, results: list[BranchResult]) -> Total:
        return Total(count=len(results))


def build_app():
    return App("retried_join", Splitter, outputs=[Total])
