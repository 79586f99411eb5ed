"""Where this process stands in its job: from arguments, or from its launcher's variables."""

import operator
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar

import attrs

from .._wire.limits import MAX_RANKS
from .address import MAX_PORT, Address, parse_address

RANK_VARIABLE = "TRIO_COLLECTIVE_RANK"
SIZE_VARIABLE = "TRIO_COLLECTIVE_SIZE"
RENDEZVOUS_VARIABLE = "TRIO_COLLECTIVE_RENDEZVOUS"
SECRET_VARIABLE = "TRIO_COLLECTIVE_SECRET"

# Slurm numbers its own steps from here up: the batch script, and the shell that salloc starts.
_SLURM_RESERVED_STEPS = 0xFFFFFFF0

# The only way to the environment, so that ranks in one process can each have their own.
environment: ContextVar[Mapping[str, str]] = ContextVar("environment", default=os.environ)


@attrs.frozen
class Placement:
    """This rank's place, and where to meet. Only a lone rank may lack both addresses."""

    rank: int
    size: int
    rendezvous: Address | None
    # torch's key-value store, and whether torchrun's agent is already serving it.
    store: Address | None
    store_is_agents: bool
    # The same on all ranks of one job, restarted ones included; empty if there is no such thing.
    job: str
    secret: str | None = attrs.field(repr=False)


@attrs.frozen
class _Family:
    """The variables that one launcher sets."""

    launcher: str
    rank: str
    size: str
    job: tuple[str, ...] = ()


_TORCHRUN = _Family("torchrun", "RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID",))
# SLURM_NTASKS would not do: it is the allocation's, and a step may have fewer tasks.
_SLURM = _Family("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID",))

# Innermost first: torchrun is often started by mpiexec or srun, and mpiexec starts through srun.
_FAMILIES = (
    _Family("the environment", RANK_VARIABLE, SIZE_VARIABLE),
    _TORCHRUN,
    _Family(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _Family("mpiexec", "PMI_RANK", "PMI_SIZE"),
    _SLURM,
)


def read_variable(name: str) -> str | None:
    """A variable's value without the spaces around it. An empty one counts as unset."""
    return environment.get().get(name, "").strip() or None


def find_placement(rendezvous: str | None, rank: int | None, size: int | None) -> Placement:
    """Complete `join_mesh`'s arguments from the launcher. Errors name the argument or variable."""
    address = _find_rendezvous(rendezvous)
    rank, size, family = _find_rank_and_size(rank, size)
    store = _find_store() if address is None else None
    if address is None and store is None and size > 1:
        reason = "there is no" if family is None else f"{family.launcher} gives no"
        raise ValueError(
            f"{reason} address for the ranks to meet at: set {RENDEZVOUS_VARIABLE} on every rank "
            "to rank 0's host and a free port, as in node0:29400, or pass that to join_mesh"
        )
    agent_serves = (read_variable("TORCHELASTIC_USE_AGENT_STORE") or "").lower() == "true"
    return Placement(
        rank=rank,
        size=size,
        rendezvous=address,
        store=store,
        store_is_agents=store is not None and agent_serves,
        job="" if family is None else next(filter(None, map(read_variable, family.job)), ""),
        secret=read_variable(SECRET_VARIABLE),
    )


def _find_rendezvous(argument: str | None) -> Address | None:
    if argument is not None:
        return parse_address(argument, "rendezvous")
    text = read_variable(RENDEZVOUS_VARIABLE)
    return None if text is None else parse_address(text, RENDEZVOUS_VARIABLE)


def _find_store() -> Address | None:
    host = read_variable("MASTER_ADDR")
    if host is None or not _is_present(_TORCHRUN):
        return None
    port = _read_number("MASTER_PORT", needed_by="MASTER_ADDR is set")
    if not 1 <= port <= MAX_PORT:
        raise ValueError(f"MASTER_PORT is {port}, but must be from 1 to {MAX_PORT}")
    return Address(parse_address(host, "MASTER_ADDR", default_port=port).host, port)


def _find_rank_and_size(rank: int | None, size: int | None) -> tuple[int, int, _Family | None]:
    """The rank, the size, and the launcher if both came from it."""
    rank = None if rank is None else _as_int(rank, "rank")
    size = None if size is None else _as_int(size, "size")
    rank_name, size_name = "rank", "size"
    source = None
    if rank is None or size is None:
        family = next(filter(_is_present, _FAMILIES), None)
        if family is None:
            raise ValueError(_explain_no_launcher(rank, size))
        if rank is None and size is None:
            source = family
        if rank is None:
            rank_name = family.rank
            rank = _read_number(rank_name, needed_by=f"{family.size} is set")
        if size is None:
            size_name = family.size
            size = _read_number(size_name, needed_by=f"{family.rank} is set")
    if not 1 <= size <= MAX_RANKS:
        raise ValueError(f"{size_name} is {size}, but must be from 1 to {MAX_RANKS}")
    if not 0 <= rank < size:
        raise ValueError(
            f"{rank_name} is {rank}, but must be from 0 to {size - 1}, since {size_name} is {size}"
        )
    return rank, size, source


def _is_present(family: _Family) -> bool:
    if family is _SLURM:
        # A batch script has SLURM_PROCID too, but no other rank is coming to meet it.
        step = _parse_number(read_variable("SLURM_STEP_ID") or "") or 0
        return read_variable(family.size) is not None and step < _SLURM_RESERVED_STEPS
    return read_variable(family.rank) is not None or read_variable(family.size) is not None


def _explain_no_launcher(rank: int | None, size: int | None) -> str:
    unknown = " and ".join(name for name, n in [("rank", rank), ("size", size)] if n is None)
    if read_variable("SLURM_JOB_ID") or read_variable(_SLURM.rank):
        start = f"this is a Slurm job, but {_SLURM.size} names no step: start the program with srun"
    else:
        start = (
            "no launcher started it: use `trio-collective run -n 4 python program.py`, "
            "torchrun, mpiexec or srun"
        )
    return (
        f"cannot tell this process's {unknown}, because {start}; or set {RANK_VARIABLE}, "
        f"{SIZE_VARIABLE} and {RENDEZVOUS_VARIABLE}; or pass rank= and size= to join_mesh"
    )


def _as_int(value: int, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def _parse_number(text: str) -> int | None:
    # Stricter than int(), which takes "1_0" and the digits of any script.
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,20}", text) else None


def _read_number(name: str, *, needed_by: str) -> int:
    text = read_variable(name)
    if text is None:
        raise ValueError(f"{needed_by} but {name} is not: set both, or neither")
    number = _parse_number(text)
    if number is None:
        raise ValueError(f"{name} is {text!r}, but must be a whole number")
    return number
