"""Draws everything about one run from its seed: mesh, network, settings, program and fault."""

import enum
import itertools
import math
import random

import attrs

from .collectives import ARRAY_CALLS, FORMS, MOVES, OPERATORS, ROOTED, Collective
from .steps import LastMail, Mail, NearDeadlock, Ring, Ticks, Work, WrongCall

METHODS = (*MOVES, *(f"{move}_object" for move in MOVES), "all_gather_i64", "barrier", *ARRAY_CALLS)
#: Those after which every member still sends and takes the same frames.
SAME_PATTERN = ("label", "op", "type", "length", "refused", "mailbox")
MISTAKES = (*SAME_PATTERN, "members", "root", "method", "skipped", "extra")
#: The id of the group in which a wrong call is made.
ODD_GROUP = "odd"

_PIECE = 2**20
#: Room for a failure notice with its traceback, or for a probe with its path.
_NOTICE = 8000


class Kind(enum.Enum):
    NONE = "none"
    PAUSE = "pause"
    SHORT_PARTITION = "short partition"
    LONG_PARTITION = "long partition"
    CRASH = "crash"
    CANCEL_CALL = "cancelled call"
    CANCEL_BLOCK = "cancelled block"
    RAISE = "exception in the body"
    RAISE_IN_SIBLING = "exception in a sibling task"
    RAISE_DURING_PAUSE = "exception while a peer is paused"
    OWN_ERROR = "error in the library's own code"
    FREEZE = "pause beyond `unresponsive`"
    WRONG_CALL = "wrong call"
    DEADLOCK = "deadlock"


#: The faults that a mesh must ride out.
HARMLESS = (Kind.NONE, Kind.PAUSE, Kind.SHORT_PARTITION)


@attrs.frozen
class Fault:
    kind: Kind
    victim: int
    #: It strikes once the victim's tasks have run `turns` times after this point: "start", "end"
    #: (of the body), or the number of a step among the victim's.
    after: str | int | None = None
    turns: int = 0
    #: How long a pause or a partition lasts.
    seconds: float = 0
    paused: int | None = None
    #: A partition's two sides, and whether only what the first sends is held back.
    sides: tuple[tuple[int, ...], ...] = ()
    one_way: bool = False
    #: For a fault that is a step of the program.
    step: Ring | WrongCall | None = None
    #: Whether the exception raises when it is looked at, and how long the body takes to unwind.
    hostile: bool = False
    unwinding: float = 0


@attrs.frozen
class Plan:
    size: int
    by_rendezvous: bool
    #: When each rank starts.
    arrivals: tuple[float, ...]
    latency: tuple[float, float]
    buffer_size: int
    #: Whether a connection can hold all that may be sent on it while nobody reads.
    roomy: bool
    #: The most time that a control message can need to cross a link, behind a piece of data.
    link_delay: float
    #: Each rank's own.
    windows: tuple[int, ...]
    liveness: float
    unresponsive: float
    connect_timeout: float
    #: Phases that run in turn. Each has lanes that run at once, and each lane a list of steps.
    program: list[dict[str, list]]
    fault: Fault

    def steps(self):
        return _steps(self.program)


def _steps(program):
    return [step for phase in program for lane in phase.values() for step in lane]


def draw_plan(seed):
    return _Drawing(seed).plan()


class _Drawing:
    def __init__(self, seed):
        self.luck = luck = random.Random(f"plan {seed}")
        self.serials = itertools.count(0, 100)
        # In rotation, so that any hundred or so seeds in a row have them all.
        self.kind = list(Kind)[seed % len(Kind)]
        self.mistake = MISTAKES[seed // len(Kind) % len(MISTAKES)]
        self.large = luck.random() < 0.025
        self.size = luck.randint(17, 20) if self.large else luck.choice([2, 2, 3, 3, 3, 4, 4, 5, 6])
        self.everyone = tuple(range(self.size))
        self.groups = [(0, self.everyone)]
        self.groups += [(id, self.some_ranks(at_least=1)) for id in (1, "left", "right")]
        self.liveness = luck.choice([2, 5, 30])
        # Small buffers go with small payloads, which keeps a seed cheap.
        scales = {300: [100, 1000, 2**16], 6000: [2000, 2**14, 2**18], 150_000: [2**15, 2**18]}
        self.longest = luck.choice([300] if self.large else [300, 300, 300, 6000, 6000, 150_000])
        self.buffer_size = 2**16 if self.large else luck.choice(scales[self.longest])
        if self.size <= 4 and luck.random() < 0.08:
            self.longest, self.buffer_size = 1_700_000, luck.choice([2**17, 2**19])
        self.roomy = self.buffer_size > 20 * self.longest + _NOTICE
        windows = [1, 700, 5000, self.longest * 4, 2**26]
        if self.kind is Kind.DEADLOCK:
            windows = [1, 700, self.longest]
        self.windows = tuple(luck.choice(windows) for _ in self.everyone)

    def plan(self):
        luck = self.luck
        latency, link_delay = self.latency()
        program = [self.phase() for _ in range(luck.randint(1, 2 if self.large else 3))]
        if self.kind is not Kind.WRONG_CALL and luck.random() < 0.15:
            program.append({"": [self.last_mail()]})
        fault = self.fault(program)
        patience = 5 + 60 * link_delay
        if math.isfinite(fault.seconds):
            patience += fault.seconds + 20
        # Longer than any answer takes, so that only a freeze may be found.
        unresponsive = 2 + 8 * link_delay
        if fault.kind is Kind.FREEZE:
            fault = attrs.evolve(fault, seconds=2 * unresponsive + 10)
        elif fault.kind in HARMLESS and not self.large and luck.random() < 0.3:
            unresponsive += fault.seconds + 10
        else:
            unresponsive = math.inf
        return Plan(
            size=self.size,
            by_rendezvous=luck.random() < 0.7,
            arrivals=tuple(luck.choice([0, 0, 0, 0, 0.02, 0.25]) for _ in self.everyone),
            latency=latency,
            buffer_size=self.buffer_size,
            roomy=self.roomy,
            link_delay=link_delay,
            windows=self.windows,
            liveness=self.liveness,
            unresponsive=unresponsive,
            connect_timeout=patience,
            program=program,
            fault=fault,
        )

    def latency(self):
        buffers = (min(self.longest, _PIECE) + _NOTICE) // self.buffer_size
        # Above a second, frames are still in flight when their receivers look for a deadlock.
        choices = [0, 0, 2**-10, 2**-7, 2**-4] + [1.25] * (self.buffer_size >= 1000)
        if self.kind not in HARMLESS:
            # A notice that cannot be sent within a second may be lost. Here only a pause does that.
            choices = [high for high in choices if self.roomy or high * (buffers + 2) < 0.5]
        high = self.luck.choice(choices)
        return (self.luck.choice([0, high]), high), high * (buffers + 2)

    def some_ranks(self, *, at_least):
        return tuple(self.luck.sample(self.everyone, self.luck.randint(at_least, self.size)))

    def length(self):
        return self.luck.choice([0, 8, 40, 300, self.longest, self.longest])

    def poll(self):
        return self.luck.choice([None, None, 2**-10, 2**-4, 1.5])

    # The program

    def phase(self):
        lanes = self.luck.sample(["", "a", "b"], self.luck.choice([1, 1, 2, 3]))
        most = 2 if self.large or self.longest > _PIECE else 4
        return {lane: [self.step() for _ in range(self.luck.randint(1, most))] for lane in lanes}

    def step(self):
        luck, serial = self.luck, next(self.serials)
        group, members = self.groups[0] if luck.random() < 0.3 else luck.choice(self.groups)
        match luck.choices(["call", "work", "mail", "ticks", "near"], [14, 3, 2, 1, 1])[0]:
            case "call":
                return self.collective(group, members, poll=self.poll())
            case "work":
                return Work(luck.choice(self.everyone), luck.choice([2**-10, 0.5, 1, 2.5, 70]))
            case "mail":
                ranks = self.some_ranks(at_least=2)[:3]
                letters = [(*luck.choices(ranks, k=2), self.length()) for _ in range(5)]
                # Waiting for any rank fails once all the others have finished, whatever this one
                # may yet send to itself.
                by_source = luck.random() < 0.5
                if not by_source:
                    letters = [letter for letter in letters if letter[0] != letter[1]]
                return Mail(serial, tuple(letters), by_source, self.poll())
            case "ticks":
                interval, stopper = luck.choice([0, 0.1, 3]), luck.choice(members)
                return Ticks(serial, group, members, interval, stopper, luck.randint(0, 2))
            case "near":
                return NearDeadlock(serial, self.some_ranks(at_least=2), luck.choice([1, 2, 5]))

    def collective(self, group, members, methods=None, poll=None):
        luck = self.luck
        favourites = ["all_reduce"] * 4 + ["barrier", "all_reduce"] * 4 * self.large
        method = luck.choice(methods or [*METHODS, "broadcast", *favourites])
        size = self.length()
        if method in ARRAY_CALLS and size > _PIECE:
            poll = None  # once it has taken a block, a call cannot be cancelled without trace
        return Collective(
            next(self.serials),
            method,
            group,
            members,
            size=size,
            root=luck.randrange(len(members)),
            op=luck.choice(["SUM", *OPERATORS]),
            form=luck.choice(FORMS[-2:] if self.longest > 2**16 else FORMS),
            label=luck.choice([None, None, 7, "step"]),
            poll=poll,
        )

    def last_mail(self):
        collector, *others = self.some_ranks(at_least=2)
        letters = tuple((self.luck.choice(others), collector, self.length()) for _ in range(4))
        return LastMail(collector, Mail(next(self.serials), letters))

    # The fault

    def fault(self, program):
        luck, kind = self.luck, self.kind
        if kind is Kind.DEADLOCK:
            ring = self.ring()
            self.insert(ring, program)
            return Fault(kind, ring.ranks[0], step=ring)
        if kind is Kind.WRONG_CALL:
            step = self.wrong_call(last=(last := luck.random() < 0.4))
            if last:
                program.append({luck.choice(["", "a"]): [step]})
            else:
                self.insert(step, program)
            return Fault(kind, step.culprit, step=step)

        victim, *others = self.some_ranks(at_least=2)
        fault = Fault(kind, victim, *self.moment(victim, program))
        match kind:
            case Kind.NONE:
                return Fault(kind, victim)
            case Kind.PAUSE:
                seconds = self.liveness * luck.choice([0.7, 1.5, 4])
                return attrs.evolve(fault, paused=victim, seconds=seconds)
            case Kind.FREEZE:
                return attrs.evolve(fault, paused=victim)
            case Kind.RAISE | Kind.RAISE_IN_SIBLING:
                unwinding = luck.choice([0, 0.6]) if kind is Kind.RAISE_IN_SIBLING else 0
                return attrs.evolve(fault, hostile=luck.random() < 0.3, unwinding=unwinding)
            case Kind.RAISE_DURING_PAUSE:
                return attrs.evolve(fault, paused=others[0], seconds=luck.choice([0.5, 3, 40]))
            case Kind.SHORT_PARTITION | Kind.LONG_PARTITION:
                shares = [0.3, 0.7, 0.98] if kind is Kind.SHORT_PARTITION else [1.02, 2, math.inf]
                cut = luck.randrange(len(others))
                sides = [(victim, *others[:cut]), tuple(others[cut:])]
                return attrs.evolve(
                    fault,
                    seconds=self.liveness * luck.choice(shares),
                    sides=tuple(luck.sample(sides, 2)),
                    one_way=luck.random() < 0.4,
                )
        return fault

    def moment(self, victim, program):
        luck = self.luck
        steps = sum(victim in step.ranks for step in _steps(program))
        where = luck.choices(["start", "step", "end"], [3, 6, 1])[0]
        in_body = self.kind in (Kind.OWN_ERROR, Kind.FREEZE)
        if steps and (where == "step" or in_body or self.kind is Kind.CANCEL_CALL):
            return luck.randrange(steps), luck.randrange(3 * self.size)
        if in_body:
            return "end", 0
        if where == "start" or self.kind is Kind.RAISE_DURING_PAUSE:
            return "start", luck.randrange(25 * self.size)
        raises = self.kind in (Kind.RAISE, Kind.RAISE_IN_SIBLING)
        return "end", 0 if raises else luck.randrange(4 * self.size)

    def insert(self, step, program):
        phases = [phase for phase in program if not isinstance(_steps([phase])[0], LastMail)]
        lane = self.luck.choice(list(self.luck.choice(phases).values()))
        lane.insert(self.luck.randint(0, len(lane)), step)

    def ring(self):
        ranks = self.some_ranks(at_least=2)
        odds = self.luck.choice([0, 0.5, 1])
        floods = tuple(self.luck.random() < odds for _ in ranks)
        if len(ranks) == 2:
            # One that floods and one that waits for a frame would meet, in a Desync.
            floods = (floods[0], floods[0])
        return Ring(next(self.serials), ranks, floods, self.longest)

    def wrong_call(self, *, last):
        luck, mistake = self.luck, self.mistake
        members = self.everyone if luck.random() < 0.5 else self.some_ranks(at_least=2)
        reduction = ["all_reduce"]
        methods = {"op": reduction, "type": reduction, "length": reduction, "root": ROOTED}
        right = self.collective(ODD_GROUP, members, methods.get(mistake))
        right = attrs.evolve(right, label="right", size=max(right.size, 8))
        match mistake:
            case "label":
                wrong = attrs.evolve(right, label="wrong")
            case "op":
                wrong = attrs.evolve(right, op="MAX" if right.op == "SUM" else "SUM")
            case "type":
                right = attrs.evolve(right, form="int32 array")
                wrong = attrs.evolve(right, form="float64 array")
            case "length":
                right = attrs.evolve(right, form=luck.choice(FORMS[-2:]))
                wrong = attrs.evolve(right, size=right.size + luck.choice([-8, 8]))
            case "members":
                wrong = attrs.evolve(right, members=members[::-1])
            case "root":
                wrong = attrs.evolve(right, root=(right.root + 1) % len(members))
            case "method":
                others = [method for method in METHODS if method != right.method]
                wrong = attrs.evolve(right, method=luck.choice(others))
            case "refused" | "mailbox":
                wrong = right
            case "skipped":
                wrong = None
            case "extra":
                right, wrong = None, right
        fence = Collective(next(self.serials), "barrier", ODD_GROUP, members)
        fenced = not (last or mistake in SAME_PATTERN)
        return WrongCall(mistake, luck.choice(members), right, wrong, fence if fenced else None)
