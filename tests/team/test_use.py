"""Arguments and misuse; and threads and ports, which need real sockets."""

import contextlib
import re
import sys
import threading
from pathlib import Path

import pytest
import trio

from trio_collective import Settings, Wire, join_team

from ..cli.support import CLI, complete
from ..core.connect.support import reserved
from .support import open_crew

HERE = "127.0.0.1:1"


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"address": 7000}, TypeError, "address must be a string"),
        ({"address": "node0"}, ValueError, "address is 'node0': it has no port"),
        ({"address": "0.0.0.0:7000"}, ValueError, "cannot dial.*bind="),
        ({"voters": HERE}, TypeError, "voters must be a list"),
        ({"voters": []}, ValueError, "from 1 to 64 voters, not 0"),
        ({"voters": [HERE, "b"]}, ValueError, r"voters\[1\] is 'b'"),
        ({"voters": ["a:1", "A:1"]}, ValueError, "a:1 is in voters twice"),
        ({"name": None}, TypeError, "name must be a str"),
        ({"bind": "a:9-1"}, ValueError, "bind is 'a:9-1'"),
        ({"timeout": 0}, ValueError, "timeout must be more than 0"),
        ({"give_up_after": "1"}, TypeError, "give_up_after must be"),
        ({"voters": ["a:1,b:2"]}, ValueError, "comma"),
        ({"state": threading.Lock()}, TypeError, "lock"),
        ({"settings": {}}, TypeError, "settings must be a Settings"),
        ({"settings": Settings(wire=Wire.TS_COLLECTIVE)}, ValueError, "needs Wire.NATIVE"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
async def test_a_bad_argument_is_named(arguments, kind, text):
    with pytest.raises(kind, match=text), reserved() as address:
        async with join_team(**{"address": address, "voters": [HERE]} | arguments):
            pass


async def test_misuse_is_refused_and_harms_nothing(autojump_clock):
    async with open_crew(1) as crew:
        crew.cluster.start(misuse, crew)


async def misuse(crew):
    async with crew.join(0) as team:
        generation = await anext(team)
        for attribute in ("number", "members", "joined", "left", "recovered"):
            with pytest.raises(RuntimeError, match="known only once"):
                getattr(generation, attribute)
        with pytest.raises(RuntimeError, match="run each generation"):
            await anext(team)
        with pytest.raises(RuntimeError, match="only inside"):
            team.save(1)
        async with generation:
            with pytest.raises(RuntimeError, match="run each generation"):
                await anext(team)
            team.save(2)
        with pytest.raises(RuntimeError, match="only inside"):
            team.save(3)
        with pytest.raises(RuntimeError, match="entered once"):
            await generation.__aenter__()
        assert [again async for again in team] == [again async for again in team] == []
    assert (generation.number, team.state) == (1, 2)
    team.leave()
    team.request_stop()
    with pytest.raises(trio.ClosedResourceError):
        await anext(team)


async def test_a_range_of_ports_is_for_the_meshes(autojump_clock):
    async with open_crew(2) as crew:
        crew.start(0, bind="rank0:5000-5001")
        await trio.sleep(1)
        for port in (29400, 5000):
            await (await trio.open_tcp_stream("rank0", port)).aclose()
        crew.start(1)
        for _ in range(3):
            await crew.together(0, 1)
            crew.restart(1)
        await crew.together(0, 1)
        await crew.stop(0)


async def test_leaving_and_stopping_work_from_another_thread():
    sizes = {}

    async def member(address, voters):
        async with join_team(address, voters) as team:
            async for generation in team:
                async with generation as mesh, trio.open_nursery() as nursery:
                    sizes.setdefault(address, []).append(mesh.size)
                    if mesh.rank == 0:
                        request = team.leave if mesh.size == 3 else team.request_stop
                        nursery.start_soon(trio.to_thread.run_sync, request)
                    await mesh.wait_stop_requested()

    with contextlib.ExitStack() as stack, trio.fail_after(60):
        voters = [stack.enter_context(reserved()) for _ in range(3)]
        async with trio.open_nursery() as nursery:
            for address in voters:
                nursery.start_soon(member, address, voters)
    assert [sizes[address] for address in voters] == [[3], [3, 2], [3, 2]]


@pytest.mark.long
def test_the_manuals_program_for_one_machine_runs():
    page = (Path(__file__).parents[2] / "docs/teams.md").read_text()
    [program] = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    with reserved() as address:
        program = program.replace("600", "3").replace("29400", address.rpartition(":")[2])
        result = complete([*CLI, "run", "-n", "3", sys.executable, "-c", program])
    assert result.stdout.count("counted to 3") == 3, result.stderr
