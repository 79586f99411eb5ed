"""What a trace shows of a mesh."""

import contextlib
import tracemalloc

import pytest
import trio
import trio.testing

from trio_collective import CollectiveErrorGroup, Reduce, Settings, Wire, join_mesh, wrap_streams
from trio_collective._core import recording
from trio_collective._core.tag import Tag
from trio_collective._trace import delays
from trio_collective._trace.merging import merge
from trio_collective.testing import open_cluster, run_ranks

from .support import delays_by_rank, merged


async def one_late_barrier(mesh):
    await trio.sleep(mesh.rank)
    await mesh.world.barrier()


async def test_each_rank_and_lane_has_a_track_and_each_call_a_slice(traces, autojump_clock):
    async def main(mesh):
        await trio.sleep(2 * mesh.rank)
        await mesh.world.all_reduce([1, 2], Reduce.MAX, label='100% "d')
        await mesh.world.on_lane("metrics").barrier(label=7)

    await run_ranks(2, main)
    report, slices = merged(traces)
    assert report.problems == []
    assert {(s.rank, s.track) for s in slices} == {
        (rank, track)
        for rank in ("rank 0", "rank 1")
        for track in ("meshes", "default lane", "lane 'metrics'")
    }
    early, late = sorted((s for s in slices if "reduce" in s.name), key=lambda s: s.rank)
    assert (early.name, early.start, early.end) == ("all_reduce(MAX, int64[2])", 0, 2_000_000)
    assert early.details == {
        "mesh": 1,
        "group": 0,
        "call": 1,
        "label": '100% "d',
        "waited_for": "rank 1 (rank1, pid 1001)",
    }
    assert late.start == late.end == 2_000_000
    assert [s.details["label"] for s in slices if s.name == "barrier()"] == [7, 7]


@pytest.mark.parametrize("value", [" ", "0", "false", "Off"])
async def test_nothing_is_written_unless_asked(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIO_COLLECTIVE_TRACE", value)
    await run_ranks(1, one_late_barrier)
    assert list(tmp_path.iterdir()) == []


async def test_a_failed_mesh_is_written_with_the_call_that_it_failed_in(traces, autojump_clock):
    error = KeyError("mine")

    async def main(mesh):
        if mesh.rank == 1:
            await trio.sleep(3)
            raise error
        await mesh.world.barrier()

    with pytest.raises(KeyError) as caught:
        await run_ranks(2, main)
    assert caught.value is error and error.__context__ is None
    report, slices = merged(traces)
    outcomes = {s.rank: s.details["outcome"] for s in slices if s.track == "meshes"}
    assert outcomes["rank 1"] == "KeyError" and outcomes["rank 0"].startswith("PeerFailed: rank 1")
    assert (report.problems, delays_by_rank(report)) == ([], {1: 3.0})


async def test_waits_for_mail_are_shown_side_by_side_and_blame_nobody(traces, autojump_clock):
    async def main(mesh):
        jobs = mesh.mailbox("jobs")
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                if mesh.rank == 0:
                    await trio.sleep(1)
                    await jobs.send("job", to=1)
                else:
                    nursery.start_soon(jobs.receive)

    await run_ranks(2, main)
    report, slices = merged(traces)
    waits = [(s.track, s.end - s.start) for s in slices if s.name == "mailbox.receive()"]
    assert waits == [("mailbox 'jobs'", 1_000_000), ("mailbox 'jobs' (2)", 2_000_000)]
    assert report.describe_delays() == ["no rank kept another waiting"]


async def test_a_process_keeps_its_name_through_several_meshes(traces, autojump_clock):
    async def main(rank):
        async with join_mesh() as everyone:
            for _ in range(2 if rank else 0):
                if rank == 1:
                    # To dial before rank 2 listens, and try again, would be a delay of its own.
                    await trio.testing.wait_all_tasks_blocked()
                # Here rank 2 is rank 0.
                async with join_mesh("rank2:4000", rank=2 - rank, size=2) as pair:
                    await trio.sleep(rank == 2)
                    await pair.world.barrier()
            await everyone.world.barrier()

    async with open_cluster(3) as cluster:
        for rank in range(3):
            cluster.start(main, rank, ranks=[rank])
    report, slices = merged(traces)
    meshes = [s.name for s in slices if s.rank == "rank 2" and s.track.startswith("meshes")]
    assert meshes == ["mesh 1: rank 2 of 3", "mesh 2: rank 0 of 2", "mesh 3: rank 0 of 2"]
    assert (report.problems, delays_by_rank(report)) == ([], {2: 4.0})


async def test_one_instant_is_the_same_microsecond_in_every_mesh(tmp_path, mock_clock):
    recorders = []
    for _ in range(20):
        mock_clock.jump(1 / 7)
        recorders.append(recording.Recorder(str(tmp_path), 0, [("host", 1)]))
    for recorder in recorders:
        recorder.note_call(Tag("barrier", 0, 0, (0,)), 1, 10 / 3, 11 / 3, None)
        recorder.finish(None)
    spans = [(s.start, s.end) for s in merged(tmp_path)[1] if s.name == "barrier()"]
    assert spans == spans[:1] * 20


@pytest.mark.parametrize("wire", Wire)
async def test_ranks_of_one_process_are_told_apart(traces, autojump_clock, wire):
    async def main(rank, stream):
        with contextlib.suppress(CollectiveErrorGroup):
            async with wrap_streams(rank, {1 - rank: stream}, settings=Settings(wire=wire)) as mesh:
                await one_late_barrier(mesh)

    async with trio.open_nursery() as nursery:
        for rank, stream in enumerate(trio.testing.memory_stream_pair()):
            nursery.start_soon(main, rank, stream)
    report, _ = merged(traces)
    assert (report.problems, delays_by_rank(report)) == ([], {1: 1.0})


async def test_a_trace_that_cannot_be_written_is_logged_once_and_harms_nothing(traces, caplog):
    traces.write_text("a file, where a directory should be")
    assert await run_ranks(1, one_late_barrier) == [None]
    [message] = caplog.messages
    assert "TRIO_COLLECTIVE_TRACE" in message and repr(str(traces)) in message


async def test_calls_reach_the_file_while_the_mesh_runs(traces, autojump_clock):
    async def main(mesh):
        for _ in range(3):
            await trio.sleep(1)
            await mesh.world.barrier()
        return merged(traces)[0]

    [report] = await run_ranks(1, main)
    [problem] = report.problems
    assert report.calls == 3 and "after 3.000 s" in problem and "still runs" in problem


async def test_memory_does_not_grow_with_the_calls(tmp_path, mock_clock, monkeypatch):
    monkeypatch.setattr(delays, "_MOST_OPEN_CALLS", 50)
    monkeypatch.setattr(recording, "_MOST_TAGS", 50)
    monkeypatch.setattr(recording, "_MOST_HELD_CALLS", 50)

    def peak(count):
        directory, places = tmp_path / str(count), [("a", 1), ("b", 2)]
        tracemalloc.start()
        try:
            recording.Recorder(str(directory), 1, places)  # Killed before its first call.
            recorder = recording.Recorder(str(directory), 0, places)
            for call in range(1, count + 1):
                recorder.note_call(Tag("all_reduce", 0, 0, (0, 1), shape=(call,)), call, 0, 0, 1)
            recorder.finish(None)
            assert merge(directory, directory / "trace.json").calls == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Whatever was kept of each call would take more than 48 bytes.
    assert peak(4000) - peak(1000) < 3000 * 48
