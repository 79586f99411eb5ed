"""A process keeps its files within a bound, by deleting its oldest calls."""

import pytest
import trio

from trio_collective._core import recording
from trio_collective.testing import run_ranks

from .support import delays_by_rank, merged

PART, KEPT = 1000, 100_000


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(recording, "_PART_SIZE", PART)
    monkeypatch.setattr(recording, "_MOST_KEPT", KEPT)


def size_on_disk(directory):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in directory.glob("*.jsonl"))


async def steps(mesh, count):
    """Rank 1 is late. Rank 0 also makes calls of its own, so the ranks' parts do not line up."""
    alone = mesh.group("alone", [0]) if mesh.rank == 0 else None
    for step in range(count):
        await trio.sleep(mesh.rank)
        await mesh.world.barrier(label=step)
        if alone:
            await alone.barrier()


async def test_a_long_run_keeps_its_newest_calls_and_says_so(traces, autojump_clock):
    await run_ranks(2, steps, 300)
    assert size_on_disk(traces) <= KEPT + 2 * 4096
    report, slices = merged(traces)
    kept = [s.details["label"] for s in slices if s.rank == "rank 1" and s.name == "barrier()"]
    assert 0 < kept[0] < 280 and kept == list(range(kept[0], 300))
    [note] = report.problems
    assert "dropped their oldest calls" in note
    covered = float(note.split()[-2])
    assert delays_by_rank(report) == {1: pytest.approx(covered, abs=1)}


async def test_the_bound_holds_over_many_meshes(traces, autojump_clock):
    for _ in range(30):
        await run_ranks(2, steps, 1)
    assert size_on_disk(traces) <= KEPT + 2 * 4096
    [note] = merged(traces)[0].problems
    assert "dropped their oldest calls" in note


async def test_parts_are_merged_as_one_and_a_missing_one_is_named(traces, autojump_clock):
    await run_ranks(2, steps, 40)
    report, _ = merged(traces)
    assert (report.calls, report.problems, delays_by_rank(report)) == (122, [], {1: 40.0})
    first, second, *_ = sorted(traces.glob("rank0-*"))
    second.rename(aside := traces / "aside")
    assert merged(traces)[0].problems[0].startswith(f"{first.name} ends after")
    aside.rename(second)
    first.unlink()
    assert merged(traces)[0].problems == [f"the files before {second.name} are missing"]


async def test_files_of_other_processes_are_never_deleted(traces, autojump_clock):
    traces.mkdir()
    (other := traces / "rank0-000000000000-0.jsonl").write_bytes(bytes(2 * KEPT))
    await run_ranks(2, steps, 300)
    assert other.exists()
