"""A real Slurm cluster: the controller on a login node, host0, and the nodes host1 and host2."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import attrs

from ....cli.support import complete, started
from .machines import Machine, open_machines

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n

# No cgroups, and more processors than the machine has.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1

# salloc starts its shell as a step on a node, as many sites have it.
LaunchParameters=use_interactive_step

NodeName=host[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@attrs.frozen
class Slurm:
    login: Machine
    folder: Path

    @property
    def variables(self):
        return {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, *command, **variables):
        """Run a command on the login node, to its end."""
        return complete(self.login.command(*command), self.variables | variables, cwd=self.folder)


@contextlib.contextmanager
def open_slurm(folder):
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    # The plugin for version 2 needs cgroups to start; this one, only to use them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "key").write_bytes(os.urandom(32))
    (folder / "key").chmod(0o600)

    with open_machines(3) as (login, *nodes), contextlib.ExitStack() as daemons:
        slurm = Slurm(login, folder)
        log = daemons.enter_context(open(folder / "daemons.log", "a"))

        def start(machine, *command):
            output = {"stdout": log, "stderr": subprocess.STDOUT}
            daemon = daemons.enter_context(
                started(machine.command(*command), slurm.variables, **output)
            )
            # Slurm would take seconds to save a state that nobody will read.
            daemons.callback(daemon.kill)

        def wait_until(is_ready):
            deadline = time.monotonic() + 60
            while not is_ready():
                assert time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.05)

        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        start(login, "munged", "--foreground", "--force", *options)
        wait_until((folder / "munge").exists)
        start(login, "slurmctld", "-D")
        for node in nodes:
            (folder / node.name).mkdir()
            start(node, "slurmd", "-D", "-N", node.name)
        wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%D %t").stdout == "2 idle\n")
        yield slurm
