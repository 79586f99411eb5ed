"""An error in our own code, or in a user's dunder method, is never a hang or a peer's fault."""

import dataclasses
import inspect
import os
import traceback

import pytest
import trio

from trio_collective import Abandoned, Desync, PeerClosed, PeerFailed, causes
from trio_collective._core.engine import (
    blame,
    inquiry,
    names,
    native,
    outcome,
    peer,
    scope,
    session,
    writer,
)
from trio_collective._core.wire import base

from ...cli.support import complete, ranks
from ..transports import Fake, MiB, cause


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class ComparesCodes(Exception):
    code = 1

    def __eq__(self, other):
        return self.code == other.code


class NoText(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __bool__ = __hash__ = __str__


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 1


AWKWARD = {
    "NoAttributes": NoAttributes,
    "ComparesCodes": ComparesCodes,
    "NoText": NoText,
    "Frozen": Frozen,
    "SyntaxError": lambda: SyntaxError("m", ("f", 1, "x", 3)),
    "StopAsyncIteration": StopAsyncIteration,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_exception_leaves_the_block_as_itself(virtual, name):
    error = AWKWARD[name]()

    async def main(rank, opening):
        try:
            async with opening as mesh:
                if rank == 0:
                    raise error
                await mesh.world.barrier()
        except Exception as raised:
            return raised is error or cause(raised, PeerFailed).type_name

    assert virtual.launch(2, main) == [True, name]


def test_a_rank_with_no_memory_for_a_payload_is_the_one_named(virtual, monkeypatch):
    def new_buffer(size, original=base.new_buffer):
        if size > MiB:
            raise MemoryError
        return original(size)

    async def body(mesh):
        if mesh.rank < 2:
            await mesh.group("pair", [0, 1]).broadcast(bytes(2 * MiB))
        await trio.sleep_forever()

    monkeypatch.setattr(base, "new_buffer", new_buffer)
    for result in virtual.outcomes(3, body):
        error = cause(result, PeerFailed)
        assert (error.culprits, error.type_name) == ((1,), "MemoryError")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="this is about Linux")
@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_a_process_with_no_descriptors_left_still_ends_as_its_body_did(shared_memory):
    source = """
        import resource, trio
        from trio_collective import causes, join_mesh

        async def run(error):
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            try:
                async with join_mesh() as mesh:
                    await mesh.world.barrier()
                    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
                    await mesh.world.broadcast(bytes(5 * 2**20))
                    await mesh.world.barrier()
                    if error and rank == 0:
                        raise error
                print("ended")
            except Exception as raised:
                print(raised is error or causes(raised)[0].type_name)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

        trio.run(run, KeyError("\\x1b") if sys.argv[1:] else None)
    """
    variables = {"TRIO_COLLECTIVE_SHARED_MEMORY": shared_memory}
    ended = complete(ranks(2, source), variables)
    assert sorted(ended.stdout.splitlines()) == ["[0] ended", "[1] ended"], ended.stderr
    failed = complete((*ranks(2, source), "raise"), variables)
    assert sorted(failed.stdout.splitlines()) == ["[0] True", "[1] KeyError"], failed.stderr


class Planted(Exception):
    pass


#: The parts that fail and end a mesh. An error is planted in each of their public functions.
PARTS = [session.Session, native.NativeSession, blame.Blame, inquiry.Inquirer, peer.Peers]
STEPS = [
    (scope, "conclude"),
    (scope, "outcome"),
    (outcome, "own_failure"),
    (traceback, "format_exception"),
    (writer.Writer, "finish"),
    *(
        (part, name)
        for part in PARTS
        for name, member in vars(part).items()
        if inspect.isfunction(member) and not name.startswith("_")
    ),
]


async def ends(mesh):
    pass


async def raises(mesh):
    if mesh.rank == 0:
        raise KeyError("the body's")
    await trio.sleep_forever()


async def times_out(mesh):
    if mesh.rank:
        await trio.sleep_forever()
    with trio.fail_after(1):
        await mesh.world.barrier()


async def strays(mesh):
    await mesh.world.barrier(label=min(mesh.rank, 1))


@pytest.mark.parametrize("body", [ends, raises, times_out, strays])
@pytest.mark.parametrize(("owner", "name"), STEPS, ids=[f"{o.__name__}.{n}" for o, n in STEPS])
def test_an_error_at_any_step_of_ending_hangs_nobody_and_blames_no_peer(
    monkeypatch, owner, name, body
):
    original, armed = inspect.getattr_static(owner, name), trio.lowlevel.RunVar("armed", False)

    def step(*args, **kwargs):
        # Only on rank 0, whose tasks the cluster and the mesh both name for it.
        if armed.get() and trio.lowlevel.current_task().name.startswith("rank 0"):
            raise Planted
        return original(*args, **kwargs)

    async def main(rank, opening):
        trio.lowlevel.current_task().name = f"rank {rank}"
        async with opening as mesh:
            await trio.sleep(1)
            armed.set(True)
            await body(mesh)

    monkeypatch.setattr(owner, name, step)
    own, *others = Fake().launch(3, main)

    if body in (raises, times_out):
        assert type(own) is {raises: KeyError, times_out: trio.TooSlowError}[body]
    else:
        assert own is None or causes(own), "the planted error replaced the outcome"
    for error in (error for result in (own, *others) if result for error in causes(result)):
        assert type(error) in (PeerFailed, PeerClosed, Abandoned, Desync)
        assert error.rank == 0 or (type(error) is Desync and error.observer == 0)
    assert body is ends or all(others)


def test_an_error_in_the_very_step_of_failing_fails_the_mesh_for_that(monkeypatch):
    errors, situate = [Planted], names.situate

    def situate_badly(*args):
        if errors:
            raise errors.pop()
        return situate(*args)

    monkeypatch.setattr(names, "situate", situate_badly)
    own, other = Fake().outcomes(2, raises)
    assert type(own) is KeyError
    assert cause(other, PeerFailed).rank == 0
