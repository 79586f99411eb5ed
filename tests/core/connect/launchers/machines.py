"""Hosts that have the programs which `install` unpacked."""

import contextlib
import tempfile
from pathlib import Path

import attrs
import pytest

from .... import namespaces

INSTALLED = Path(__file__).parents[4] / ".launchers"

# `ip netns exec` gives each command its own mounts, so nothing else sees this one.
_OVERLAY = 'mount -t overlay -o "lowerdir=$0:/usr" overlay /usr && exec "$@"'
# Daemons detach their children. In a namespace of process ids, those still end with the command.
_OWN_PROCESSES = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


@attrs.frozen
class Machine:
    host: namespaces.Host
    # Launchers name their temporary files by process id, and every machine has the same ids.
    temporary: Path

    @property
    def name(self):
        return self.host.name

    def command(self, *command):
        """``command``, to be run on this machine. Whatever it starts ends with it."""
        overlay = ("sh", "-c", _OVERLAY, str(INSTALLED / "debian/usr"))
        variables = ("env", f"TMPDIR={self.temporary}")
        return self.host.command(*_OWN_PROCESSES, *overlay, *variables, *map(str, command))


@contextlib.contextmanager
def open_machines(count):
    if not (INSTALLED / "debian").is_dir():
        pytest.skip("the launchers are missing: run tests/core/connect/launchers/install")
    # Not under pytest's folder, whose path leaves too little room for a Unix socket's name.
    with namespaces.open_hosts(count) as hosts, tempfile.TemporaryDirectory() as folder:
        yield [Machine(host, Path(tempfile.mkdtemp(dir=folder))) for host in hosts]
