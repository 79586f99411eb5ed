"""Processes on the fake network that open a mesh in either way, and callers that are no rank."""

import socket
import sys
from contextlib import asynccontextmanager, contextmanager

import attrs
import pytest
import trio

from trio_collective import CollectiveErrorGroup, Listener, causes, join_mesh, open_mesh
from trio_collective._core.connect.address import Address
from trio_collective._core.connect.conversation import Conversation
from trio_collective._core.connect.variables import environment, launch_variables
from trio_collective.testing import FakeNetwork, open_cluster, simulated
from trio_collective.testing._hooks import current_process

PORT = 29400
#: What a launcher has given to every process that these helpers start.
LAUNCHERS_SECRET = "made up"


def ip(host):
    return f"127.1.0.{host + 1}"


RENDEZVOUS = f"{ip(0)}:{PORT}"


def use_variables(variables=None):
    """Have these variables and the launcher's secret, but no rank, size or address."""
    launched = launch_variables(0, 1, "", LAUNCHERS_SECRET)
    secret = {name: value for name, value in launched.items() if value == LAUNCHERS_SECRET}
    environment.set(secret | (variables or {}))


def seeds(count):
    return pytest.mark.trio(run=simulated(range(count)))


def jittery():
    return FakeNetwork(latency=(0.001, 0.02))


def this_host():
    return current_process.get().host


def open_sockets():
    return list(current_process.get().sockets)


def listening_on(host):
    """The addresses at which a host listens now."""
    ports = current_process.get().fabric.rank_host(host)._ports
    return sorted(sock.getsockname() for port in ports.values() for sock in port if sock.listening)


@asynccontextmanager
async def by_addresses(rank, size, *, at=None, addresses=None, **options):
    """`open_mesh`. Like `by_rendezvous`, it looks for rank 0 `at` an address."""
    addresses = addresses or [at or RENDEZVOUS, *(f"{ip(r)}:{PORT}" for r in range(1, size))]
    listener = await Listener.bind(this_host().ip, PORT)
    async with open_mesh(rank, listener, addresses, **options) as mesh:
        yield mesh


def by_rendezvous(rank, size, *, at=RENDEZVOUS, **options):
    return join_mesh(at, rank=rank, size=size, **options)


both_openers = pytest.mark.parametrize(
    "opener", [by_addresses, by_rendezvous], ids=["open_mesh", "join_mesh"]
)


@attrs.frozen
class Result:
    #: When the block was entered, or when forming failed.
    at: float
    #: The names of the members' hosts, in rank order.
    hosts: list | None = None
    error: CollectiveErrorGroup | None = None

    def cause(self, kind):
        assert self.error is not None, f"it formed a mesh of {self.hosts}"
        [cause] = causes(self.error)
        assert type(cause) is kind, cause
        return cause


async def take_part(opening):
    try:
        async with opening as mesh:
            at = trio.current_time()
            return Result(at, await mesh.world.all_gather_object(this_host().name))
    except CollectiveErrorGroup as error:
        return Result(trio.current_time(), error=error)


def member(opener, rank, size, *, after=0, variables=None, **options):
    """A process's main function, which returns a `Result`."""

    async def main():
        use_variables(variables)
        await trio.sleep(after)
        return await take_part(opener(rank, size, **options))

    return main


def members(opener, size, **options):
    return [member(opener, rank, size, **options) for rank in range(size)]


async def on_one_host(mains):
    results = {}

    async def run(index):
        results[index] = await mains[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(mains)):
            nursery.start_soon(run, index)
    return [results[index] for index in range(len(mains))]


def assert_formed(results, hosts=None):
    """All are in one mesh, whose ranks run on `hosts`."""
    expected = [f"rank{host}" for host in hosts or range(len(results))]
    for result in results:
        assert result.hosts == expected, result


async def values_of(cluster):
    """What each start returned, crashed ones left out."""
    outcomes = await cluster.outcomes()
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    return [outcome.value for outcome in outcomes if not outcome.crashed]


async def run_hosts(*mains, network=None, look_up=None):
    """Run each function on its own host. One that leaves a socket open fails the test.

    `look_up(name)` replaces DNS: it returns a list of addresses, empty if there is no such name.
    """

    async def without_launcher(main):
        use_variables()
        return await main()

    async with open_cluster(len(mains), network=network or jittery()) as cluster:
        if look_up is not None:
            trio.socket.set_custom_hostname_resolver(_Resolver(look_up))
        for host, main in enumerate(mains):
            cluster.start(without_launcher, main, ranks=[host])
        return await values_of(cluster)


@attrs.frozen
class _Resolver:
    look_up: object

    async def getaddrinfo(self, host, port, *_):
        await trio.lowlevel.checkpoint()
        if found := self.look_up(host.decode()):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in found]
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


async def call(host=0, port=PORT):
    """Connect to a host, as soon as it listens."""
    while True:
        try:
            return await trio.open_tcp_stream(ip(host), port)
        except OSError:
            await trio.sleep(0.01)


@asynccontextmanager
async def greeted(secret=LAUNCHERS_SECRET):
    """A connection to rank 0 that is past the greeting, so that any message can come next."""
    async with await call() as stream:
        conversation = Conversation(stream, "rank 0")
        await conversation.greet(secret)
        yield conversation


async def read_to_end(stream):
    data = b""
    try:
        while chunk := await stream.receive_some():
            data += chunk
    except trio.BrokenResourceError:
        pass
    return data


async def forward(port, to):
    """Pass the connections to a port of this host on to another address, until cancelled."""

    async def pump(source, sink):
        async for data in source:
            await sink.send_all(data)
        await sink.send_eof()

    async def relay(near):
        try:
            async with await trio.open_tcp_stream(*to) as far, trio.open_nursery() as nursery:
                nursery.start_soon(pump, near, far)
                nursery.start_soon(pump, far, near)
        except* (OSError, trio.BrokenResourceError):
            pass

    await trio.serve_tcp(relay, port, host=this_host().ip)


class DictStore(dict):
    """What is used of torch's stores, without the seconds that importing torch takes."""

    def set(self, key, value):
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)


class CancelAtStep(trio.abc.Instrument):
    """Cancels a scope once the scheduler has run a number of steps."""

    def __init__(self, scope, steps):
        self.scope, self.left = scope, steps

    def before_task_step(self, task):
        self.left -= 1
        if self.left == 0:
            self.scope.cancel()


@contextmanager
def reserved(host="127.0.0.1"):
    """An address at which a mesh can listen. On Linux, no other process gets it meanwhile."""
    try:
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip("this machine has no IPv6")
    with sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind((host, 0))
        except OSError:
            pytest.skip(f"this machine has no {host}")
        address = str(Address(host, sock.getsockname()[1]))
        if sys.platform != "linux":
            sock.close()  # Elsewhere a port that is held would keep out the mesh too.
        yield address
