"""The fast simulator: the real `Agreement` and `judge`, with models of all that has I/O.

Those are the connections, the meshes, the member's loop and its keeper. A keeper lasts for one life
in `Model`, and is a disk in `DiskModel`, where a crash keeps or loses the write that it interrupts.
"""

import heapq
import itertools
import math
import random

import attrs

from trio_collective._team import safety
from trio_collective._team.agreement import Agreement, delay_for
from trio_collective._team.messages import GONE, OUTSIDE, STOPPED, WAITING, address_of
from trio_collective._team.presence import LINGER
from trio_collective._team.safety import Offer, Record

from .oracle import Oracle
from .story import SETTLE, Story, stage_reached

#: Seconds within which a cut connection is given up, and in which a mesh must form.
LIVENESS = 3
FORMING_TIME = 5
#: The longest pause before an address is dialled again.
REDIAL = 0.5


class Keeper:
    def __init__(self):
        self.record, self.state = Record(), ()

    def put(self, record, state):
        self.record, self.state = record, state


class Process:
    def __init__(self, address, life, keeper, agreement, flaw):
        self.address, self.life, self.keeper, self.flaw = address, life, keeper, flaw
        self.agreement, self.published = agreement, agreement.status
        self.alive, self.reacts_at, self.lingers_until = True, math.inf, math.inf
        #: The connections on which it hears others, by address; and those on which it is heard.
        self.hearing, self.heard_on = {}, []
        self.mesh = self.began_at = self.write = None
        self.asked_to_leave, self.saves, self.backoff, self.worked = False, 0, 0, 0


class Connection:
    def __init__(self, listener, speaker):
        self.listener, self.speaker = listener, speaker
        self.is_open, self.in_flight = True, []
        self.last_sent, self.sends_at = None, math.inf


class Mesh:
    def __init__(self, proposal):
        self.proposal, self.addresses = proposal, tuple(map(address_of, proposal.members))
        self.members, self.at_barrier = [], 0
        self.verdict = self.generation = self.in_reach = None
        self.has_formed = self.has_failed = self.is_ending = False
        self.steps = 0


class Model:
    durable = False

    def __init__(self, seed):
        self.luck = luck = random.Random(seed)
        size = luck.choice([2, 3, 3, 3, 4, 4, 5])
        self.story = Story(luck, [f"host{n}:1" for n in range(size)], self.durable)
        self.oracle = Oracle(self.story.listed)
        self.running, self.meshes, self.cuts = {}, {}, set()
        self.now, self._events, self._serial = 0, [], itertools.count(1)
        self._jitter, self._healed_at = luck.choice([0, 0, 0.02, 0.2]), -math.inf

    def run(self):
        events = self._events
        for pause in self.story.tell(self, self.oracle):
            end = math.inf if pause is SETTLE else self.now + pause
            for count in itertools.count(1):
                if not events or events[0][0] > end:
                    break
                self.now, _, action, arguments = heapq.heappop(events)
                action(*arguments)
                if count % 500 == 0:
                    self.story.check_calm()
                    assert count < 100_000, "the members never stop talking"
            self.now = self.now if pause is SETTLE else end
        return self.story.seen

    def _at(self, moment, action, *arguments):
        heapq.heappush(self._events, (moment, next(self._serial), action, arguments))

    def after(self, seconds, action, *arguments):
        self._at(self.now + seconds, action, *arguments)

    def delay(self):
        return self.luck.random() * (0.3 if self.luck.random() < self._jitter else 0.002)

    def _timeout(self):
        return LIVENESS * self.luck.uniform(0.3, 1)

    # Keepers

    def keeper_for(self, address):
        return Keeper()

    def write(self, process, record, state, then):
        process.keeper.put(record, state)
        then()

    def interrupt_write(self, process):
        pass

    # What the story does

    def start(self, address, flaw=None):
        life, keeper = f"{address}#{next(self._serial)}", self.keeper_for(address)
        agreement = Agreement(life, self.story.listed, keeper.record, durable=self.durable)
        process = self.running[address] = Process(address, life, keeper, agreement, flaw)
        for other in self.running.values():
            # A voter learns of a member with no vote only when that dials it again.
            is_unknown = address in self.story.listed and other.address not in self.story.listed
            pause = self.luck.random() * REDIAL * is_unknown
            self.after(pause + self.delay(), self._dial, process, other.address)
            self.after(pause + self.delay(), self._dial, other, address)
        self.after(self.delay(), self._come_round, process)

    def crash(self, address):
        self.work(by_all=False)
        self._end(self.running[address], host_vanishes=self.luck.random() < 0.2)

    def fail(self, address):
        self.work(by_all=False)
        self._end(self.running[address])

    def leave(self, address):
        self.running[address].asked_to_leave = True
        self._react_within(self.running[address], 0)

    def request_stop(self, address):
        self.running[address].agreement.update(ending=STOPPED)
        self._react_within(self.running[address], 0)

    def cut(self, senders, receivers, one_way):
        self.work(by_all=False)
        pairs = set(itertools.product(senders, receivers))
        self.cuts |= pairs if one_way else pairs | {(b, a) for a, b in pairs}
        for process in self.running.values():
            for address, connection in process.hearing.items():
                if self._is_cut(process.address, address):
                    self.after(self._timeout(), self._give_up_if_cut, connection)
        for mesh in self.meshes.values():
            if self._spans_a_cut(mesh):
                self.after(self._timeout(), self._fail_if_cut, mesh)

    def heal(self):
        if not self.cuts:
            return
        self.cuts, self._healed_at = set(), self.now
        for process in self.running.values():
            for connection in process.hearing.values():
                for _ in connection.in_flight:
                    self.after(self.delay(), self._deliver, connection)
            for address in self.running:
                self.after(self.luck.random() * REDIAL, self._dial, process, address)
        for mesh in self.meshes.values():
            self.after(self.delay(), self._form, mesh)

    def inside(self, addresses):
        processes = map(self.running.get, addresses)
        return [None if p.began_at is None else p.mesh.addresses for p in processes]

    def time_at_work(self, address):
        process = self.running[address]
        return process.worked + (0 if process.began_at is None else self.now - process.began_at)

    # Connections

    def _is_cut(self, one, other):
        return (one, other) in self.cuts or (other, one) in self.cuts

    def _dial(self, process, address):
        speaker = self.running.get(address)
        if not process.alive or speaker in (None, process) or address in process.hearing:
            return
        if not self._is_cut(process.address, address):
            connection = process.hearing[address] = Connection(process, speaker)
            speaker.heard_on.append(connection)
            self._send(connection)

    def _publish(self, process, status):
        process.published = status
        process.heard_on = [c for c in process.heard_on if c.is_open and c.listener.alive]
        for connection in process.heard_on:
            if not (hold := delay_for(connection.last_sent, status, connection.listener.life)):
                self._send(connection)
            elif self.now + hold < connection.sends_at:
                connection.sends_at = self.now + hold
                self.after(hold, self._send, connection)

    def _send(self, connection):
        status, connection.sends_at = connection.speaker.published, math.inf
        if status is connection.last_sent or not connection.speaker.alive:
            return
        connection.last_sent = status
        if connection.in_flight and self.luck.random() < 0.7:
            connection.in_flight[-1] = status
        else:
            connection.in_flight.append(status)
            self.after(self.delay(), self._deliver, connection)

    def _deliver(self, connection):
        listener, speaker = connection.listener, connection.speaker
        if not (connection.is_open and connection.in_flight and listener.alive):
            return
        if (speaker.address, listener.address) not in self.cuts:
            if (status := connection.in_flight.pop(0)) is None:
                return self._close(connection)
            known = listener.agreement.heard.get(speaker.life)
            listener.agreement.hear(status)
            self._react_within(listener, delay_for(known, status, listener.life) if known else 0)

    def _give_up_if_cut(self, connection):
        if self._is_cut(connection.listener.address, connection.speaker.address):
            self._close(connection)

    def _close(self, connection):
        listener, speaker = connection.listener, connection.speaker
        if connection.is_open and listener.alive:
            connection.is_open = False
            del listener.hearing[speaker.address]
            listener.agreement.lose(speaker.life)
            self.after(self.delay(), self._dial, listener, speaker.address)
            self._react_within(listener, 0)

    def _end(self, process, host_vanishes=False):
        process.alive = False
        del self.running[process.address]
        self.interrupt_write(process)
        self._healed_at = self.now if host_vanishes else self._healed_at
        for connection in process.heard_on:
            # What it said last may never have left it.
            if process.published.phase != GONE:
                del connection.in_flight[self.luck.randint(0, len(connection.in_flight)) :]
            if host_vanishes:
                self.after(self._timeout(), self._close, connection)
            else:
                connection.in_flight.append(None)
                self.after(self.delay(), self._deliver, connection)
        if process.mesh is not None:
            self._fail(process.mesh, self._timeout if host_vanishes else self.delay)

    # A member's loop

    def _come_round(self, process):
        if process.alive:
            process.agreement.update(phase=WAITING, port=next(self._serial))
            self._react(process)

    def _react_within(self, process, seconds):
        # A busy process takes several messages in one step.
        self._react_by(process, self.now + (seconds or 0.002 * self.luck.random()))

    def _react_by(self, process, moment):
        if moment < process.reacts_at:
            process.reacts_at = moment
            self._at(moment, self._react_if_due, process)

    def _react_if_due(self, process):
        if process.reacts_at <= self.now and process.alive:
            process.reacts_at = math.inf
            self._react(process)

    def _react(self, process):
        agreement = process.agreement
        if process.asked_to_leave:
            agreement.ask_to_leave()
        agreement.step(self.now)
        before, status = process.published, agreement.status
        if status is not before:
            self._publish(process, status)
            if (stage := stage_reached(before, status)) is not None:
                self.oracle.proposals += bool(
                    status.proposal and status.proposal != before.proposal
                )
                self.after(0, self._aim, process, stage)
        self._react_by(process, agreement.wake_at)

        if process.began_at is not None:
            if process.asked_to_leave or agreement.wants_change:
                self._finish(process.mesh)
        elif process.mesh is not None:
            if agreement.should_give_up():
                self._fail(process.mesh, self.delay if agreement.has_formed else self._timeout)
                self._come_out(process, failed=True)
        elif status.phase == WAITING:
            self._wait(process)

    def _wait(self, process):
        agreement = process.agreement
        if (
            process.asked_to_leave or agreement.status.ending
        ) and not agreement.is_awaiting_members():
            process.lingers_until = min(process.lingers_until, self.now + LINGER)
        else:
            process.lingers_until = math.inf
        if agreement.may_go() or self.now >= process.lingers_until:
            agreement.update(phase=GONE)
            self._publish(process, agreement.status)
            return self._end(process)
        self._react_by(process, process.lingers_until)
        if (invitation := agreement.invitation()) is None:
            return
        agreement.update(entering=agreement.status.entering or not process.asked_to_leave)
        if process.flaw == "dawdles":
            agreement.update(phase=OUTSIDE)
            process.flaw = None
            self.after(100, self._come_round, process)
        else:
            self._accept(process, *invitation)
        self._react_within(process, 0)

    def _accept(self, process, proposer, proposal):
        process.agreement.accept(proposer, proposal)
        key = (proposal.number, *proposal.ports.items())
        mesh = process.mesh = self.meshes.get(key) or self.meshes.setdefault(key, Mesh(proposal))
        record = attrs.evolve(process.keeper.record, promised=proposal.number)
        self.write(process, record, process.keeper.state, lambda: self._connect(process, mesh))

    def _connect(self, process, mesh):
        if process.flaw != "firewalled":
            mesh.members.append(process)
        self.after(self.delay(), self._form, mesh)
        self.after(FORMING_TIME, self._time_out, process, mesh)

    def _time_out(self, process, mesh):
        if not mesh.has_formed and process.alive and process.mesh is mesh:
            self._fail(mesh, self._timeout)
            self._come_out(process, failed=True)

    def _aim(self, process, stage):
        if process.alive:
            self.story.on_progress(process.address, stage)

    def _come_out(self, process, failed):
        seconds = 0 if process.began_at is None else self.now - process.began_at
        process.worked += seconds
        process.mesh = process.began_at = None
        self.interrupt_write(process)
        process.agreement.come_out(process.keeper.record, finished=False)
        pause = process.backoff if failed and seconds < 1 else 0
        process.backoff = min(2 * pause or 0.02, 2) if failed else 0
        self.after(pause + self.luck.choice([0, self.delay()]), self._come_round, process)
        self._react_within(process, 0)

    # Meshes

    def _spans_a_cut(self, mesh):
        return any(a in mesh.addresses and b in mesh.addresses for a, b in self.cuts)

    def _form(self, mesh):
        is_whole = len(mesh.members) == len(mesh.addresses) and not self._spans_a_cut(mesh)
        if mesh.has_formed or mesh.has_failed or not is_whole:
            return
        mesh.has_formed, offers, listed = True, [], self.story.listed
        mesh.members.sort(key=lambda process: mesh.addresses.index(process.address))
        for process in mesh.members:
            agreement, is_voter = process.agreement, process.address in listed
            agreement.has_formed = True
            known = (agreement.status.began, agreement.recovered)
            offers.append(Offer(process.keeper.record, is_voter, next(self._serial), *known))
        verdict = safety.judge(offers, mesh.proposal.number, len(listed), self.durable)
        if verdict is None:
            return self._fail(mesh, self.delay)
        mesh.verdict, mesh.generation = verdict, (verdict.record.team, mesh.proposal.number)
        is_calm = not (self._jitter or self.cuts or self.now < self._healed_at + 2 * LIVENESS)
        others = [p for p in self.running.values() if is_calm and not p.asked_to_leave]
        mesh.in_reach = [] if self.durable else [process.life for process in others]
        state = mesh.members[verdict.source].keeper.state
        roster = mesh.members[verdict.witness].agreement.members
        for process in mesh.members:
            self._in_mesh(process, self._take_state, state, roster)

    def _in_mesh(self, process, action, *arguments):
        """Let a member take its next step in its mesh, if it is still there by then."""
        mesh = process.mesh

        def act():
            if process.alive and process.mesh is mesh:
                action(process, *arguments)

        self.after(self.delay(), act)

    def _take_state(self, process, state, roster):
        mesh = process.mesh

        def stored():
            process.agreement.take_state(mesh.verdict, roster)
            self.oracle.took_state(mesh.generation, process.life, state)
            if self.story.is_aiming:
                self._react(process)
            self._barrier(mesh, self._begin if mesh.verdict.record.established else self._establish)

        if process.flaw == "chokes":
            self._end(process)
            self.after(5, self._restart_choker, process.address)
        elif process.flaw != "stalls":
            self.store_state(process, mesh.verdict.record, state, stored)

    def store_state(self, process, record, state, then):
        self.write(process, record, state, then)

    def _restart_choker(self, address):
        if self.now < 200 and address not in self.running:
            self.start(address, "chokes")

    def _barrier(self, mesh, then):
        mesh.at_barrier += 1
        if mesh.at_barrier == len(mesh.members):
            mesh.at_barrier = 0
            for process in mesh.members:
                if process.mesh is mesh:
                    self._in_mesh(process, then)

    def _establish(self, process):
        mesh, is_voter = process.mesh, process.address in self.story.listed
        self._mark(process, is_voter, lambda: self._barrier(mesh, self._establish_the_rest))

    def _establish_the_rest(self, process):
        self._mark(process, process.address not in self.story.listed, lambda: self._begin(process))

    def _mark(self, process, is_its_turn, then):
        if not is_its_turn:
            return then()
        record = attrs.evolve(process.keeper.record, established=True)
        self.write(process, record, process.keeper.state, then)

    def _begin(self, process):
        mesh, agreement = process.mesh, process.agreement
        agreement.begin()
        if not agreement.status.entering:
            # It was only handing over the last copy before it leaves.
            self._fail(mesh, self.delay)
            return self._come_out(process, failed=True)
        agreement.update(entering=False)
        process.began_at, process.lingers_until, process.saves = self.now, math.inf, 0
        start = (mesh.proposal.members, process.keeper.state, mesh.verdict.recovered)
        self.oracle.began(mesh.generation, *start, mesh.in_reach)
        self.work(by_all=True)
        self._react(process)

    def work(self, by_all):
        """Each mesh that could complete a call makes one, and its members save."""
        for mesh in self.meshes.values():
            is_whole = all(
                p.alive and p.began_at is not None and p.mesh is mesh for p in mesh.members
            )
            if mesh.has_formed and is_whole and not self._spans_a_cut(mesh):
                mesh.steps += 1
                self.oracle.call_began(mesh.generation, mesh.steps)
                self.oracle.call_completed(mesh.generation, mesh.steps)
                for process in mesh.members:
                    # One that is slow to save this step has saved it before it makes the next.
                    self._save(process, mesh.steps - (not by_all and self.luck.random() < 0.4))

    def _save(self, process, last_step):
        keeper, generation = process.keeper, process.mesh.generation
        while process.saves < last_step:
            process.saves += 1
            record = attrs.evolve(keeper.record, position=keeper.record.position + 1)
            keeper.put(record, (*keeper.state, (generation, process.saves)))
            self.oracle.saved(generation, process.saves, process.life)

    def _finish(self, mesh):
        if not mesh.is_ending:
            mesh.is_ending = True
            self.after(self.delay(), self._end_together, mesh)

    def _end_together(self, mesh):
        if mesh.has_failed:
            return
        if self._spans_a_cut(mesh) or any(process.began_at is None for process in mesh.members):
            return self.after(0.1, self._end_together, mesh)
        self._fail(mesh, self.delay, failed=False)

    def _fail_if_cut(self, mesh):
        if self._spans_a_cut(mesh):
            self._fail(mesh, lambda: self.luck.choice([self.delay, self._timeout])())

    def _fail(self, mesh, delay, failed=True):
        if not mesh.has_failed:
            mesh.has_failed = True
            for process in mesh.members:
                self.after(delay(), self._notice_failure, process, mesh, failed)

    def _notice_failure(self, process, mesh, failed):
        if process.alive and process.mesh is mesh:
            self._come_out(process, failed)


class DiskModel(Model):
    durable = True

    def __init__(self, seed):
        super().__init__(seed)
        self.disks = {address: Keeper() for address in self.story.addresses}

    def keeper_for(self, address):
        return self.disks[address]

    def wipe(self, address):
        self.disks[address] = Keeper()

    def can_go_on(self):
        """Whether a majority of the disks remember a team that no disk is foreign to."""
        held = [disk.record for disk in self.disks.values()]
        voters = held[: len(self.story.listed)]
        if len(self.oracle.teams) <= 1 and not any(len(d.state) for d in self.disks.values()):
            return not self.story.seen["wipe"] or not any(record.established for record in held)
        return safety.may_begin(held, voters, len(voters), self.durable)

    def write(self, process, record, state, then):
        def finish():
            if process.write is write:
                process.write = None
                process.keeper.put(record, state)
                then()

        write = process.write = (record, state)
        self.after(self.delay(), finish)

    def interrupt_write(self, process):
        write, process.write = process.write, None
        if write is not None and self.luck.random() < 0.5:
            process.keeper.put(*write)


def run_seed(seed):
    """Every third seed has disks."""
    return (Model if seed % 3 else DiskModel)(seed).run()
