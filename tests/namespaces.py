"""Several hosts on one machine: network namespaces on a switch that leads nowhere else.

A test module gets the fixture with ``hosts = namespaces.hosts``, or makes a network of another
size with `open_hosts`.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import attrs
import pytest

# `ip netns exec` mounts the files in a namespace's folder here over those in /etc.
ETC = Path("/etc/netns")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@attrs.frozen
class Host:
    name: str
    address: str
    namespace: str
    switch: str

    def command(self, *command):
        """``command``, to be run on this host. It keeps the process id that it is started with."""
        with_name = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        return ["ip", "netns", "exec", self.namespace, *with_name, *command]

    def write_hosts_file(self, addresses):
        """Replace this host's /etc/hosts with a mapping from name to address."""
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (ETC / self.namespace / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def connect_directly(self, other, interface, addresses):
        """Add a second network: a cable to `other`, whose two ends get these addresses."""
        far_end = ["peer", "name", interface, "netns", other.namespace]
        ip("-n", self.namespace, "link", "add", interface, "type", "veth", *far_end)
        for host, address in zip((self, other), addresses, strict=True):
            ip("-n", host.namespace, "address", "add", address, "dev", interface)
            ip("-n", host.namespace, "link", "set", interface, "up")

    def unplug(self):
        """Drop this host's packets at the switch. Its own interface stays up, unaware."""
        ip("-n", self.switch, "link", "set", self.name, "nomaster")

    def plug(self):
        ip("-n", self.switch, "link", "set", self.name, "master", "switch")


@contextlib.contextmanager
def open_hosts(count):
    """Make ``count`` hosts that know each other by name, and remove them afterwards."""
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    for program in ("ip", "unshare", "hostname"):
        if shutil.which(program) is None:
            pytest.skip(f"making network namespaces needs `{program}`")

    with contextlib.ExitStack() as cleanup:
        # The switch has a namespace too, so the machine's own network is never touched.
        switch = f"trio-collective-{secrets.token_hex(4)}"
        made = subprocess.run(["ip", "netns", "add", switch], capture_output=True, text=True)
        if made.returncode != 0:
            pytest.skip(f"cannot make a network namespace: {made.stderr.strip()}")
        cleanup.callback(ip, "netns", "delete", switch)
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        if not ETC.exists():
            cleanup.callback(_remove_if_empty, ETC)

        network = [
            Host(f"host{n}", f"192.0.2.{n + 1}", f"{switch}-{n}", switch) for n in range(count)
        ]
        for host in network:
            ip("netns", "add", host.namespace)
            cleanup.callback(ip, "netns", "delete", host.namespace)
            (ETC / host.namespace).mkdir(parents=True)
            cleanup.callback(shutil.rmtree, ETC / host.namespace)
            host.write_hosts_file({other.name: other.address for other in network})
            _wire_up(host)
        yield network


def _wire_up(host):
    far_end = ["peer", "name", "eth0", "netns", host.namespace]
    ip("-n", host.switch, "link", "add", host.name, "up", "type", "veth", *far_end)
    host.plug()
    ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
    ip("-n", host.namespace, "link", "set", "eth0", "up")
    ip("-n", host.namespace, "link", "set", "lo", "up")


def _remove_if_empty(folder):
    with contextlib.suppress(OSError):
        folder.rmdir()


@pytest.fixture
def hosts():
    with open_hosts(3) as network:
        yield network
