"""A missing, cut-off or garbled file costs only its own calls, and is reported."""

import random

import pytest
import trio

from trio_collective import join_mesh
from trio_collective._trace.merging import NoTrace, merge
from trio_collective.testing import open_cluster, run_ranks, simulated

from .support import change_header, delays_by_rank, file_of, merged


async def rank_1_is_slow(mesh):
    for _ in range(3):
        await trio.sleep(mesh.rank == 1)
        await mesh.world.barrier(label="step")


@pytest.fixture
def recorded(traces):
    simulated([0])(run_ranks, 3, rank_1_is_slow)
    return traces


def test_a_rank_with_no_file_is_reported_and_can_still_be_blamed(recorded):
    file_of(recorded, 1).unlink()
    report, slices = merged(recorded)
    assert report.problems == ["mesh 1 has no file from rank 1"]
    assert delays_by_rank(report) == {1: 6.0}
    assert {s.rank for s in slices} == {"rank 0", "rank 2"}


async def test_one_missing_file_does_not_confuse_later_meshes(traces, autojump_clock):
    async def main():
        for _ in range(2):
            async with join_mesh() as mesh:
                await rank_1_is_slow(mesh)
            if mesh.rank == 0 and not removed:
                removed.append(file_of(traces, 0).unlink())

    removed = []
    async with open_cluster(2) as cluster:
        cluster.start(main)
    report, _ = merged(traces)
    assert report.problems == ["mesh 1 has no file from rank 0"]
    assert delays_by_rank(report) == {1: 3.0}


def test_a_file_may_be_cut_anywhere(recorded):
    path = file_of(recorded, 2)
    whole, counts = path.read_bytes(), []
    for length in range(0, len(whole) - 1, 7):
        path.write_bytes(whole[:length])
        report, _ = merged(recorded)
        assert path.name in report.problems[0] and next(iter(delays_by_rank(report))) == 1
        counts.append(report.calls)
    assert counts == sorted(counts) and counts[-1] >= counts[0] + 3


def test_a_garbled_file_never_stops_the_merge(recorded):
    path, luck = file_of(recorded, 2), random.Random(0)
    whole, reported = path.read_bytes(), 0
    for _ in range(200):
        at = luck.randrange(len(whole))
        junk = luck.choice([b"9", b"-", b"[]", b"\xff", b"\n", b".5", b"null", b"[" * 5000])
        path.write_bytes(whole[:at] + junk + whole[at + luck.randrange(3) :])
        report = merge(recorded, recorded / "trace.json")
        assert report.calls >= 6
        reported += bool(report.problems)
    assert reported > 100


def test_a_file_of_another_format_is_named(recorded):
    change_header(file_of(recorded, 0), lambda old: {"version": 3})
    assert "it has format 3, and this release reads up to 2" in merged(recorded)[0].problems[0]


def test_a_peers_text_stays_text(recorded):
    for rank in range(3):
        places = [["\x1b[2J\ud800", pid] for pid in (1, 2, 3)]
        change_header(file_of(recorded, rank), lambda old, places=places: {"places": places})
    assert merged(recorded)[0].describe_delays() == [
        r"rank 1 (\x1b[2J\ud800, pid 2) kept the others waiting for 6.000 s"
    ]


def test_an_empty_directory_leaves_an_earlier_trace_alone(tmp_path):
    (output := tmp_path / "trace.json").write_text("earlier")
    with pytest.raises(NoTrace):
        merge(tmp_path, output)
    assert output.read_text() == "earlier"
