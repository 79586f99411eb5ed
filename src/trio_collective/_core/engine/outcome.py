"""What the block raises, and what the other ranks are told of it.

The body's exception is a user's object, any of whose methods may raise. So it is compared only by
identity, and whatever else is asked of it, such as its text, has a fallback.
"""

import contextlib
import traceback
from collections.abc import Callable
from typing import Final, NoReturn

import trio

from ..errors import PeerFailed
from .state import State

MESSAGE_LENGTH: Final = 2000
TRACEBACK_LENGTH: Final = 16000


_Kinds = type[BaseException] | tuple[type[BaseException], ...]
_DEADLINES: Final = (trio.Cancelled, trio.TooSlowError)


def without(
    error: BaseException | None, unwanted: _Kinds | Callable[[BaseException], bool]
) -> BaseException | None:
    """Remove the leaves that are of some types, or that a function picks.

    Unlike `split`, this takes an error that is no group, and returns the same object if it
    removes nothing.
    """

    def is_unwanted(leaf: BaseException) -> bool:
        return isinstance(leaf, unwanted) if isinstance(unwanted, type | tuple) else unwanted(leaf)

    if isinstance(error, BaseExceptionGroup):
        with contextlib.suppress(Exception):
            matched, rest = error.split(is_unwanted)
            return error if matched is None else rest
    return None if error is None or is_unwanted(error) else error


def lone_error(error: BaseException) -> BaseException:
    """Unwrap groups that hold one error beside any cancellations, or only cancellations."""
    while isinstance(error, BaseExceptionGroup):
        rest = without(error, trio.Cancelled)
        if not isinstance(rest, BaseExceptionGroup):
            rest = error
        elif len(rest.exceptions) > 1:
            return rest
        error = rest.exceptions[0]
    return error


def own_failure(rank: int, error: BaseException) -> PeerFailed:
    """What the other ranks are told when this one ends with `error`."""
    lone, message, text = error, "<its str() failed>", ""
    with contextlib.suppress(Exception):
        lone = lone_error(error)
        message = "" if isinstance(lone, trio.Cancelled) else str.__str__(str(lone))
    with contextlib.suppress(Exception):
        # The frames alone are the fallback, should the exception fail to be formatted.
        text = "".join(traceback.format_tb(error.__traceback__))
        text = "".join(traceback.format_exception(error))
    if len(text) > TRACEBACK_LENGTH:
        text = "...\n" + text[-TRACEBACK_LENGTH:]
    return PeerFailed(rank, None, type(lone).__name__, message[:MESSAGE_LENGTH], text)


def _own_part(state: State, error: BaseException | None) -> BaseException | None:
    """What is left of `error` without the mesh's own failure."""
    failure = {id(cause) for cause in state.all_causes}
    return without(error, lambda leaf: id(leaf) in failure)


def conclude(state: State, escaped: BaseException | None) -> None:
    """Decide what the other ranks are told, now that the body has ended."""
    own = _own_part(state, escaped)
    if own is not None and not state.decided.is_set():
        state.fail(own_failure(state.rank, own))
    elif own is not None and state.abandoned and without(own, _DEADLINES) is not None:
        # The call was cancelled because of this error, so this is the first cause.
        state.fail_abandoned(own_failure(state.rank, own))


def outcome(state: State, escaped: BaseException | None) -> BaseException | None:
    """What the block raises: the body's own error first, and each cause of a failure once."""
    own = _own_part(state, escaped)
    if own is None:
        return None if state.failure is None else state.error()
    if state.abandoned is not None:
        _note_on_timeouts(own, str(state.abandoned))
    if own is escaped or state.abandoned is not None:
        return own
    if without(own, trio.Cancelled) is None:
        # As in a nursery, an error goes before a cancellation, which is delivered again.
        return state.error()
    assert isinstance(own, BaseExceptionGroup)
    return BaseExceptionGroup(own.message, [*own.exceptions, state.error()])


def _note_on_timeouts(error: BaseException, note: str) -> None:
    if isinstance(error, BaseExceptionGroup):
        for part in error.exceptions:
            _note_on_timeouts(part, note)
    elif isinstance(error, _DEADLINES):
        # A `fail_after` outside the block has yet to make its TooSlowError. That will have this
        # Cancelled as its context, so the note still shows in the traceback.
        error.add_note(note)


def raise_unchanged(error: BaseException) -> NoReturn:
    """Raise `error`, without making the exception that is being handled its context."""
    context = error.__context__
    try:
        raise error
    finally:
        object.__setattr__(error, "__context__", context)  # It may be a frozen dataclass.
        del error, context
