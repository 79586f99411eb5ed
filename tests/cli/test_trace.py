"""`run --trace`, and `trace`."""

import re

import trio

from trio_collective._cli import main
from trio_collective.testing import run_ranks, simulated

from ..trace.support import read_slices
from .support import CLI, complete, ranks


def test_run_writes_one_trace_even_if_a_rank_is_killed(tmp_path):
    source = """
        import trio
        from trio_collective import join_mesh

        async def main():
            os.chdir("/")
            async with join_mesh() as mesh:
                await mesh.world.barrier()
                if rank == 1:
                    await mesh.world.broadcast(None)
                    os.kill(os.getpid(), signal.SIGKILL)
                await mesh.world.broadcast(b"")
                await mesh.world.barrier()

        trio.run(main)
    """
    result = complete(ranks(2, source, "--trace", "out.json"), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (137, "")
    assert re.search(r"rank1-\w+-0\.jsonl ends after .* s: it is cut off", result.stderr)
    assert re.search(r"rank 1 \(.*\) kept the others waiting", result.stderr)
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]
    calls = {(s.rank, s.name) for s in read_slices(tmp_path / "out.json")}
    assert {("rank 0", "broadcast(root=0)"), ("rank 1", "barrier()")} <= calls


def test_run_refuses_a_file_that_it_cannot_write_before_it_starts(tmp_path):
    result = complete((*CLI, "run", "-n", "1", "--trace", tmp_path / "no/file", "echo", "ran"))
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot write the trace to" in result.stderr and "No such file" in result.stderr


def test_run_says_so_if_no_rank_entered_a_mesh(tmp_path):
    result = complete((*CLI, "run", "-n", "1", "--trace", "out.json", "true"), cwd=tmp_path)
    assert result.returncode == 0 and "no rank entered a mesh" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_trace_merges_a_directory(tmp_path, monkeypatch, capsys):
    async def late(mesh):
        await trio.sleep(mesh.rank)
        await mesh.world.barrier()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TRIO_COLLECTIVE_TRACE", "~/ranks/today")
    simulated([0])(run_ranks, 2, late)
    assert main(["trace", "ranks/today"]) == 0
    verdict, written = capsys.readouterr().out.splitlines()
    assert verdict == "rank 1 (rank1, pid 1001) kept the others waiting for 1.000 s"
    assert "to trace.json" in written and read_slices(tmp_path / "trace.json")
    assert main(["trace", "ranks/today", "--output=~/other.json"]) == 0
    assert read_slices(tmp_path / "other.json")


def test_trace_names_a_directory_that_is_missing_or_empty(tmp_path, capsys):
    assert main(["trace", str(tmp_path / "typo")]) == main(["trace", str(tmp_path)]) == 1
    missing, empty = capsys.readouterr().err.splitlines()
    assert missing.endswith("typo: No such file or directory")
    assert empty.endswith("no rank has recorded a mesh")
