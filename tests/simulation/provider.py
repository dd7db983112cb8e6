"""The external services of a payment program: a payment provider, a model and an operator, with their checks."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime
from random import Random
from zlib import crc32

from raybus.actors.protocol.step_records import decode_step_record
from raybus.actors.replica.runtime.frames import current_frame
from tests.simulation.payments import SCRIPTED_ERROR

_MAX_RETRIES = 25


class Provider:
    """The external services of one program. Their state survives every simulated crash."""

    def __init__(self, simulator, program):
        self.effects = []
        """The item and the receipt of each charge and each request to a human."""
        self.call_count = 0
        self._simulator = simulator
        self._program = program
        self._random = Random(f"provider {simulator.scenario.seed} {program.id} {simulator.faults.is_fault_free}")
        self._receipts_by_key = {}
        self._receipts_by_record = {}
        self._interrupted_records = set()
        """The record keys of the steps that the program itself made raise or time out."""
        self._errors = set()
        self._is_divergence_allowed = False

    async def sleep_randomly(self):
        await asyncio.sleep(self._random.choice((0, 0.001, 0.01, 0.03, 0.08)))

    def has_raised(self, location):
        return location in self._errors

    def claim_error(self, location):
        """Return `True` on the first call for `location`."""
        is_first = location not in self._errors
        self._errors.add(location)
        return is_first

    def raise_first_time(self, location):
        if self.claim_error(location):
            raise RuntimeError(SCRIPTED_ERROR)

    async def read_clock(self) -> str:
        self.call_count += 1
        return datetime.fromtimestamp(1.7e9 + self._simulator.loop.time() + self.call_count, UTC).isoformat()

    async def complete_prompt(self, prompt) -> str:
        """Return a response that differs on every call."""
        await self.sleep_randomly()
        self.call_count += 1
        return f"Thank you for your order, reference {self.call_count}."

    async def charge(self, ctx, item):
        """Charge for `item`. A keyed step is deduplicated by `ctx.key`, and a `once` is not."""
        key = ctx.key if self._program.effect == "keyed step" else object()
        record_key = current_frame.get().prefix.removesuffix("/")
        try:
            await self.sleep_randomly()
            if key not in self._receipts_by_key:
                self._receipts_by_key[key] = self._receipts_by_record[record_key] = self.add_effect(item)
            await self.sleep_randomly()
        except asyncio.CancelledError:
            if item == 1 and self.has_raised("timeout"):
                self._interrupted_records.add(record_key)
            raise
        if self._program.error == "effect" and self.claim_error("effect"):
            self._interrupted_records.add(record_key)
            raise RuntimeError(SCRIPTED_ERROR)
        return self._receipts_by_key[key]

    def add_effect(self, item, receipt=None):
        program = self._program
        self.effects.append((item, receipt := receipt or f"receipt {len(self.effects)}"))
        # A keyed step with a changed argument may be detected only afterwards. `check_run` covers it.
        if not (self._is_divergence_allowed or (program.effect == "keyed step" and program.divergence)):
            self._simulator.require(not self._has_repeated_effect(), "an effect was repeated:", program, self.effects)
        return receipt

    def _has_repeated_effect(self):
        if self._program.has_anonymous_items:
            return len(self.effects) > self._program.item_count
        return max(Counter(item for item, _ in self.effects).values(), default=0) > 1

    async def recover_run(self, run):
        """Act as the operator: resolve what is in doubt, allow what has diverged, and retry until `run` succeeds."""
        simulator = self._simulator
        for _ in range(_MAX_RETRIES):
            result = await run.result(check=False)
            if result.status != "failed":
                return
            reasons = {failure.reason for failure in result.errors}
            if "in_doubt" in reasons:
                await self._resolve_steps(run)
            if "no_reply" in reasons:
                simulator.fixed_run_ids.add(run.id)
            if "diverged" in reasons:
                simulator.covered_features.add("operator: allow_divergence")
                self._is_divergence_allowed = True
            await run.retry(allow_divergence="diverged" in reasons)
        simulator.require(False, "retries make no progress:", self._program, result.errors)

    async def _resolve_steps(self, run):
        simulator = self._simulator
        # A `once` that is still running on a disconnected replica is not for the operator to resolve.
        await asyncio.sleep(2)
        for delivery in list(simulator.model.runs[run.id].deliveries.values()):
            for key, value in list(delivery.cells.items()):
                if not (record := decode_step_record(key, value)).is_in_doubt:
                    continue
                has_cause = (
                    key in self._interrupted_records
                    or not simulator.is_replica_alive(record.owner.rpartition("@")[0])
                    or (record.is_disputed and self._program.divergence)
                    or (
                        self.has_raised("timeout") and key not in self._receipts_by_record and self.claim_error("start")
                    )
                )
                simulator.require(has_cause, "a once is in doubt without cause:", self._program, record)
                step_id = f"{record.name}#{crc32(f'{delivery.id}/{key}'.encode()):08x}"
                receipt = self._receipts_by_record.get(key)
                simulator.covered_features.add(f"operator: {'result' if receipt else 'rerun'}")
                await run.resolve_step(step_id, **({"result": receipt} if receipt else {"rerun": True}))

    def is_failure_expected(self, failure):
        program, detail = self._program, failure["detail"]
        return {
            "error": SCRIPTED_ERROR in detail or (program.error == "timeout" and "TimeoutError" in detail),
            "diverged": program.divergence is not None,
            "in_doubt": program.effect == "once",  # `_resolve_steps` checks the cause.
            "no_reply": program.is_silent,
        }.get(failure["reason"], False)

    def check_run(self, run, outputs):
        """Check the end of the program's run. `outputs` are its decoded payloads."""
        program, require = self._program, self._simulator.require
        reasons = {failure["reason"] for failure in run.failures}
        details = program, self.effects, outputs, reasons
        require(run.status == "done" and len(outputs) == 1, "a payment run did not end with one output:", *details)
        receipts = {int(item): receipt for item, receipt in json.loads(outputs[0]["label"]).items()}
        is_reported = bool(reasons & {"diverged", "in_doubt"}) and program.divergence is not None
        require(len(receipts) == program.item_count - (program.divergence == "skip"), "an item is missing:", *details)
        require(len(set(receipts.values())) == len(receipts), "two items share a receipt:", *details)
        if not is_reported:
            expected_receipts = sorted(receipt for _, receipt in self.effects)
            require(sorted(receipts.values()) == expected_receipts, "an effect was repeated or dropped:", *details)
        if not program.has_anonymous_items:
            require(set(receipts.items()) <= set(self.effects), "an item has another item's receipt:", *details)
        for name in ("concurrency", "identity", "effect", "prompt", "error", "divergence"):
            if value := getattr(program, name):
                self._simulator.covered_features.add(f"payment {name}: {value}")
        self._simulator.covered_features.update(
            ["payment: nested"] * program.is_nested, ["payment: rerun"] * program.is_silent
        )
