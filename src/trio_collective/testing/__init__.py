"""Many ranks in one test: a fake network, crashes, partitions and seeds."""

from ._cluster import Cluster, Outcome, open_cluster
from ._network import FakeNetwork
from ._run_ranks import run_ranks
from ._simulated import simulated

__all__ = ["Cluster", "FakeNetwork", "Outcome", "open_cluster", "run_ranks", "simulated"]
