"""The step of a Slurm job in which `srun` started this process."""

import re
from pathlib import Path
from typing import Final

import attrs

from .address import Address, parse_address
from .variables import RENDEZVOUS_VARIABLE, need_number, read_number, read_variable

RANK: Final = "SLURM_PROCID"
#: SLURM_NTASKS would not do: it is the allocation's, and a step may have fewer tasks.
SIZE: Final = "SLURM_STEP_NUM_TASKS"

# Slurm's own steps, such as the shell of salloc, have ids above these, or below 0 if signed.
_USERS_STEPS: Final = range(0xFFFFFFF0)
# Below the ports that the kernel, torchrun and Kubernetes hand out. Their count is a prime.
_PORTS: Final = range(15000, 15000 + 12289)
# That count over the golden ratio, which keeps the steps of neighbouring jobs furthest apart.
_JOB_STRIDE: Final = 7595


@attrs.frozen
class Step:
    job: int
    number: int
    rank: int | None
    size: int

    def __str__(self) -> str:
        return f"{self.job}.{self.number}"

    def rendezvous(self) -> Address | None:
        """The step's first node, at a port that no other step of the job is given."""
        nodes = read_variable("SLURM_STEP_NODELIST")
        if nodes is None:
            return None
        # "rack[3-4]n[07,12],login" begins with rack3n07.
        first = re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).partition(",")[0]
        # Heterogeneous steps, and `--distribution=arbitrary`, may put it anywhere.
        if self.rank == 0 and (own := read_variable("SLURMD_NODENAME")) not in (None, first):
            raise ValueError(
                f"rank 0 is on {own}, but the others look for it on the step's first node, "
                f"{first}: set {RENDEZVOUS_VARIABLE} on every rank to {own} and a free port"
            )
        port = _PORTS[(self.job * _JOB_STRIDE + self.number) % len(_PORTS)]
        return parse_address(first, "the first node in SLURM_STEP_NODELIST", default_port=port)


def find_step() -> Step | None:
    """None outside Slurm, and in a batch script or shell, which no other rank comes to meet."""
    if read_variable(SIZE) is None or in_batch_script():
        return None
    number = read_number("SLURM_STEP_ID") or 0
    if number not in _USERS_STEPS:
        return None
    job = read_number("SLURM_JOB_ID") or 0
    return Step(job, number, read_number(RANK), need_number(SIZE, because_of=RANK))


def in_batch_script() -> bool:
    """Whether `sbatch` started this task.

    The variables cannot tell: a script that is submitted from inside a step inherits all of that
    step's. But the task's parent is a daemon whose title names the step.
    """
    try:
        status = Path(f"/proc/{read_number('SLURM_TASK_PID')}/stat").read_bytes()
        parent = int(status.rpartition(b")")[2].split()[1])
        return b".batch]" in Path(f"/proc/{parent}/cmdline").read_bytes()
    except OSError:
        return False
