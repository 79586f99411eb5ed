"""What a rank may use of its host's processors, and whether its neighbours compete for that."""

import os
import sys
from unittest import mock

import pytest
import trio
import trio.testing

from trio_collective._core.links import processors
from trio_collective._core.links.linker import Linker
from trio_collective._core.wire.hello import Hello
from trio_collective._core.wire.process import ProcessInfo


def on(cores, quota=0):
    return ProcessInfo(cores=f"{sum(1 << core for core in cores):x}", quota=quota)


@pytest.mark.parametrize(
    ("own", "others", "rivals"),
    [
        pytest.param({0, 1}, [], 0, id="alone"),
        pytest.param({0, 1}, [{0, 1}], 0, id="a core for each"),
        pytest.param({0, 1}, [{0, 1}] * 2, 1, id="one rank too many"),
        pytest.param({0, 1}, [{0, 1}] * 7, 3, id="four to a core"),
        pytest.param({0}, [{core} for core in range(1, 8)], 0, id="pinned apart"),
        pytest.param({0}, [{0}, {1}, {1}], 1, id="pinned in pairs"),
        pytest.param({0}, [{0, 1, 2, 3}] * 3, 0, id="pinned among roamers"),
        pytest.param({0}, [set()], 1, id="its cores are unknown"),
    ],
)
def test_only_ranks_that_may_use_this_ones_cores_are_rivals(own, others, rivals):
    assert processors.count_rivals(on(own), [on(cores) for cores in others]) == rivals


@pytest.mark.parametrize(
    ("each", "shared"),
    [
        pytest.param([on(range(4))] * 4, False, id="a core for each"),
        pytest.param([on(range(4))] * 5, True, id="one rank too many"),
        pytest.param([on([core]) for core in range(200, 204)], False, id="pinned apart"),
        pytest.param([on(range(64), 4000)] * 4, False, id="a core's quota for each"),
        pytest.param([on(range(64), 3500)] * 4, True, id="a short quota"),
        pytest.param([on(range(64)), on(range(64), 500)], True, id="one rank's short quota"),
        pytest.param([ProcessInfo()] * 2, True, id="simulated"),
    ],
)
def test_every_member_finds_alike_whether_they_share_cores(each, shared):
    for rank, own in enumerate(each):
        linker = linker_of(rank, own, {r: ("a", p) for r, p in enumerate(each) if r != rank})
        assert linker.share_cores(range(len(each))) == shared


def test_ranks_of_two_hosts_share_no_cores():
    assert not linker_of(0, on([0]), {1: ("b", on([0]))}).share_cores([0, 1])


def linker_of(rank, own, others):
    size = len(others) + 1
    with mock.patch("trio_collective._core.links.linker.describe_this_process", lambda: own):
        linker = Linker(rank, size, "a", shared_memory=False, simulated=False)
    for other, (host, process) in others.items():
        hello = Hello(
            rank=other, size=size, attempt="", host=host, pid=1, window=1, max_payload=1,
            process=process,
        )  # fmt: skip
        linker.open(other, trio.testing.memory_stream_pair()[0], hello)
    return linker


V1 = "3:cpuset:/other\n2:cpu,cpuacct:/pod/box\n0::/\n"


@pytest.mark.parametrize(
    ("own", "files", "quotas"),
    [
        pytest.param("0::/\n", {"cpu.max": "150000 100000\n"}, [1500], id="in a container"),
        pytest.param("0::/\n", {"cpu.max": "max 100000\n"}, [], id="no limit"),
        pytest.param(
            "0::/pod/box\n",
            {"pod/box/cpu.max": "400000 100000\n", "pod/cpu.max": "50000 100000\n"},
            [4000, 500],
            id="the pod's limit is lower",
        ),
        pytest.param(
            V1,
            {"cpu/cpu.cfs_quota_us": "20000\n", "cpu/cpu.cfs_period_us": "10000\n"},
            [2000],
            id="version 1, which shows the host's path",
        ),
        pytest.param(
            V1,
            {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"},
            [],
            id="version 1, no limit",
        ),
        pytest.param(None, {}, [], id="no /proc"),
    ],
)
def test_a_quota_is_found_in_either_version_of_cgroups(tmp_path, monkeypatch, own, files, quotas):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(processors, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(processors, "_CGROUPS", tmp_path)
    assert list(processors._quotas()) == quotas


def test_off_linux_a_rank_may_use_every_core(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert processors.describe_this_process().cores == "3ff"
