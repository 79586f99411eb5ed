"""A team that counts, on the fake network."""

import contextlib
from collections import defaultdict

import trio

from trio_collective import Reduce, Settings, causes, join_team
from trio_collective.testing import FakeNetwork, open_cluster

LIVENESS = 5


async def count(team, mesh):
    async for _ in mesh.world.ticks(0.1):
        team.save(team.state + await mesh.world.all_reduce(1, Reduce.MAX))


async def idle(team, mesh):
    await mesh.wait_stop_requested()


class Crew:
    """Starts members by their host's number, and keeps what each has seen."""

    def __init__(self, cluster, network, voters, others):
        self.cluster, self.network = cluster, network
        self._addresses = [cluster.address(host) for host in range(voters + others)]
        self.voters = self.addresses(*range(voters))
        self.teams = {}
        #: By host: each generation that it entered, and the state that it began with.
        self.generations, self.states = defaultdict(list), defaultdict(list)
        self._inside = {}
        self._changed = trio.Event()

    def addresses(self, *hosts):
        return tuple(self._addresses[host] for host in hosts)

    def join(self, host, **options):
        address = options.pop("address", self.cluster.address(host))
        defaults = {"voters": self.voters, "state": 0, "settings": Settings(liveness=LIVENESS)}
        return join_team(address, **(defaults | options))

    def start(self, *hosts, body=count, **options):
        for host in hosts:
            self.cluster.start(self._run, host, body, options, ranks=[host])

    def block_mesh_ports(self, host, monkeypatch):
        """As behind a firewall that passes only the team's own port. The last host must be idle."""
        nowhere = self._addresses[-1].partition(":")[0]
        contacts = self.teams[host]._member.presence.contacts
        monkeypatch.setattr(contacts, "host_of", lambda life: nowhere)

    def restart(self, host):
        self._inside.pop(host, None)
        self.cluster.restart(host)

    async def _run(self, host, body, options):
        async with self.join(host, **options) as team:
            self.teams[host] = team
            async for generation in team:
                async with generation as mesh:
                    self.generations[host].append(generation)
                    self.states[host].append(team.state)
                    self._inside[host] = generation
                    self._changed.set()
                    try:
                        await body(team, mesh)
                    finally:
                        if self._inside.get(host) is generation:
                            del self._inside[host]
        return team.state

    async def together(self, *hosts, within=60):
        """Wait until just these run one generation, and return it."""
        await trio.sleep(0.001)
        with trio.fail_after(within):
            while True:
                inside = [self._inside.get(host) for host in hosts]
                found = {(g.number, len(g.members)) if g else None for g in inside}
                if inside[0] and found == {(inside[0].number, len(hosts))}:
                    return inside[0]
                self._changed = trio.Event()
                await self._changed.wait()

    async def stop(self, host):
        """Returns the last state of each that ran to its end. None may have failed."""
        self.teams[host].request_stop()
        with trio.fail_after(30):
            outcomes = await self.cluster.outcomes()
        assert [outcome.error for outcome in outcomes if outcome.error] == []
        return [outcome.value for outcome in outcomes if not outcome.crashed]

    async def errors(self, within=30):
        """By host, what each that did not crash has raised, once all have ended."""
        with trio.fail_after(within):
            outcomes = await self.cluster.outcomes()
        return {outcome.rank: outcome.error for outcome in outcomes if not outcome.crashed}


@contextlib.asynccontextmanager
async def open_crew(voters, others=0, latency=0.001):
    network = FakeNetwork(latency=latency)
    async with open_cluster(voters + others, network=network) as cluster:
        yield Crew(cluster, network, voters, others)


def only_cause(error, kind):
    [cause] = causes(error)
    assert type(cause) is kind, error
    return cause
