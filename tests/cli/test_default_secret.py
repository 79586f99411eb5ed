"""Real processes with no secret set: on other hosts, and of other users."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from .. import namespaces
from ..core.connect.support import reserved
from .support import CLI, assert_passed, complete, finish, python, read_lines, started

hosts = namespaces.hosts

NOBODY = 65534


def check_as(rank, host, home, timeout):
    variables = {
        "HOME": str(home),
        "TRIO_COLLECTIVE_RANK": str(rank),
        "TRIO_COLLECTIVE_SIZE": "2",
        "TRIO_COLLECTIVE_RENDEZVOUS": "host0:29400",
    }
    return started(host.command(*CLI, "check", f"--timeout={timeout}"), variables)


def test_two_hosts_that_share_a_home_need_no_set_up(hosts, tmp_path):
    with (
        check_as(0, hosts[0], tmp_path, 60) as first,
        check_as(1, hosts[1], tmp_path, 60) as second,
    ):
        results = [finish(first), finish(second)]
    assert_passed(results[0], 2)
    assert [result.stderr for result in results] == ["", ""]


def test_a_host_with_another_home_is_told_what_to_do_and_joins_once_that_is_done(hosts, tmp_path):
    homes = [tmp_path / "first", tmp_path / "second"]
    for home in homes:
        home.mkdir()
    with check_as(0, hosts[0], homes[0], 90) as first:
        with check_as(1, hosts[1], homes[1], 60) as second:
            refused = finish(second)
        assert refused.returncode == 1
        assert "HandshakeError: the rendezvous at host0:29400 has a different" in refused.stderr
        assert (
            "from ~/.trio-collective/secret there, and from ~/.trio-collective/" in refused.stderr
        )
        assert "copy that file to every machine, or set TRIO_COLLECTIVE_SECRET" in refused.stderr

        shutil.copyfile(*(home / ".trio-collective/secret" for home in homes))
        with check_as(1, hosts[1], homes[1], 60) as second:
            assert finish(second).returncode == 0
        assert_passed(finish(first), 2)


def test_run_needs_no_home():
    assert_passed(complete([*CLI, "check", "-n", "2"], {"HOME": "/nonexistent"}), 2)


MEMBER = """
    import encodings.idna, trio
    from trio_collective import join_mesh, join_team

    kind, user, number, *addresses = sys.argv[1:]
    number = int(number)

    async def in_a_mesh():
        async with join_mesh(addresses[0], rank=number, size=2, timeout=90) as mesh:
            print("got", await mesh.world.broadcast_object("payroll"), flush=True)

    async def in_a_team():
        state, timeout = ("payroll", 90) if number == 0 else (None, 90 if user == "0" else 3)
        own, voters = addresses[number], addresses[:1]
        async with join_team(own, voters, state=state, timeout=timeout) as team:
            async for generation in team:
                async with generation as mesh:
                    print("got", team.state, flush=True)
                    async for _ in mesh.world.ticks():
                        await trio.sleep(0.05)

    # Only now, since the other user may be unable to read this Python's own files.
    trio.run(trio.lowlevel.checkpoint)
    os.setgroups([])
    os.setgid(int(user))
    os.setuid(int(user))
    try:
        trio.run(in_a_mesh if kind == "mesh" else in_a_team)
    except* Exception as group:
        print("refused:", *group.exceptions)
"""


@pytest.fixture
def homes():
    """A home for root and one for another user, which each can enter as on a real machine."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("becoming another user needs root")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        made = {user: Path(folder, str(user)) for user in (0, NOBODY)}
        for user, home in made.items():
            home.mkdir(mode=0o755)
            os.chown(home, user, user)
        yield made


@pytest.mark.parametrize("kind", ["mesh", "team"])
def test_a_process_of_another_user_is_turned_away(kind, homes):
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(reserved()) for _ in range(2)]

        def start(user, number):
            command = (*python(MEMBER), kind, str(user), str(number), *addresses)
            return stack.enter_context(started(command, {"HOME": str(homes[user])}))

        first = start(0, 0)
        if kind == "team":
            assert read_lines(first, 1) == ["got payroll"]
        stranger = finish(start(NOBODY, 1))
        assert stranger.stdout.startswith("refused:"), stranger.stderr
        assert "has a different secret" in stranger.stdout
        assert "payroll" not in stranger.stdout + stranger.stderr
        # The same program is let in as the same user.
        assert read_lines(start(0, 1), 1) == ["got payroll"]
