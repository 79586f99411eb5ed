from unittest.mock import Mock

import pytest
import trio

from trio_collective import Abandoned, PeerFailed, wrap_streams
from trio_collective._core.engine import scope
from trio_collective._core.engine.native import NativeSession

from ..transports import cause
from ..valves import Valve


async def test_an_error_while_the_engine_is_built_comes_out_as_itself(monkeypatch):
    refusal = PermissionError("a sandbox refuses a system call")
    monkeypatch.setattr(scope, "Engine", Mock(side_effect=refusal))
    with pytest.raises(PermissionError) as raised:
        async with wrap_streams(0, {}):
            pass
    assert raised.value is refusal


def withhold_ready(monkeypatch, valved, *pairs):
    """For each pair, the first rank's `Ready` never reaches the second, nor does what follows."""
    send_all = Valve.send_all

    async def send_until_ready(valve, data):
        if b'"Ready"' in bytes(data) and any(valve is valved.ends[a][b] for a, b in pairs):
            valve.hold_after(0)
        await send_all(valve, data)

    monkeypatch.setattr(Valve, "send_all", send_until_ready)


@pytest.mark.parametrize("slow_sender", [0, 1], ids=["told by another", "told by the first"])
@pytest.mark.parametrize("kind", [PeerFailed, Abandoned])
def test_a_failure_in_a_quicker_ranks_block_is_no_failure_to_form(
    monkeypatch, valved, kind, slow_sender
):
    withhold_ready(monkeypatch, valved, (slow_sender, 2))
    entered_at = {}

    async def body(mesh):
        entered_at[mesh.rank] = trio.current_time()
        if mesh.rank != 0:
            await trio.sleep_forever()
        if kind is PeerFailed:
            await trio.sleep(5)
            raise ValueError("bad batch")
        with trio.move_on_after(5):
            await mesh.world.barrier()

    late = valved.outcomes(3, body)[2]
    assert late.message == "rank 2's mesh failed"
    assert cause(late, kind).rank == 0
    assert 5 <= entered_at[2] < 7


def linger_while_entering(monkeypatch, rank, meanwhile):
    """Run `meanwhile` between the moment that `rank` may start its body, and its doing so."""
    begin = NativeSession.begin

    async def begin_and_linger(session):
        await begin(session)
        if session.peers.rank == rank:
            await meanwhile()

    monkeypatch.setattr(NativeSession, "begin", begin_and_linger)


async def fail_on_rank_0(mesh):
    await trio.sleep(5 if mesh.rank == 0 else 50)
    raise ValueError("bad batch")


def test_a_connection_that_ends_meanwhile_does_not_keep_that_rank_out(monkeypatch, valved):
    async def lose_rank_1():
        valved.cut(1, [2])
        await trio.sleep(0.8)

    withhold_ready(monkeypatch, valved, (1, 2))
    linger_while_entering(monkeypatch, 2, lose_rank_1)
    late = valved.outcomes(3, fail_on_rank_0)[2]
    assert late.message == "rank 2's mesh failed"
    assert cause(late, PeerFailed).rank == 0


def test_a_rank_that_never_enters_still_passes_on_that_the_mesh_had_formed(monkeypatch, valved):
    async def give_up():
        raise TimeoutError

    withhold_ready(monkeypatch, valved, (1, 2), (0, 3), (1, 3))
    linger_while_entering(monkeypatch, 2, give_up)
    late = valved.outcomes(4, fail_on_rank_0)[3]
    assert late.message == "rank 3's mesh failed"
    assert cause(late, PeerFailed).rank == 0


def test_a_rank_that_gives_up_before_its_block_lets_no_waiting_rank_in(monkeypatch, valved):
    withhold_ready(monkeypatch, valved, (1, 0), (1, 2))
    entered = []

    async def main(rank, opening):
        with trio.move_on_after(5 if rank == 0 else 50):
            async with opening:
                entered.append(rank)
                await trio.sleep_forever()

    late = valved.launch(3, main)[2]
    assert late.message == "rank 2's mesh could not be formed"
    assert cause(late, PeerFailed).rank == 0
    assert entered == [1]
