"""Reruns of committed turns, which a retry starts for an ask that failed as `no_reply`."""

from collections import Counter
from zlib import crc32

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import dead_letters
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import AskScope, Delivery, PriorCommit
from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.state_versions import resolve_state
from raybus.actors.protocol.blobs import find_blob_references
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.records import Envelope, Reopened, StateChange
from raybus.actors.protocol.state_deltas import is_reference
from raybus.actors.protocol.wire import CompleteTurn


def start_reruns(context: BrokerContext, scope: AskScope) -> None:
    """Reopen the turns of `scope.rerun_ids` that are most likely to reply. The rest follow only if these do not."""
    assert scope.committed_turns and scope.rerun_ids
    run = scope.asker.run
    priorities: dict[Delivery, tuple[bool, int]] = {}
    for turn_id in sorted(scope.rerun_ids):
        turn = scope.committed_turns[turn_id]
        output_topics = context.routing.targets[turn.target.address].output_topics
        priorities[turn] = (any(topic in output_topics for topic in scope.reply_topics), turn.event.hop)
    max_priority = max(priorities.values())
    turns = [turn for turn, priority in priorities.items() if priority == max_priority]
    aborted = [delivery for turn in turns if turn.prior_commit for delivery in turn.prior_commit.aborted_deliveries]
    dead_letter_ids = dead_letters.find_caught_dead_letters(run, turns + aborted)
    context.commit(
        Reopened(
            run.id,
            context.now,
            scope=scope.id,
            reruns=tuple(turn.id for turn in turns),
            dead_letter_ids=dead_letter_ids,
        )
    )


def get_input_state(prior_commit: PriorCommit, stored_state: bytes | None) -> bytes | None:
    """Return the stored state for a rerun: that before `prior_commit` if it is recorded, otherwise `stored_state`."""
    change = prior_commit.state_change
    return stored_state if change is None or change.previous is None else change.previous or None


def _resolve_state(context: BrokerContext, delivery: Delivery, stored_state: bytes | None) -> bytes:
    return resolve_state(context.journal, delivery.run.session, delivery.target.agent_name, stored_state) or b""


def list_replaced_blobs(context: BrokerContext, delivery: Delivery, new_state: bytes) -> list[str]:
    """Return the blobs of the stored state that `new_state`, from a rerun, lacks. The replica saw an earlier state."""
    stored_state = _resolve_state(context, delivery, delivery.input_state)
    return sorted(find_blob_references(stored_state) - find_blob_references(new_state))


def build_state_change(delivery: Delivery, new_state: bytes | None, events: list[Envelope]) -> StateChange | None:
    """Describe the commit of a stateful turn inside an ask. Return `None` if one of `events` replies to that ask.

    `new_state` is the stored state after the turn, or `None` if the turn has not changed it.
    """
    if any(event.answers == delivery.event.scope for event in events):
        return None
    if delivery.target.max_batch_size:  # One turn's share of a batch's change is unknown, so a rerun may make none.
        return None
    previous_state = delivery.input_state
    if delivery.prior_commit is not None:
        change = delivery.prior_commit.state_change
        if change is None or new_state is None:
            return change
        if change.is_changed:
            previous_state = change.previous
    if new_state is None:
        return StateChange(False)
    if is_reference(new_state):
        return StateChange(True, previous=previous_state, reference=new_state)
    return StateChange(True, crc32(new_state), previous_state)


def remove_repeated_effects(context: BrokerContext, delivery: Delivery, report: CompleteTurn) -> FailureCause | None:
    """Remove from the `report` of a rerun what its turn has already committed. Return a failure if they conflict."""
    prior_commit = delivery.prior_commit
    assert prior_commit is not None
    conflicts = [
        f"it publishes {topic!r} with another payload" for topic in _remove_repeated_messages(prior_commit, report)
    ]
    try:
        if delivery.target.is_stateful and (
            conflict := _reconcile_state(context, delivery, prior_commit.state_change, report)
        ):
            conflicts.append(conflict)
    except JournalUnavailable:
        raise
    except JournalError as error:
        return FailureCause("invalid", f"{delivery.target.address} cannot compare its states. {error}")
    if not conflicts:
        return None
    return FailureCause(
        "diverged",
        f"{delivery.target.address} ran again after no_reply, and conflicts with its earlier commit: "
        f"{'; '.join(conflicts)}. Nothing was committed. Call run.retry(allow_divergence=True) to publish its changed "
        "messages and keep the stored state.",
    )


def _remove_repeated_messages(prior_commit: PriorCommit, report: CompleteTurn) -> list[str]:
    """Remove the messages of `prior_commit` from `report`. Return the topics on which a payload has changed."""
    unmatched_counts = Counter(
        (event.topic, strip_metadata(event.payload), event.session) for event in prior_commit.events
    )
    new_messages = []
    for message in report.outgoing_messages:
        if unmatched_counts[key := (message.topic, strip_metadata(message.payload), message.session)] > 0:
            unmatched_counts[key] -= 1
        else:
            new_messages.append(message)
    report.outgoing_messages = new_messages
    return sorted({topic for topic, _, _ in +unmatched_counts} & {message.topic for message in new_messages})


def _reconcile_state(
    context: BrokerContext, delivery: Delivery, change: StateChange | None, report: CompleteTurn
) -> str | None:
    """Set `report.state` to the state to store, or `None` to keep the stored one. Return the conflict, if any."""
    if change is not None and not change.is_changed:
        return None
    new_state, report.state = report.state, None
    if change is None or change.previous is None:
        return None if new_state is None else "it changes state that may already include its changes"
    new_state = new_state or _resolve_state(context, delivery, change.previous)
    checksum = crc32(_resolve_state(context, delivery, change.reference)) if change.reference else change.checksum
    if crc32(new_state) == checksum:
        return None
    if crc32(_resolve_state(context, delivery, delivery.input_state)) != checksum:
        return "it computes another state, and a later turn has built on the earlier one"
    report.state = new_state
    return None
