"""Hosts that vanish without a word: network namespaces whose link is cut."""

import time

import pytest

from ....namespaces import ip, open_hosts
from .support import connected, finish, tcp_table, wait_until

PROBE_TIMER = 4
LIVENESS = 2
# The tests are not timed. This is far above `LIVENESS`, and below what the kernel would take.
DEADLINE = 5 * LIVENESS


@pytest.fixture
def hosts():
    with open_hosts(2) as network:
        yield network


def probes_a_full_window(rank):
    return any(row.timer == PROBE_TIMER for row in tcp_table(rank))


def cut_and_expect_lost(hosts, ranks):
    hosts[1].unplug()
    cut_at = time.monotonic()
    for number, rank in enumerate(ranks):
        report = rank.expect("failed")
        [cause] = report["causes"]
        assert (cause["type"], cause["rank"]) == ("PeerLost", 1 - number)
        assert f"({hosts[1 - number].name}, pid " in cause["text"]
        assert report["at"] - cut_at < DEADLINE


def test_a_host_vanishes_while_idle(hosts):
    with connected(2, hosts, liveness=LIVENESS) as ranks:
        cut_and_expect_lost(hosts, ranks)


def test_a_host_vanishes_in_the_middle_of_a_send(hosts):
    with connected(2, hosts, liveness=LIVENESS) as ranks:
        # Both keep data in flight, which silences keepalive.
        for rank in ranks:
            rank.tell("load")
        for rank in ranks:
            rank.expect("loaded")
        cut_and_expect_lost(hosts, ranks)


def test_a_host_vanishes_just_before_a_send(hosts):
    with connected(2, hosts, liveness=LIVENESS) as (sender, _):
        hosts[1].unplug()
        sender.tell("broadcast", 2**26)
        sender.expect("waiting")
        cut_and_expect_lost(hosts, [sender])


def test_a_host_vanishes_with_its_window_full(hosts):
    with connected(2, hosts, liveness=LIVENESS) as (sender, stopped):
        stopped.stop()
        sender.tell("broadcast", 2**26)
        sender.expect("waiting")
        wait_until(lambda: probes_a_full_window(sender))
        cut_and_expect_lost(hosts, [sender])


def test_a_cut_that_is_shorter_than_liveness_is_no_failure(hosts):
    with connected(2, hosts, liveness=30) as ranks:
        hosts[1].unplug()
        for rank in ranks:
            rank.tell("gather", 2**20)
            rank.expect("waiting")
        hosts[1].plug()
        for rank in ranks:
            assert rank.expect("gathered") == [2**20] * 2
        finish(ranks)


def test_a_path_that_drops_only_large_packets_fails_both_sides(hosts):
    with connected(2, hosts, liveness=LIVENESS) as (sender, receiver):
        ip("-n", hosts[1].switch, "link", "set", hosts[1].name, "mtu", "600")
        for host in hosts:
            ip("-n", host.namespace, "link", "set", "eth0", "gso_max_segs", "1")
        began = time.monotonic()
        for rank in (sender, receiver):
            rank.tell("broadcast", 2**22)
            rank.expect("waiting")
        for other, rank in ((1, sender), (0, receiver)):
            report = rank.expect("failed")
            assert [cause["rank"] for cause in report["causes"]] == [other]
            assert report["at"] - began < DEADLINE
