"""Nondeterministic handlers. Each pays for a few items, with different timing and prompts on every attempt."""

import asyncio
import contextvars
from dataclasses import dataclass

SCRIPTED_ERROR = "scripted failure"

CONCURRENCY_PATTERNS = ("sequence", "gather", "task_group", "pool", "as_completed")
IDENTITIES = ("argument", "immutable capture", "mutable capture", "position")
EFFECTS = ("keyed step", "once", "request")

_current_item = contextvars.ContextVar("current_item")
"""The item that the current task processes. Unlike an argument, it is not part of a step's identity."""


@dataclass(frozen=True)
class Program:
    id: int
    item_count: int
    concurrency: str
    identity: str
    """What distinguishes the call for one item from the call for another."""
    effect: str
    is_nested: bool
    """Whether each effect is inside an enclosing step."""
    prompt: str | None
    """`recorded` has the time from a step, and its response goes into the effect. `changing` has the current time."""
    error: str | None
    """Where one attempt raises: in a `sibling` task, at the `end`, in an `effect`, or by a `timeout` around one."""
    divergence: str | None
    """`argument` passes the response to a changing prompt to the effect. `skip` omits an item that was paid."""
    answer_delay: float
    """Seconds until a human answers a request."""
    is_silent: bool
    """Whether the program omits its reply until the first retry."""

    @property
    def has_anonymous_items(self):
        """Equal calls from a pool of workers have no identity, so any item may get any of their receipts."""
        return self.identity == "position" and (self.concurrency == "pool" or self.effect == "request")


def generate_program(random, id, is_callee, long_delay):
    effect = random.choice(EFFECTS)
    divergence = random.choice((None, None, None, None, "argument", None if effect == "keyed step" else "skip"))
    errors = (None, "sibling", "sibling", "end") + (() if effect == "request" else ("effect", "timeout"))
    return Program(
        id=id,
        item_count=random.randint(2, 4),
        concurrency=random.choice(CONCURRENCY_PATTERNS),
        identity=random.choice(IDENTITIES),
        effect=effect,
        is_nested=random.random() < 0.3,
        prompt="changing" if divergence == "argument" else random.choice((None, "recorded", "changing")),
        error="end" if divergence == "skip" else random.choice(errors),
        divergence=divergence,
        answer_delay=long_delay if divergence is None and random.random() < 0.1 else random.choice((0.01, 0.1)),
        is_silent=is_callee and divergence is None and random.random() < 0.5,
    )


async def run_program(program, ctx, provider, request_approval):
    """Return the receipt of each item, by item."""
    item_count = program.item_count - (program.divergence == "skip" and provider.has_raised("end"))
    receipts = {}

    async def process_item(item):
        _current_item.set(item)
        await provider.sleep_randomly()
        if item == 0 and program.error == "sibling":
            provider.raise_first_time("sibling")
        memo = await _write_memo(program, ctx, provider, item)
        timeout = 0.005 if item == 1 and program.error == "timeout" and provider.claim_error("timeout") else None
        async with asyncio.timeout(timeout):
            receipts[item] = await _pay(program, ctx, provider, request_approval, item, memo)

    await _RUNNERS[program.concurrency](process_item, range(item_count))
    if program.error == "end":
        provider.raise_first_time("end")
    return (
        dict(zip(sorted(receipts), sorted(receipts.values()), strict=True)) if program.has_anonymous_items else receipts
    )


async def _write_memo(program, ctx, provider, item):
    if program.prompt is None:
        return ""
    # Items that only their position distinguishes must have equal memos.
    subject = "an item" if program.identity != "argument" else f"item {item}"
    if program.prompt == "changing":
        now = await provider.read_clock()
    else:  # A pool's workers may swap the results of equal calls, which would change the prompt.
        now = await ctx.step(f"clock {item}" if program.concurrency == "pool" else "clock", provider.read_clock)
    response = await ctx.step("model", provider.complete_prompt, f"It is {now}. Write a memo for {subject}.")
    is_used = program.divergence == "argument" or (program.prompt == "recorded" and program.identity == "argument")
    return response if is_used else ""


async def _pay(program, ctx, provider, request_approval, item, memo):
    async def perform_effect(item, memo):
        if program.effect == "request":
            return await request_approval(None if program.identity == "position" else item, memo)

        async def charge(item, memo):
            return await provider.charge(ctx, item)

        return await _call_step(
            program, ctx.once if program.effect == "once" else ctx.step, "charge", charge, item, memo
        )

    if program.is_nested:
        return await _call_step(program, ctx.step, "checkout", perform_effect, item, memo)
    return await perform_effect(item, memo)


def _call_step(program, step, name, function, item, memo):
    """Call `function(item, memo)` as a step, with `item` passed as `program.identity` says."""
    order = {"item": item}

    async def take_argument(item, memo) -> str:
        return await function(item, memo)

    async def capture_immutable(memo) -> str:
        return await function(item, memo)

    async def capture_mutable(memo) -> str:
        return await function(order["item"], memo)

    async def read_context_variable(memo) -> str:
        return await function(_current_item.get(), memo)

    if program.identity == "argument":
        return step(name, take_argument, item, memo)
    functions = dict(zip(IDENTITIES[1:], (capture_immutable, capture_mutable, read_context_variable), strict=True))
    return step(name, functions[program.identity], memo)


async def _run_in_sequence(process_item, items):
    for item in items:
        await process_item(item)


async def _run_with_gather(process_item, items):
    await asyncio.gather(*map(process_item, items))


async def _run_in_task_group(process_item, items):
    async with asyncio.TaskGroup() as group:
        for item in items:
            group.create_task(process_item(item))


async def _run_in_pool(process_item, items):
    queue = iter(items)
    await _run_in_task_group(lambda _: _run_in_sequence(process_item, queue), range(2))


async def _run_as_completed(process_item, items):
    tasks = [asyncio.create_task(process_item(item)) for item in items]
    for task in tasks:  # Only the first exception is awaited.
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
    for completion in asyncio.as_completed(tasks):
        await completion


_RUNNERS = dict(
    zip(
        CONCURRENCY_PATTERNS,
        (_run_in_sequence, _run_with_gather, _run_in_task_group, _run_in_pool, _run_as_completed),
        strict=True,
    )
)
