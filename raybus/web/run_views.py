"""The forms in which the gateway returns a run to its caller."""

from dataclasses import dataclass
from typing import Any, NotRequired

from typing_extensions import TypedDict

from raybus.reports import schemas


class OwnRunSummary(TypedDict):
    """A run, with the id and session by which the caller knows it. Only an operator gets `steps` and `tokens`."""

    id: str
    session: str
    topic: str
    status: str
    started: str
    ended: str | None
    seconds: float | None
    steps: NotRequired[int]
    tokens: NotRequired[int]


class OwnRunPage(TypedDict):
    """Newest first. `next` is the cursor of the following page, if there is one."""

    runs: list[OwnRunSummary]
    next: str | None


class OwnRunReport(OwnRunSummary):
    """A run as a user sees it, with its outputs so far."""

    outputs: list[schemas.Output]


class FailureReason(TypedDict):
    """All that a user sees of a failure."""

    reason: str


class OwnRunResult(TypedDict):
    """The result of a run as a user sees it. `output` is the payload of the last of `outputs`."""

    id: str
    session: str
    status: str
    output: Any
    outputs: list[schemas.Output]
    errors: list[FailureReason]


@dataclass(frozen=True)
class CallerResult:
    """The result of a run, as its caller may see it."""

    id: str
    session: str
    status: str
    view: OwnRunResult | schemas.RunResultView
    """The whole result, which serializes to strict JSON."""

    @property
    def outputs(self) -> list[schemas.Output]:
        """The `topic` and the JSON `payload` of each output, in commit order."""
        return self.view["outputs"]

    @property
    def error(self) -> str | None:
        """A description of why the run failed or that it was cancelled, or else `None`."""
        if self.status != "failed":
            return "The run was cancelled." if self.status == "cancelled" else None
        causes = (
            f"{error['reason']}: {detail}" if (detail := error.get("detail")) else error["reason"]
            for error in self.view["errors"]
        )
        return f"The run failed: {'; '.join(dict.fromkeys(causes))}"
