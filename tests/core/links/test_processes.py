"""Links between real processes: under stress, across `fork`, and on a sparse system."""

import os
import signal
from pathlib import Path

import pytest

from trio_collective._core.links.shared import moving

from ...cli.support import complete, ranks
from . import stress
from .processes.support import connected

pytestmark = pytest.mark.skipif(not moving.POSSIBLE, reason="this is about Linux")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2, 3))])
def test_every_byte_is_right_under_stress(seed):
    assert stress.run_seed(seed, pauses=20) >= 200


def shared_by(pid):
    """A process's mappings and descriptors of our memory, and its sockets."""
    names = [os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
    names += Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [name for name in names if "trio-collective (deleted)" in name]


@pytest.mark.skipif(not moving.RINGS, reason="rings need x86-64")
def test_neither_a_child_nor_a_survivor_keeps_a_killed_ranks_memory():
    with connected(2) as (parent, survivor):
        assert shared_by(parent.pid) and shared_by(survivor.pid)
        parent.tell("fork", "sleeps")
        assert shared_by(parent.expect("forked")) == []
        parent.signal(signal.SIGKILL)
        assert survivor.blames() == [("PeerClosed", 0)]
        assert shared_by(survivor.pid) == []


def test_a_rank_that_is_stopped_beyond_unresponsive_is_lost_and_learns_so_on_waking():
    with connected(2, unresponsive=1) as (watcher, frozen):
        frozen.stop()
        assert watcher.blames() == [("PeerLost", 1)]
        frozen.signal(signal.SIGCONT)
        assert frozen.blames() == [("PeerLost", 0)]


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_sending_to_a_killed_peer_raises_no_sigpipe(shared_memory):
    source = """
        import ctypes, select, trio
        from trio_collective import causes, join_mesh

        async def main():
            async with join_mesh() as mesh:
                pids = await mesh.world.all_gather_object(os.getpid())
                if rank == 1:
                    await trio.sleep_forever()
                gone = ctypes.CDLL(None).syscall(434, pids[1], 0)  # conda has no os.pidfd_open
                os.kill(pids[1], signal.SIGKILL)
                select.select([gone], [], [])
                # With no turn of the loop in between, so that nothing has noticed.
                for lane, size in enumerate([1, 1, 2**17]):
                    mesh.world.on_lane(str(lane)).broadcast(bytes(size)).send(None)
                print("alive", flush=True)
                os._exit(0)

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        trio.run(main)
    """
    result = complete(ranks(2, source), {"TRIO_COLLECTIVE_SHARED_MEMORY": shared_memory})
    assert result.stdout == "[0] alive\n", result.stderr


@pytest.mark.skipif(not moving.RINGS, reason="rings need x86-64")
@pytest.mark.parametrize(
    ("size", "spare", "link"),
    [pytest.param(8, 150, "unix socket", marks=pytest.mark.long), (2, 100_000, "shared memory")],
)
def test_a_limit_on_address_space_is_left_to_the_program(size, spare, link):
    source = f"""
        import resource, trio
        from trio_collective import join_mesh

        async def main():
            async with join_mesh() as mesh:
                payload = await mesh.world.broadcast(bytes(40 * 10**6) if rank == 0 else None)
                print(len(payload), *{{peer.link for peer in mesh.statistics().peers.values()}})

        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, [mapped + {spare} * 10**6] * 2)
        trio.run(main)
    """
    result = complete(ranks(size, source))
    expected = [f"[{rank}] 40000000 {link}" for rank in range(size)]
    assert sorted(result.stdout.splitlines()) == expected, result.stderr


def test_a_large_payload_leaves_the_programs_allocator_as_it_was():
    source = """
        import ctypes, trio
        from trio_collective import join_mesh

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        async def main():
            async with join_mesh() as mesh:
                await mesh.world.broadcast(bytes(200_000))

        trio.run(main)
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        before = resident()
        # A retuned malloc would put these on its heap, which the last one then holds in place.
        blocks = [ctypes.memset(libc.malloc(2**20), 1, 2**20) for _ in range(100)]
        for block in blocks[:-1]:
            libc.free(block)
        print(resident() - before < 10 * 2**20)
    """
    assert sorted(complete(ranks(2, source)).stdout.splitlines()) == ["[0] True", "[1] True"]


def test_no_optional_part_of_the_system_is_needed():
    source = """
        import ctypes, fcntl, mmap, socket, trio

        def refuse(*_):
            raise OSError(92, "Protocol not available")

        for module in (socket, mmap, os):
            for name in list(vars(module)):
                if name.startswith(("TCP_K", "TCP_NOT", "TCP_INFO", "MADV_", "memfd", "sched_y")):
                    delattr(module, name)
        del socket.MSG_NOSIGNAL
        ctypes.CDLL = refuse
        fcntl.ioctl = refuse
        for name in ("setsockopt", "getsockopt"):
            def only_basics(sock, level, *rest, real=getattr(socket.socket, name)):
                return real(sock, level, *rest) if level == socket.SOL_SOCKET else refuse()
            setattr(socket.socket, name, only_basics)

        from trio_collective import Settings, join_mesh

        async def main():
            async with join_mesh(settings=Settings(liveness=2)) as mesh:
                payload = os.urandom(5 * 2**20)
                assert (await mesh.world.all_gather(payload))[rank] == payload
                await trio.sleep(0.3)
                await mesh.world.barrier()
                if rank == 0:
                    raise ValueError(mesh.statistics().peers[1].link)

        try:
            trio.run(main)
        except Exception as error:
            print(repr(error) if rank == 0 else error.exceptions[0].type_name)
    """
    result = complete(ranks(2, source))
    lines = sorted(result.stdout.splitlines())
    assert lines == ["[0] ValueError('unix socket')", "[1] ValueError"], result.stderr
