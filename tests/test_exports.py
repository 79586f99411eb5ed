import pytest

import trio_collective
import trio_collective.testing

PUBLIC = {
    trio_collective: """
        Listener open_mesh join_mesh wrap_streams Settings Wire TLS placement Placement
        Mesh Group Reduce Codec Pickle Mailbox Message Tag
        CollectiveErrorGroup CollectiveError causes InvalidGroup
        PeerClosed PeerFailed PeerLost Desync LengthMismatch Deadlock Abandoned DecodeError
        ConnectTimeout HandshakeError TransportError
        join_team Team Generation NoQuorum open_replica Replica ResultLost
        MeshStatistics LaneStatistics PeerStatistics WaitStatistics
    """,
    trio_collective.testing: "run_ranks FakeNetwork open_cluster Cluster Outcome simulated",
}


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_public_names_are_exactly_these(module):
    names = sorted(PUBLIC[module].split())
    assert sorted(module.__all__) == names
    subpackages = {"testing", "blocking", "asyncio", "torch"}
    assert sorted(n for n in vars(module) if n[0] != "_" and n not in subpackages) == names
