"""`python -m tests.benchmarks.teams [SRC]`: how soon a team resumes, and what it costs meanwhile.

`SRC` is the `src` folder of another release, whose team is then measured in turn with this one's.
"""

import contextlib
import os
import statistics
import sys
import time
from pathlib import Path

import trio

from trio_collective import Listener, Reduce, join_team, open_mesh

KILLS = 9
IDLE_SECONDS = 3
CALLS, ROUNDS = 2000, 9
TARGETS = {4: 15, 8: 40}


async def report_results(mesh):
    await mesh.world.all_reduce(1, Reduce.SUM)
    # Linux's monotonic clock is the same in every process.
    print(mesh.size, mesh.rank, time.monotonic(), flush=True)
    await mesh.wait_stop_requested()


async def compare_calls(mesh):
    async def time_calls(world):
        await world.barrier()
        began = time.perf_counter()
        for _ in range(CALLS):
            await world.all_reduce(1, Reduce.SUM)
        return (time.perf_counter() - began) / CALLS

    listener = await Listener.bind("127.0.0.1")
    addresses = await mesh.world.all_gather_object(listener.address)
    async with open_mesh(mesh.rank, listener, addresses) as plain:
        rounds = [[await time_calls(m.world) for m in (mesh, plain)] for _ in range(ROUNDS)]
    print(*map(statistics.median, zip(*rounds, strict=True)), flush=True)


async def member(work, address, *voters):
    async with join_team(address, voters) as team:
        async for generation in team:
            async with generation as mesh:
                await globals()[work](mesh)


class Members:
    def __init__(self, stack, size, work, source=None):
        # Not at the top, since members would then spend their start on importing pytest.
        from ..cli.support import read_lines, started
        from ..core.connect.support import reserved

        self.voters = [stack.enter_context(reserved()) for _ in range(size)]
        command = [sys.executable, "-m", __spec__.name, "--member", work.__name__]
        variables = {"PYTHONPATH": source} if source else {}
        self.start = lambda at: stack.enter_context(
            started([*command, at, *self.voters], variables)
        )
        self.read = lambda process: [float(word) for word in read_lines(process, 1)[0].split()]
        self.running = {address: self.start(address) for address in self.voters}

    def await_results(self):
        """By address: its rank, and when it had its first result among all that now run."""
        results = {}
        for address, process in self.running.items():
            while (said := self.read(process))[0] != len(self.running):
                pass
            results[address] = said[1:]
        return results


def cpu_seconds(process):
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def time_a_recovery(members):
    leader = min(results := members.results, key=results.get)
    time.sleep(0.3)
    victim, killed_at = members.running.pop(leader), time.monotonic()
    victim.kill()
    delay = max(at for _, at in members.await_results().values()) - killed_at
    victim.wait()
    members.running[leader] = members.start(leader)
    members.results = members.await_results()
    return 1000 * delay


def busiest_share_of_a_core(members):
    time.sleep(0.5)
    before = [*map(cpu_seconds, members.running.values())]
    time.sleep(IDLE_SECONDS)
    after = map(cpu_seconds, members.running.values())
    return max(b - a for a, b in zip(before, after, strict=True)) / IDLE_SECONDS


def measure_teams(size, other_source):
    with contextlib.ExitStack() as stack:
        sources = [None, other_source] if other_source else [None]
        teams = [Members(stack, size, report_results, source) for source in sources]
        for members in teams:
            members.results = members.await_results()
        ours, *other = zip(*([*map(time_a_recovery, teams)] for _ in range(KILLS)), strict=True)
        idle = busiest_share_of_a_core(teams[0])
        for address in teams[0].voters[: size // 2]:
            teams[0].running.pop(address).kill()
        waiting = busiest_share_of_a_core(teams[0])
    times = [statistics.median(ours), max(ours), TARGETS[size], *map(statistics.median, other)]
    return [str(size), *(f"{ms:.0f} ms" for ms in times), f"{idle:.2%}", f"{waiting:.2%}"]


def main(other_source=None):
    from .comparison import micros, print_table

    print(f"From SIGKILL of rank 0 to every survivor's next result, on {os.cpu_count()} cores:\n")
    header = ["members", f"median of {KILLS}", "worst", "target"]
    header += ["the other release"] * bool(other_source) + ["CPU when idle", "with no majority"]
    print_table(header, [measure_teams(size, other_source) for size in TARGETS])
    with contextlib.ExitStack() as stack:
        members = Members(stack, 2, compare_calls)
        (in_team, plain), _ = map(members.read, members.running.values())
    print("\nall_reduce of one int between 2 members, in microseconds:\n")
    row = [micros(in_team), micros(plain), f"{in_team / plain:.2f}"]
    print_table(["in a generation", "in a plain mesh", "ratio"], [row])


if __name__ == "__main__":
    trio.run(member, *sys.argv[2:]) if sys.argv[1:2] == ["--member"] else main(*sys.argv[1:])
