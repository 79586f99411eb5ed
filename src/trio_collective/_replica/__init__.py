"""A replica: a team that keeps an ordered log of commands on disk. Start with `rounds`."""

from .log import recover_directory
from .opening import open_replica
from .replica import Replica
from .requests import ResultLost

__all__ = ["Replica", "ResultLost", "open_replica", "recover_directory"]
