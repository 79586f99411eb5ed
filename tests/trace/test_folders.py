"""Folders as people collect them from their hosts, and as earlier releases wrote them."""

import shutil
from pathlib import Path

import pytest

from trio_collective._trace.reading import find_recordings
from trio_collective.testing import simulated

from . import stored
from .support import delays_by_rank, merged

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def folder(traces):
    simulated([0])(stored.main)
    return traces


def check_is_the_stored_run(folder):
    report, slices = merged(folder)
    on_lanes = [s for s in slices if "lane" in s.track]
    assert (len(on_lanes), report.problems) == (19, [])
    assert delays_by_rank(report) == {1: 8.0, 2: 1.0, 0: 0.5}
    [plan] = [s for s in slices if (s.rank, s.name) == ("rank 0", "broadcast_object(root=1)")]
    assert (plan.start, plan.end, plan.details["label"]) == (3_000_000, 4_000_000, "plan")


@pytest.mark.parametrize("release", sorted(path.name for path in SAMPLES.iterdir()))
def test_the_files_of_a_release_still_merge(tmp_path, release):
    check_is_the_stored_run(shutil.copytree(SAMPLES / release, tmp_path / release))


def test_a_released_file_tells_a_call_with_a_root_from_one_without():
    calls = [call for found in find_recordings(SAMPLES / "0.2.0", []) for call in found.calls()]
    assert {call.definition.kind for call in calls if call.is_meeting} == {"all_reduce", "barrier"}


@pytest.mark.parametrize(
    "name", ["{} (1).jsonl", "{} copy.jsonl", "Copy of {}.jsonl", "a/{}.jsonl"]
)
def test_a_copied_file_counts_once(folder, name):
    (folder / "a").mkdir()
    for path in list(folder.glob("*.jsonl")):
        shutil.copy(path, folder / name.format(path.stem))
    check_is_the_stored_run(folder)


@pytest.mark.parametrize("name", ["rank.jsonl", "rankz.jsonl"], ids=["first", "last"])
def test_a_copy_from_while_the_job_ran_gives_way_to_the_whole_file(folder, name):
    path = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    (folder / name).write_bytes(path.read_bytes()[:400])
    check_is_the_stored_run(folder)


def test_subfolders_and_renamed_files_are_merged(folder):
    for host, path in enumerate(list(folder.iterdir())):
        (below := folder / f"node{host}" / "traces").mkdir(parents=True)
        path.rename(below / f"node{host}.JSONL")
    check_is_the_stored_run(folder)


def test_other_files_in_the_folder_are_passed_over(folder):
    (folder / "metrics.jsonl").write_text('{"version": 7, "loss": 0.5}\n')
    (folder / "._rank0-1.jsonl").write_bytes(b"\0\5\x16\7 as macOS adds to an archive")
    check_is_the_stored_run(folder)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda data: data.replace(b"\n", b"\r\n"), id="CRLF"),
        pytest.param(lambda data: b"\xef\xbb\xbf" + data, id="BOM"),
        pytest.param(lambda data: data.rstrip(), id="no last newline"),
        pytest.param(lambda data: b"\n" + data.replace(b"\n", b"\n \n"), id="blank lines"),
    ],
)
def test_a_file_that_an_editor_has_saved_reads_the_same(folder, change):
    for path in folder.iterdir():
        path.write_bytes(change(path.read_bytes()))
    check_is_the_stored_run(folder)
