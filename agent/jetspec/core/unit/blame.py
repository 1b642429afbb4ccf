"""A failure that the fallback shares is not the kept command's fault.

A GPU that is late at one boot fails every command. The kept one gives way all the same, since
nobody can know that yet. If its fallback then fails in the same way before it serves, the failure
is taken out of the ledger, and a new run can bring the command back.
"""

from dataclasses import replace

from jetspec.core.ledger.entries import Entry
from jetspec.core.state.model import Blame, State
from jetspec.reasons import Reason

SHARED_FAILURE = "shared_failure"


def add_blame(state: State, entry: Entry) -> State:
    assert entry.problem is not None
    earlier = state.blame
    same = earlier.entries if earlier and earlier.reason is entry.problem.reason else ()
    # Two commands can share a fault of their own, so only one that goes on to serve clears them.
    return replace(state, blame=Blame(entry.problem.reason, (*same, entry.number)))


def note_failure(state: State, reason: Reason) -> State:
    """Of the command that is kept now."""
    blame = state.blame
    shared = blame is not None and blame.reason is reason
    return replace(state, blame=replace(blame, shared=True)) if blame and shared else state


def settle_blame(state: State) -> State:
    """The command that is kept now serves."""
    blame = state.blame
    if blame is None or not blame.shared:
        return replace(state, blame=None)
    ledger = tuple(entry for entry in state.ledger if entry.number not in blame.entries)
    return replace(state, ledger=ledger, blame=None, reopen_for=SHARED_FAILURE)
