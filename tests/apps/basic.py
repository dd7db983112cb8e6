"""Messages, state and agents that the in-process tests share. Each message carries an arbitrary integer `n`."""

from raybus import Agent, Failure, Message, State, on


class Start(Message):
    n: int = 0


class Ping(Message):
    n: int = 0


class Pong(Message):
    n: int = 0


class Extra(Message):
    n: int = 0


class Out(Message):
    n: int = 0
    text: str = ""


class NumberLog(State):
    numbers: list[int] = []


class Echo(Agent):
    @on
    async def echo(self, ping: Ping) -> Pong:
        return Pong(n=ping.n)


class FallbackAgent(Agent):
    @on
    async def handle_failure(self, failure: Failure) -> Out:
        return Out(text=failure.reason)
