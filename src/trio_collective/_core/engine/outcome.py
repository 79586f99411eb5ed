"""What the block raises, and what the other ranks are told of it.

The body's exception is a user's object, any of whose methods may raise. So it is compared only by
identity, and whatever else is asked of it has an answer that needs nothing of it.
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


def without(
    error: BaseException | None, unwanted: Callable[[BaseException], bool]
) -> BaseException | None:
    """`error` less the leaves that are `unwanted`: the same object, if none is."""
    if isinstance(error, BaseExceptionGroup):
        with contextlib.suppress(Exception):
            matched, rest = error.split(unwanted)
            return error if matched is None else rest
    return None if error is None or unwanted(error) else error


def is_cancelled(error: BaseException) -> bool:
    return isinstance(error, trio.Cancelled)


def _is_deadline(error: BaseException) -> bool:
    return isinstance(error, trio.Cancelled | trio.TooSlowError)


def lone_error(error: BaseException) -> BaseException:
    """What nurseries have wrapped, if it is one error, or nothing but cancellations."""
    while isinstance(error, BaseExceptionGroup):
        rest = without(error, is_cancelled)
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
        message = "" if is_cancelled(lone) else str.__str__(str(lone))
    with contextlib.suppress(Exception):
        text = "".join(traceback.format_tb(error.__traceback__))
        text = "".join(traceback.format_exception(error))
    if len(text) > TRACEBACK_LENGTH:
        text = "...\n" + text[-TRACEBACK_LENGTH:]
    return PeerFailed(rank, None, type(lone).__name__, message[:MESSAGE_LENGTH], text)


def _own_part(state: State, error: BaseException | None) -> BaseException | None:
    failure = {id(cause) for cause in (state.abandoned, *state.causes)}
    return without(error, lambda leaf: id(leaf) in failure)


def conclude(state: State, escaped: BaseException | None) -> None:
    """Decide what the other ranks are told, now that the body has ended."""
    own = _own_part(state, escaped)
    if own is not None and not state.decided.is_set():
        state.fail(own_failure(state.rank, own))
    elif own is not None and state.abandoned and without(own, _is_deadline) is not None:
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
    if without(own, is_cancelled) is None:
        # As in a nursery, an error goes before a cancellation, which is delivered again.
        return state.error()
    assert isinstance(own, BaseExceptionGroup)
    return BaseExceptionGroup(own.message, [*own.exceptions, state.error()])


def _note_on_timeouts(error: BaseException, note: str) -> None:
    if isinstance(error, BaseExceptionGroup):
        for part in error.exceptions:
            _note_on_timeouts(part, note)
    elif _is_deadline(error):
        # A scope outside the block has yet to make its TooSlowError, with this as the context.
        error.add_note(note)


def raise_unchanged(error: BaseException) -> NoReturn:
    # A plain `raise` here would make what the body raised the context of its own replacement.
    context = error.__context__
    try:
        raise error
    finally:
        object.__setattr__(error, "__context__", context)  # it may be frozen
        del error, context
