"""Judges a history by the promises, and notes each use of a limit that they state."""

import enum

from trio_collective import (
    Abandoned,
    CollectiveErrorGroup,
    ConnectTimeout,
    Deadlock,
    Desync,
    LengthMismatch,
    PeerClosed,
    PeerFailed,
    PeerLost,
)

from .plan import HARMLESS, ODD_GROUP, SAME_PATTERN, Kind

#: Seconds, apart from link delays, in which a deadlock or a failure must end every block.
_PROMPTLY = 3
#: The faults that can strike in the last exchange.
_AT_ANY_MOMENT = (Kind.CRASH, Kind.CANCEL_BLOCK, Kind.LONG_PARTITION, Kind.OWN_ERROR, Kind.FREEZE)


class Violation(Exception):
    """The library broke a promise."""


class Allowance(enum.Enum):
    TOLD_DIFFERENTLY = "independent failures were told differently"
    NOTICE_LOST = "a notice was stuck, leaving PeerClosed"
    LAST_EXCHANGE = "only some ranks saw a fault in the last exchange"
    # A notice needs a connection to travel on.
    NOT_YET_CONNECTED = "a rank that was not yet connected got no notice"


def require(holds, complaint):
    if not holds:
        raise Violation(complaint)


def judge(plan, history):
    """Raise `Violation`, or return the allowances without which this history would be one."""
    return _Trial(plan, history).judge()


class _Trial:
    def __init__(self, plan, history):
        self.plan, self.history, self.fault = plan, history, plan.fault
        self.victim = history.actors[plan.fault.victim]
        self.failed = [actor for actor in history.actors if not actor.left_normally]
        self.used = set()
        # A ping may have been on its way already.
        self.least_silence = plan.unresponsive - plan.link_delay

    def judge(self):
        history = self.history
        require(not history.wrong_data, f"wrong data: {history.wrong_data[:1]}")
        require(not history.hung, f"some ranks never ended: {history.hung}")
        require(not history.tasks_leaked, "a task outlived its block")
        if len(self.failed) < self.plan.size:
            self.check_normal_exit()
        for actor in self.failed:
            if actor is self.victim and self.check_own_fate():
                continue
            self.check_error(actor)
            self.check_promptness(actor)
        self.check_agreement()
        return self.used

    def check_normal_exit(self):
        history, kind = self.history, self.fault.kind
        require(
            all(actor.body_ended for actor in history.actors),
            "a rank left normally, though not every body ended normally",
        )
        if kind is Kind.WRONG_CALL:
            only_logged = self.fault.step.mistake == "mailbox" and history.stop_requested
            require(only_logged, "a rank left normally after a wrong call")
        if kind is Kind.CRASH and self.victim.crashed:
            require(history.all_bodies_had_ended, "a rank left normally after an early crash")
        if any(actor.error for actor in self.failed):
            require(
                kind in _AT_ANY_MOMENT,
                "some ranks left normally, and some did not",
            )
            self.used.add(Allowance.LAST_EXCHANGE)

    def check_own_fate(self):
        """Check a victim that should end otherwise than its peers, and say if this is one."""
        victim = self.victim
        match self.fault.kind:
            case Kind.CRASH:
                return victim.crashed
            case Kind.CANCEL_BLOCK if victim.block.cancel_called:
                require(victim.error is None, "a cancellation did not leave the block as itself")
            case Kind.RAISE | Kind.RAISE_IN_SIBLING | Kind.RAISE_DURING_PAUSE if victim.mesh:
                require(
                    victim.error is victim.body_error and self.history.struck_at is not None,
                    "an exception did not leave the block as itself",
                )
            case _:
                return False
        return True

    def check_error(self, actor):
        error = actor.error
        require(type(error) is CollectiveErrorGroup, f"rank {actor.rank} raised {error!r}")
        causes = error.exceptions
        require(len(set(map(repr, causes))) == len(causes), f"rank {actor.rank} has a cause twice")
        for cause in causes:
            # A rank can have abandoned a call, or finished before one; it cannot have vanished.
            own_error = self.fault.kind is Kind.OWN_ERROR and type(cause) is PeerFailed
            if (
                not own_error
                and type(cause) is not Deadlock
                and getattr(cause, "call", None) is None
            ):
                named = getattr(cause, "missing", [getattr(cause, "rank", None)])
                require(actor.rank not in named, f"rank {actor.rank} blames itself: {cause!r}")
            require(self.explains(cause, actor), f"rank {actor.rank} blames {cause!r}")

    def explains(self, cause, actor):
        """Whether `cause`, as `actor` reports it, is the fault that was injected."""
        fault, history, kind = self.fault, self.history, type(cause)
        if fault.kind is Kind.DEADLOCK:
            return kind is Deadlock and cause.cycle in _rotations(fault.step.ranks)
        if fault.kind in HARMLESS or history.struck_at is None:
            return False
        if fault.kind is Kind.WRONG_CALL:
            return self.explains_wrong_call(cause)
        if fault.kind is Kind.LONG_PARTITION:
            return self.explains_partition(cause, actor)

        closed = kind is PeerClosed and cause.call is None
        if kind is ConnectTimeout:
            return history.stage == "connecting" and self.times_out_on(cause, {fault.victim})
        if closed and fault.kind is Kind.RAISE_DURING_PAUSE and actor.rank == fault.paused:
            # It read nothing for longer than a failing rank stays, and its buffers can fill.
            return fault.seconds > 1 and not self.plan.roomy and self.allow(Allowance.NOTICE_LOST)
        if fault.kind is Kind.FREEZE and actor is self.victim:
            # On waking it hears that it was given up, and tells that from its own side.
            stuck = closed and not self.plan.roomy
            return kind is PeerLost or (stuck and self.allow(Allowance.NOTICE_LOST))
        if closed and cause.rank != fault.victim:
            # Neither the victim nor the rank that followed it had a connection to tell this one on.
            others = (self.victim, history.actors[cause.rank])
            untold = all(actor.rank not in other.places for other in others)
            return untold and self.allow(Allowance.NOT_YET_CONNECTED)
        if getattr(cause, "rank", None) != fault.victim:
            return False
        match fault.kind:
            case Kind.CRASH:
                return closed
            case Kind.FREEZE:
                return kind is PeerLost and actor.left_at >= history.struck_at + self.least_silence
            case Kind.CANCEL_CALL:
                call = kind is Abandoned and (cause.call.kind, cause.call.group)
                return call == history.cancelled_call
            case Kind.CANCEL_BLOCK if closed:
                return history.stage == "connecting" and self.allow(Allowance.NOT_YET_CONNECTED)
            case Kind.CANCEL_BLOCK if kind is Abandoned:
                return history.stage == "body"
            case Kind.CANCEL_BLOCK:
                return kind is PeerFailed and cause.type_name == "Cancelled"
        name = "Hostile" if fault.hostile else "Injected"
        return kind is PeerFailed and (cause.type_name, cause.message) == (name, "on purpose")

    def explains_wrong_call(self, cause):
        step, kind = self.fault.step, type(cause)
        if kind is LengthMismatch:
            return step.mistake == "length" and step.culprit in (cause.rank, cause.observer)
        if kind is Desync and step.mistake == "mailbox" and self.history.stop_requested:
            return False
        if kind is Desync:
            return (
                step.mistake != "length"
                and step.culprit in (cause.rank, cause.observer)
                and cause.expected != cause.received
                and ODD_GROUP in (cause.expected.group, cause.received.group)
            )
        # A mistake that changes who sends to whom can leave a rank with no frame to compare.
        if step.mistake in SAME_PATTERN:
            return False
        if kind is Deadlock:
            return step.culprit in cause.cycle
        if kind is PeerClosed and cause.call is not None:
            return cause.call.group == ODD_GROUP and self.history.actors[cause.rank].body_ended
        return False

    def explains_partition(self, cause, actor):
        # Both ends of a cut link fail, and a rank that reaches both may pass on either's story.
        suspects = {rank for side in self.fault.sides for rank in side}
        if type(cause) is ConnectTimeout:
            return not self.history.all_had_entered and self.times_out_on(cause, suspects)
        if type(cause) is PeerLost:
            waited = actor.left_at - self.history.struck_at
            return cause.rank in suspects and waited >= self.plan.liveness - 1e-6
        if type(cause) is PeerClosed and cause.call is None:
            # The far side gave up on the connection, and only its reset got through.
            return (
                cause.rank in suspects and self.fault.one_way and self.allow(Allowance.NOTICE_LOST)
            )
        return False

    def times_out_on(self, cause, suspects):
        missing = set(cause.missing)
        if missing <= suspects:
            return bool(missing)
        # Without a rendezvous, a rank that followed the fault looks like one that never came.
        return (
            not self.plan.by_rendezvous
            and bool(missing & suspects)
            and self.allow(Allowance.NOT_YET_CONNECTED)
        )

    def allow(self, allowance):
        self.used.add(allowance)
        return True

    def check_promptness(self, actor):
        plan, history, fault = self.plan, self.history, self.fault
        since, limit, links = history.struck_at, _PROMPTLY, 3
        if fault.kind is Kind.DEADLOCK:
            require(len(history.came_to_rest) == len(fault.step.ranks), "a Deadlock came early")
            # One probe goes round, its origin tells the lowest rank, and a second goes round.
            since, links = max(history.came_to_rest.values()), links + 2 * len(fault.step.ranks) + 1
        elif fault.kind is Kind.WRONG_CALL:
            # It shows only when the other members get there, so count from the first to know.
            since = min(other.left_at for other in self.failed)
        elif fault.kind is Kind.LONG_PARTITION:
            limit += plan.liveness
        elif actor.rank == fault.paused:
            limit += fault.seconds
        elif fault.kind is Kind.FREEZE:
            limit += 1.25 * plan.unresponsive
        if fault.step is None and not history.all_had_entered and actor.mesh is None:
            limit += max(plan.arrivals) + plan.connect_timeout
        took = actor.left_at - since
        require(took <= limit + links * plan.link_delay, f"rank {actor.rank} took {took:.2f} s")

    def check_agreement(self):
        """Each rank that meets a mismatch, or loses a link, has a failure of its own to tell."""
        if self.fault.kind in (Kind.WRONG_CALL, Kind.LONG_PARTITION):
            stories = {frozenset(map(_gist, actor.error.exceptions)) for actor in self.failed}
            if len(stories) > 1:
                self.used.add(Allowance.TOLD_DIFFERENTLY)


def _gist(cause):
    """A cause, whichever side it is told from."""
    ranks = [getattr(cause, name, None) for name in ("rank", "observer")]
    return type(cause), frozenset(getattr(cause, "cycle", getattr(cause, "missing", ranks)))


def _rotations(ring):
    return [ring[start:] + ring[:start] for start in range(len(ring))]
