"""A state for tests, and a check that what clients saw of it was linearizable.

The state is the list of all commands so far, and each command is unique. So the final state shows
the one order that a history can have had, and the check needs no search.
"""

import itertools
import math

import attrs


class Refused(Exception):
    pass


def apply(state, command):
    """Commands are strings. Returns the command's index; one that starts with "bad" raises."""
    return _append(state, command, raises=command.startswith("bad"))


def old_apply(state, command):
    """An earlier version, which also raises for commands that start with "new"."""
    return _append(state, command, raises=command.startswith(("bad", "new")))


def _append(state, command, raises):
    # A command that raises leaves a trace, as real ones may, by which drift shows.
    state.append(f"{command}!" if raises else command)
    if raises:
        raise Refused(command)
    return len(state) - 1


@attrs.define(eq=False)
class Call:
    #: None for a `catch_up`.
    command: str | None
    began: int
    ended: float = math.inf
    #: What `submit` returned or raised, or the state after a `catch_up`.
    result: object = None


class History:
    def __init__(self):
        self.calls, self._clock = [], itertools.count()

    def begin(self, command=None):
        self.calls.append(Call(command, next(self._clock)))
        return self.calls[-1]

    def end(self, call, result):
        call.ended, call.result = next(self._clock), result

    @property
    def finished(self):
        return [call for call in self.calls if call.ended < math.inf]

    def check(self, final):
        """`final` is the state after a `catch_up` that began after every finished call."""
        order = _commands(final)
        places = {command: index for index, command in enumerate(order)}
        assert len(places) == len(order), "a command was applied twice"
        assert places.keys() <= {call.command for call in self.calls}, "a command was made up"
        points = {}
        for call in self.calls:
            if call.command in places:
                points[call] = index = places[call.command]
                if isinstance(call.result, Refused):
                    assert final[index].endswith("!"), f"{call} was run again after it had raised"
                elif isinstance(call.result, int):
                    assert (call.result, call.command) == (index, final[index]), f"{call} moved"
            elif call.ended < math.inf:
                assert call.command is None, f"{call} was acknowledged, and is lost"
                assert _commands(call.result) == order[: len(call.result)], f"{call} is no prefix"
                points[call] = len(call.result) - 0.5
        # No call may take effect before one that had ended when it began.
        latest_start = -1
        for call in sorted(points, key=lambda call: (points[call], call.began)):
            assert call.ended > latest_start, f"{call} had ended, and a later call missed it"
            latest_start = max(latest_start, call.began)


def _commands(state):
    return [command.removesuffix("!") for command in state]
