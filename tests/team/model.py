"""The fast simulator: real `Agreement`s, with models of the connections, the mesh and the loop."""

import heapq
import itertools
import random

from trio_collective._team.agreement import Agreement
from trio_collective._team.contacts import UNHURRIED
from trio_collective._team.member import LINGER
from trio_collective._team.messages import INSIDE, OUTSIDE, WAITING, address_of

from .oracle import Oracle
from .story import SETTLE, Story, stage_reached

#: Seconds within which a cut connection is given up.
LIVENESS = 3


class Process:
    def __init__(self, address, life, listed):
        self.address, self.life, self.alive = address, life, True
        self.agreement = Agreement(life, listed)
        self.published = self.agreement.status
        #: The connections on which it hears others, by address; and those on which it is heard.
        self.hearing, self.heard_on = {}, []
        self.mesh, self.has_begun = None, False
        self.owes_generation = self.asked_to_leave = False
        self.state, self.saves, self.failures = (), 0, 0


class Connection:
    def __init__(self, listener, speaker):
        self.listener, self.speaker = listener, speaker
        self.is_open, self.in_flight = True, []
        self.last_sent, self.is_held_back = None, False


class Mesh:
    def __init__(self, generation, plan):
        self.generation, self.plan = generation, plan
        self.addresses = tuple(map(address_of, plan.members))
        self.members, self.holders = [], 0
        self.has_formed = self.has_failed = self.is_ending = False
        self.steps = 0


class Model:
    def __init__(self, seed):
        self.luck = luck = random.Random(seed)
        self.story = Story(luck, [f"host{n}:1" for n in range(luck.randint(2, 7))])
        self.oracle = Oracle(self.story.listed)
        self.running, self.meshes, self.cuts = {}, {}, set()
        self.now, self._events, self._serial = 0, [], itertools.count()
        self._jitter = luck.choice([0, 0.02, 0.2])

    def run(self):
        for pause in self.story.tell(self, self.oracle):
            end = float("inf") if pause is SETTLE else self.now + pause
            for count in itertools.count(1):
                if not self._events or self._events[0][0] > end:
                    break
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
                if count % 500 == 0:
                    self.story.check_calm()
                    assert count < 200_000, "the members never stop talking"
            self.now = self.now if pause is SETTLE else end
        return self.story.seen

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._serial), action, arguments))

    def _delay(self):
        return self.luck.random() * (0.3 if self.luck.random() < self._jitter else 0.005)

    def _timeout(self):
        return LIVENESS * self.luck.uniform(0.3, 1)

    def new_life(self, address):
        return f"{address}#{next(self._serial)}"

    # What the story does

    def start(self, address):
        process = self.running[address] = Process(
            address, self.new_life(address), self.story.listed
        )
        for other in self.running.values():
            if other is not process:
                self._after(self._delay(), self._dial, process, other.address)
                self._after(self._delay(), self._dial, other, address)
        self._after(self._delay(), self._come_round, process)

    def crash(self, address):
        self._work(by_all=False)
        self._end(self.running[address], host_vanishes=self.luck.random() < 0.2)

    def leave(self, address):
        self.running[address].asked_to_leave = True
        self._after(0, self._react, self.running[address])
        self._after(LINGER, self._stop_waiting_for_mesh, self.running[address])

    def request_stop(self, address):
        self.running[address].agreement.update(stopping=True)
        self._react(self.running[address])

    def cut(self, senders, receivers, one_way):
        self._work(by_all=False)
        pairs = set(itertools.product(senders, receivers))
        self.cuts |= pairs if one_way else pairs | {(b, a) for a, b in pairs}
        for process in self.running.values():
            for address, connection in process.hearing.items():
                if self._is_cut(process.address, address):
                    self._after(self._timeout(), self._give_up_if_cut, connection)
        for mesh in self.meshes.values():
            if self._spans_a_cut(mesh):
                self._after(self._timeout(), self._fail_if_cut, mesh)

    def heal(self):
        self.cuts = set()
        for process in self.running.values():
            for connection in process.hearing.values():
                for _ in connection.in_flight:
                    self._after(self._delay(), self._deliver, connection)
            for address in self.running:
                self._after(self.luck.random() / 2, self._dial, process, address)
        for mesh in self.meshes.values():
            self._after(self._delay(), self._form, mesh)

    def statuses(self):
        return [process.agreement.status for process in self.running.values()]

    def inside(self):
        return [p.mesh.addresses if p.has_begun else None for p in self.running.values()]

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

    def _publish(self, connection):
        if connection.speaker.agreement.is_urgent(connection.last_sent, connection.listener.life):
            self._send(connection)
        elif not connection.is_held_back:
            connection.is_held_back = True
            self._after(UNHURRIED, self._send, connection)

    def _send(self, connection):
        status, connection.is_held_back = connection.speaker.published, False
        if status is connection.last_sent or not connection.speaker.alive:
            return
        connection.last_sent = status
        if connection.in_flight and self.luck.random() < 0.5:
            connection.in_flight[-1] = status
        else:
            connection.in_flight.append(status)
            self._after(self._delay(), self._deliver, connection)

    def _deliver(self, connection):
        listener, speaker = connection.listener, connection.speaker
        if not (connection.is_open and connection.in_flight and listener.alive):
            return
        if (speaker.address, listener.address) not in self.cuts:
            if (status := connection.in_flight.pop(0)) is None:
                return self._close(connection)
            listener.agreement.heard[speaker.life] = status
            self._react(listener)

    def _give_up_if_cut(self, connection):
        if self._is_cut(connection.listener.address, connection.speaker.address):
            self._close(connection)

    def _close(self, connection):
        listener, speaker = connection.listener, connection.speaker
        if connection.is_open and listener.alive:
            connection.is_open = False
            del listener.hearing[speaker.address]
            listener.agreement.heard.pop(speaker.life, None)
            self._after(self._delay(), self._dial, listener, speaker.address)
            self._react(listener)

    def _end(self, process, host_vanishes=False):
        process.alive = False
        del self.running[process.address]
        for connection in process.heard_on:
            # What it said last may never have left it.
            del connection.in_flight[self.luck.randint(0, len(connection.in_flight)) :]
            if host_vanishes:
                self._after(self._timeout(), self._close, connection)
            else:
                connection.in_flight.append(None)
                self._after(self._delay(), self._deliver, connection)
        if process.mesh is not None:
            self._fail(process.mesh, self._timeout if host_vanishes else self._delay)

    # A member's loop

    def _come_round(self, process):
        if process.alive:
            process.agreement.update(phase=WAITING, port=1)
            self._react(process)

    def _react(self, process):
        if not process.alive:
            return
        agreement, before = process.agreement, process.published
        leaving = process.asked_to_leave and not process.owes_generation
        agreement.update(leaving=leaving, entering=process.owes_generation)
        agreement.step()
        status = process.published = agreement.status
        if status is not before:
            process.heard_on = [c for c in process.heard_on if c.is_open and c.listener.alive]
            for connection in process.heard_on:
                self._publish(connection)
            if status.plan is not before.plan and status.plan is not None:
                self.oracle.planned(status.founding, status.plan)
            if (leaving and not before.leaving) or (status.is_over and not before.is_over):
                self._after(LINGER, self._stop_lingering, process)
            if (stage := stage_reached(before, status)) is not None:
                self._after(0, self._aim, process, stage)
        if status.phase == INSIDE:
            self._take_part(process)
        elif agreement.may_go():
            self._end(process)

    def _aim(self, process, stage):
        if process.alive:
            self.story.on_progress(process.address, stage)

    def _stop_lingering(self, process):
        if process.alive and (process.agreement.awaited() or process.mesh is not None):
            self._after(LINGER, self._stop_lingering, process)
        elif process.alive:
            self._end(process)

    def _stop_waiting_for_mesh(self, process):
        if process.alive and process.owes_generation:
            if process.agreement.awaited() or process.mesh is not None:
                self._after(LINGER, self._stop_waiting_for_mesh, process)
            else:
                self._end(process)

    def _take_part(self, process):
        agreement, status = process.agreement, process.agreement.status
        if process.mesh is None:
            if status.leaving and not status.plan.passing:
                return self._come_out(process, failed=False)
            process.owes_generation |= not status.plan.passing
            generation = (status.founding, status.number)
            process.mesh = self.meshes.setdefault(generation, Mesh(generation, status.plan))
            process.mesh.members.append(process)
            self._after(self._delay(), self._form, process.mesh)
            if process.mesh.has_failed:
                self._after(self._timeout(), self._notice_failure, process, process.mesh)
        if process.has_begun:
            if agreement.wants_change():
                self._finish(process.mesh)
        elif not process.mesh.has_formed and agreement.absent():
            self._fail(process.mesh, self._timeout)
            self._come_out(process, failed=True)

    def _come_out(self, process, failed):
        process.mesh, process.has_begun = None, False
        process.failures = process.failures + 1 if failed else 0
        process.agreement.update(phase=OUTSIDE)
        backoff = min(0.01 * 2**process.failures, 2) if process.failures > 1 else 0
        self._after(backoff + self.luck.choice([0, self._delay()]), self._come_round, process)
        if backoff:
            self._react(process)

    # Meshes

    def _spans_a_cut(self, mesh):
        return any(a in mesh.addresses and b in mesh.addresses for a, b in self.cuts)

    def _form(self, mesh):
        if mesh.has_formed or mesh.has_failed or len(mesh.members) < len(mesh.addresses):
            return
        if self._spans_a_cut(mesh):
            return self._after(self._timeout(), self._fail_if_cut, mesh)
        mesh.has_formed = True
        members = sorted(mesh.members, key=lambda p: mesh.addresses.index(p.address))
        stamps = {p: (held, p.saves) for p in members if (held := p.agreement.status.held)}
        state = max(stamps, key=stamps.get).state if stamps else ()
        for process in members:
            self._after(self._delay(), self._take_state, process, mesh, state)

    def _take_state(self, process, mesh, state):
        if process.alive and process.mesh is mesh:
            process.state, process.saves = state, 0
            process.agreement.hold_state()
            self._react(process)
            mesh.holders += 1
            if mesh.holders == len(mesh.members):
                for member in mesh.members:
                    self._after(self._delay(), self._begin, member, mesh)

    def _begin(self, process, mesh):
        if not process.alive or process.mesh is not mesh:
            return
        if mesh.plan.passing:
            return self._come_out(process, failed=False)
        process.has_begun, process.owes_generation = True, False
        self.oracle.began(mesh.generation, mesh.addresses, process.state)
        self._work(by_all=True)
        self._react(process)

    def _work(self, by_all):
        """Each mesh that could complete a call makes one, and its members save."""
        for mesh in self.meshes.values():
            is_whole = all(p.alive and p.has_begun and p.mesh is mesh for p in mesh.members)
            if mesh.has_formed and is_whole and not self._spans_a_cut(mesh):
                mesh.steps += 1
                self.oracle.call_began(mesh.generation, mesh.steps)
                self.oracle.call_completed(mesh.generation, mesh.steps)
                for process in mesh.members:
                    # One that is slow to save this step has saved it before it makes the next.
                    last = mesh.steps - (not by_all and self.luck.random() < 0.3)
                    while process.saves < last:
                        process.saves += 1
                        process.state += ((mesh.plan.number, process.saves),)
                        self.oracle.saved(mesh.generation, process.saves, process.address)

    def _finish(self, mesh):
        if not mesh.is_ending:
            mesh.is_ending = True
            self._after(self._delay(), self._end_together, mesh)

    def _end_together(self, mesh):
        if mesh.has_failed:
            return
        if self._spans_a_cut(mesh) or not all(process.has_begun for process in mesh.members):
            return self._after(0.1, self._end_together, mesh)
        self._fail(mesh, self._delay, failed=False)

    def _fail_if_cut(self, mesh):
        if self._spans_a_cut(mesh):
            self._fail(mesh, lambda: self.luck.choice([self._delay, self._timeout])())

    def _fail(self, mesh, delay, failed=True):
        if not mesh.has_failed:
            mesh.has_failed = True
            for process in mesh.members:
                self._after(delay(), self._notice_failure, process, mesh, failed)

    def _notice_failure(self, process, mesh, failed=True):
        if process.alive and process.mesh is mesh:
            self._come_out(process, failed)


def run_seed(seed):
    return Model(seed).run()
