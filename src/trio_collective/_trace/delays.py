"""What the calls of all ranks show together: how their clocks differ, and who was late.

The rank that a call waited for last may be innocent: it may only have passed on a late rank's
data, or have been held up itself. So a wait is charged to the member that began the call last,
for the time until it began, less the time that it spent just then waiting for another.
"""

import statistics
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from .reading import EndedCall, Participant, Recording

_MOST_SAMPLES = 1024
_MOST_OPEN_CALLS = 10_000
_DELAYS_REMEMBERED = 16


class _Samples:
    """When meetings ended, by one clock. It keeps an even spread of them, chosen alike by all."""

    def __init__(self) -> None:
        self.times: dict[object, int] = {}
        self._one_in = 1

    def add(self, meeting: object, time: int) -> None:
        if hash(meeting) % self._one_in == 0:
            self.times[meeting] = time
            if len(self.times) > _MOST_SAMPLES:
                self._one_in *= 2
                self.times = {m: t for m, t in self.times.items() if hash(m) % self._one_in == 0}


def line_up_clocks(recordings: Sequence[Recording]) -> None:
    """Set each recording's `shift`, so that members end their meetings together, in the median."""
    samples = {recording.clock: _Samples() for recording in recordings}
    if len(samples) < 2:
        return
    entries: dict[str, dict[object, int]] = defaultdict(dict)
    for recording in recordings:
        # Entering a mesh is a meeting too.
        entries[recording.clock][recording.mesh] = recording.epoch
        for call in recording.calls():
            if call.is_meeting:
                samples[recording.clock].add(call.identity, call.ended)

    unshifted = {clock: samples[clock].times | entries[clock] for clock in samples}
    shifts: dict[str, int] = {}
    agreed: dict[object, int] = {}
    while unshifted:
        # A host may share no mesh with the first, but only with one that does.
        clock = next(
            (clock for clock, times in unshifted.items() if not agreed.keys().isdisjoint(times)),
            next(iter(unshifted)),
        )
        times = unshifted.pop(clock)
        gaps = [agreed[meeting] - time for meeting, time in times.items() if meeting in agreed]
        shifts[clock] = statistics.median_low(gaps or [0])
        for meeting, time in times.items():
            agreed.setdefault(meeting, time + shifts[clock])
    for recording in recordings:
        recording.shift = shifts[recording.clock]


class _Delay(NamedTuple):
    start: int
    end: int
    culprit: Participant


@attrs.define
class _Collective:
    #: The members that have yet to end it, and their earlier waits that are yet to be charged.
    lacks: int
    members: dict[int, EndedCall] = attrs.Factory(dict)
    #: The identities of the calls that its members went on to, after waiting in this one.
    followers: list[object] = attrs.Factory(list)


class Delays:
    """Given every call in order of ending, adds up how long each process kept others waiting.

    A collective is charged once every member has ended it. The waits that its members came from
    are charged first, since they may show that a late member was itself held up. Whatever stays
    open is charged as it stands, oldest first.
    """

    def __init__(self, recordings: Sequence[Recording]) -> None:
        #: Summed over those that waited.
        self.microseconds: Counter[Participant] = Counter()
        #: Some process has deleted its calls up to this time. Judging the others' calls of that
        #: time would blame it as a member that never came.
        self.complete_from = max(
            (r.dropped_until + r.shift for r in recordings if r.dropped_until), default=0
        )
        self._ranks_heard: dict[int, set[int]] = defaultdict(set)
        for recording in recordings:
            self._ranks_heard[recording.mesh].add(recording.rank)
        self._open: OrderedDict[object, _Collective] = OrderedDict()
        # These two are by process and lane.
        self._last_waited_in: dict[tuple[Participant, str], object] = {}
        self._suffered: dict[tuple[Participant, str], deque[_Delay]] = defaultdict(
            lambda: deque(maxlen=_DELAYS_REMEMBERED)
        )

    def add(self, call: EndedCall) -> None:
        if not call.sequence and not call.definition.is_end:
            return  # Waiting for mail is a worker's rest, and nobody's fault.
        if call.began <= self.complete_from:
            return
        identity, rank = call.identity, call.recording.rank
        if identity not in self._open:
            heard = self._ranks_heard[call.recording.mesh]
            expected = heard.intersection(call.definition.members or heard)
            self._open[identity] = _Collective(len(expected))
        collective = self._open[identity]
        if (cancelled := collective.members.get(rank)) is not None:
            self._settle({rank: cancelled})  # It did not happen, and this is the next try.
        else:
            collective.lacks -= 1
        collective.members[rank] = call

        track = call.recording.participant, call.definition.lane
        earlier = self._open.get(self._last_waited_in.get(track))
        if earlier is not None and earlier is not collective:
            earlier.followers.append(identity)
            collective.lacks += 1
        if call.began < call.ended:
            self._last_waited_in[track] = identity

        if collective.lacks <= 0:
            self._close(identity)
        elif len(self._open) > _MOST_OPEN_CALLS:
            self._close(next(iter(self._open)))

    def finish(self) -> None:
        while self._open:
            self._close(next(iter(self._open)))

    def _close(self, identity: object) -> None:
        """Charge a collective, and then each that lacked only that."""
        due = deque([identity])
        while due:
            collective = self._open.pop(due.popleft())
            self._settle(collective.members)
            for follower in filter(self._open.__contains__, collective.followers):
                self._open[follower].lacks -= 1
                if self._open[follower].lacks == 0:
                    due.append(follower)

    def _settle(self, members: dict[int, EndedCall]) -> None:
        """Find whom each member of one collective was waiting for, and charge that rank."""
        latest = max(members, key=lambda rank: members[rank].began)
        for rank, call in members.items():
            awaited = list(_trail(members, rank))
            absent = awaited.pop() if awaited and awaited[-1] not in members else None
            if call.is_meeting or call.definition.is_end:
                late = latest
            else:
                # One that began after this call had ended cannot have held it up.
                relayed = [other for other in awaited[1:] if members[other].began < call.ended]
                late = max([rank, *awaited[:1], *relayed], key=lambda other: members[other].began)
            arrival = min(call.ended, members[late].began)
            self._charge(call, late, call.began, arrival)
            if absent is not None:  # It never came, or left no record.
                self._charge(call, absent, arrival, call.ended)

    def _charge(self, call: EndedCall, rank: int, start: int, until: int) -> None:
        """Charge this part of `call`'s wait to `rank`, or to whoever held it up just then."""
        if until <= start:
            return
        late, lane = call.recording.participants[rank], call.definition.lane
        delays = []
        for own_wait in sorted(self._suffered[late, lane]):
            begin, end = max(own_wait.start, start), min(own_wait.end, until)
            if begin < end and own_wait.culprit != call.recording.participant:
                delays += [_Delay(start, begin, late), _Delay(begin, end, own_wait.culprit)]
                start = end
        for delay in *delays, _Delay(start, until, late):
            if delay.start < delay.end:
                self.microseconds[delay.culprit] += delay.end - delay.start
                self._suffered[call.recording.participant, lane].append(delay)


def _trail(members: dict[int, EndedCall], rank: int) -> Iterator[int]:
    """Whom a member waited for last, whom that one did, and so on."""
    seen = {rank}
    while rank in members and (last := members[rank].last) is not None and last not in seen:
        seen.add(rank := last)
        yield rank
