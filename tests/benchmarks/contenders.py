"""Starts each contender's ranks on loopback, one process a rank, and returns rank 0's figures."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..core.wire.crate.peer import find_peer
from .works import PACED, TCP

ROOT = Path(__file__).parents[2]
_DEADLINE = 600


def our_launcher(ranks):
    return [sys.executable, "-m", "trio_collective", "run", "-n", str(ranks)]


def run_module(launcher, module, *arguments, environment=None):
    """Run a module of this package on every rank; return the JSON that it leaves in a file."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [*launcher, sys.executable, "-m", f"{__package__}.{module}", *arguments, result]
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | (environment or {}),
            capture_output=True,
            text=True,
            timeout=_DEADLINE,
        )
        if done.returncode:
            raise RuntimeError(f"{module} {arguments} failed:\n{done.stdout}{done.stderr}")
        return json.loads(result.read_text())


class Ours:
    name = program = "ours"
    max_ranks = 32
    slowness = 1
    environment = None

    def missing(self):
        return None

    def supports(self, work):
        return work.ranks <= self.max_ranks

    def launcher(self, ranks):
        return our_launcher(ranks)

    def measure(self, works):
        jobs = json.dumps([(work.call, work.size, work.calls(self.slowness)) for work in works])
        launcher = self.launcher(works[0].ranks)
        environment = dict(self.environment or {})
        if works[0].setting == TCP:
            environment["TRIO_COLLECTIVE_SHARED_MEMORY"] = "0"
        return run_module(launcher, "rank", self.program, jobs, environment=environment)


class Baseline(Ours):
    """Another version of this library, such as the last release."""

    name = "baseline"

    def __init__(self, source):
        self.environment = {"PYTHONPATH": str(source.resolve())}


class Rival(Ours):
    def supports(self, work):
        return super().supports(work) and work.call not in (*PACED, "mail") and not work.setting


class Gloo(Rival):
    name = program = "gloo"
    max_ranks = 8
    slowness = 20

    def __init__(self):
        self.environment = {"GLOO_SOCKET_IFNAME": "lo"}

    def missing(self):
        return None if importlib.util.find_spec("torch") else "torch is not installed"


class Mpi(Rival):
    name, program = "mpi-shm", "mpi4py"
    max_ranks = 4  # it spins, and more ranks than that on two cores measure only the scheduler

    def __init__(self):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._mpiexec = shutil.which("mpiexec", path=path)
        self.environment = {"FI_TCP_IFACE": "lo"}

    def missing(self):
        found = self._mpiexec and importlib.util.find_spec("mpi4py")
        return None if found else "mpi4py and mpich are not installed"

    def launcher(self, ranks):
        local = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
        return [self._mpiexec, *local, "-n", str(ranks)]


class MpiOnTcp(Mpi):
    name = "mpi-tcp"

    def __init__(self):
        super().__init__()
        self.environment |= {
            "MPIR_CVAR_NOLOCAL": "1",
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "FI_PROVIDER": "tcp",
        }


@functools.cache
def _build_paced(folder):
    """Against the crate's library, which its build leaves beside the peer."""
    program, crate = Path(folder.name, "paced"), find_peer().parent
    options = ["--edition", "2021", "-O", "-L", crate, "--extern", "ts_collective", "-o", program]
    subprocess.run(["rustc", *options, Path(__file__).with_name("paced.rs")], check=True)
    return program


class Reference:
    name = "reference"

    def missing(self):
        return None if find_peer() else "the Rust reference is not there to be built"

    def supports(self, work):
        return work.call in ("all_reduce", "all_gather", *PACED)

    @functools.cached_property
    def _folder(self):
        return tempfile.TemporaryDirectory()

    def measure(self, works):
        results = {}
        if plain := [work for work in works if work.call not in PACED]:
            results |= zip(plain, self._drive(find_peer(), plain), strict=True)
        if paced := [work for work in works if work.call in PACED]:
            results |= zip(paced, self._drive(_build_paced(self._folder), paced), strict=True)
        return [results[work] for work in works]

    def _drive(self, program, works):
        ranks = range(works[0].ranks)
        with contextlib.ExitStack() as stack:
            peers = []
            for rank in ranks:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                peer = stack.enter_context(subprocess.Popen([program, str(rank)], **pipes))
                stack.callback(peer.kill)
                peers.append(peer)

            def ask(line):
                for peer in peers:
                    print(line, file=peer.stdin, flush=True)
                return [peer.stdout.readline().strip() for peer in peers]

            ask(" ".join(peer.stdout.readline().strip() for peer in peers))
            results = []
            for work in works:
                members, calls, cpu = ",".join(map(str, ranks)), work.calls(), _cpu(peers[0].pid)
                micros = float(ask(f"time 0 {members} {work.call} {work.size} {calls}")[0])
                cpu = (_cpu(peers[0].pid) - cpu) / (calls + calls // 10 + 1)
                cpu = None if work.call in PACED else cpu
                results.append({"mean": micros / 1e6, "p99": None, "cpu": cpu})
            return results


def _cpu(pid):
    """Seconds for which a process's threads have run."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


CONTENDERS = [Ours(), Reference(), Gloo(), MpiOnTcp(), Mpi()]
