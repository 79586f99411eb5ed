"""Where this process stands in its job, and where the job meets: by arguments, or its launcher."""

import importlib.util
from typing import Final

import attrs

from ..._checks import as_int
from ..wire.limits import MAX_RANKS
from . import slurm
from .address import MAX_PORT, Address, parse_address
from .variables import (
    NOTES_VARIABLE,
    RANK_VARIABLE,
    RENDEZVOUS_VARIABLE,
    SIZE_VARIABLE,
    need_number,
    read_number,
    read_variable,
)


@attrs.frozen
class Placement:
    """This process's place in its job, as `placement` returns it.

    Attributes:
        rank: This process's rank, from 0.
        size: The number of ranks.
    """

    rank: int
    size: int


def placement() -> Placement:
    """Return the rank and size that `join_mesh` would take from the launcher.

    This connects to nothing, so a program can use it early, to choose a GPU or a log file.

    Raises:
        ValueError: If no launcher started this process, or its variables are wrong.
    """
    return _find_placement(None, None)[0]


@attrs.frozen
class Launch:
    """What `join_mesh` needs to know. Ranks meet at `rendezvous`, or else through a store."""

    rank: int
    size: int
    #: The launcher that gave the rank or the size, if any did.
    launcher: str | None
    #: The same on all ranks of one job, restarted ones included; empty if there is no such thing.
    job: str = ""
    rendezvous: Address | None = None
    #: Where torch's own store is, by MASTER_ADDR and MASTER_PORT.
    master: Address | None = None
    #: Whether torchrun's agent serves that store. If not, it may be up to rank 0.
    agent_serves: bool = False
    #: Whether a store at localhost may yet have ranks on other machines, which know it by name.
    may_span_hosts: bool = False


@attrs.frozen
class _Launcher:
    """A launcher's name, and the variables that it sets."""

    name: str
    rank: str
    size: str
    job: tuple[str, ...] = ()

    def is_present(self) -> bool:
        return read_variable(self.rank) is not None or read_variable(self.size) is not None


_OURS: Final = _Launcher("the environment", RANK_VARIABLE, SIZE_VARIABLE)
_RUN: Final = _Launcher("trio-collective run", RANK_VARIABLE, SIZE_VARIABLE)
_TORCHRUN: Final = _Launcher("torchrun", "RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID",))
_OPEN_MPI: Final = _Launcher(
    "Open MPI",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_MPIEXEC: Final = _Launcher("mpiexec", "PMI_RANK", "PMI_SIZE")
_SLURM: Final = _Launcher("Slurm", slurm.RANK, slurm.SIZE)


def find_launch(
    rendezvous: str | None,
    rank: int | None,
    size: int | None,
    *,
    has_store: bool = False,
    authenticated: bool = True,
) -> Launch:
    """Complete `join_mesh`'s arguments from the launcher. Errors name the argument or variable."""
    if has_store and rendezvous is not None:
        raise ValueError("join_mesh takes a rendezvous or a store, not both")
    address = None if has_store else _find_rendezvous(rendezvous)
    place, launcher = _find_placement(rank, size)
    # A mesh that numbers its ranks in its own way may well have ranks of several jobs.
    job = _find_job(launcher, place) if launcher and rank is None and size is None else ""
    launch = Launch(place.rank, place.size, launcher.name if launcher else None, job, address)
    if address is not None or place.size == 1:
        return launch
    launch = attrs.evolve(launch, may_span_hosts=_may_span_hosts(unknown=authenticated))
    return launch if has_store else _with_meeting_place(launch, launcher, _step_of(place))


def _with_meeting_place(
    launch: Launch, launcher: _Launcher | None, step: slurm.Step | None
) -> Launch:
    master = _find_master()
    if master is None and step is not None and (address := step.rendezvous()):
        return attrs.evolve(launch, rendezvous=address, job=launch.job or str(step))
    if master is None:
        reason = "there is no" if launcher is None else f"{launcher.name} gives no"
        raise ValueError(
            f"{reason} address for the ranks to meet at: set {RENDEZVOUS_VARIABLE} on every rank "
            "to rank 0's host and a free port, as in node0:29400, or pass that to join_mesh"
        )
    agent_serves = (read_variable("TORCHELASTIC_USE_AGENT_STORE") or "").lower() == "true"
    if not agent_serves and importlib.util.find_spec("torch") is None:
        # Without torch nothing serves a store at that port, so it is free for the rendezvous.
        return attrs.evolve(launch, rendezvous=master)
    return attrs.evolve(launch, master=master, agent_serves=agent_serves)


def _find_rendezvous(argument: str | None) -> Address | None:
    if argument is not None:
        return parse_address(argument, "rendezvous")
    text = read_variable(RENDEZVOUS_VARIABLE)
    return None if text is None else parse_address(text, RENDEZVOUS_VARIABLE)


def _find_master() -> Address | None:
    host = read_variable("MASTER_ADDR")
    if host is None:
        return None
    port = need_number("MASTER_PORT", because_of="MASTER_ADDR")
    if not 1 <= port <= MAX_PORT:
        raise ValueError(f"MASTER_PORT is {port}, but must be from 1 to {MAX_PORT}")
    return Address(parse_address(host, "MASTER_ADDR", default_port=port).host, port)


def _may_span_hosts(*, unknown: bool) -> bool:
    """Only some launchers say. A wrong yes opens a port, which is harmless behind a secret."""
    local, world = read_number("LOCAL_WORLD_SIZE"), read_number(_TORCHRUN.size)
    return unknown if local is None or world is None else local < world


def _find_job(launcher: _Launcher, place: Placement) -> str:
    own = next(filter(None, map(read_variable, launcher.job)), "")
    return own or str(_step_of(place) or "")


def _step_of(place: Placement) -> slurm.Step | None:
    """The Slurm step whose tasks are the mesh's ranks, whichever variables say so."""
    step = slurm.find_step()
    return step if step and (step.rank, step.size) == (place.rank, place.size) else None


def _find_launcher() -> _Launcher | None:
    """Find the innermost launcher: srun may have started mpiexec, and either of them torchrun."""
    if _OURS.is_present():
        return _RUN if read_variable(NOTES_VARIABLE) else _OURS
    step = slurm.find_step()
    for launcher in (_TORCHRUN, _OPEN_MPI, _MPIEXEC):
        if launcher.is_present() and not _only_echoes_slurm(launcher, step):
            return launcher
    return None if step is None else _SLURM


def _only_echoes_slurm(launcher: _Launcher, step: slurm.Step | None) -> bool:
    # `srun --mpi=pmi2` sets mpiexec's variables, and a script submitted from there inherits them.
    if launcher is _MPIEXEC and read_variable("SLURM_STEP_ID") and read_variable("PMI_JOBID"):
        inherited = step is None and slurm.in_batch_script()
        return inherited or (step is not None and read_number(launcher.size) == step.size)
    # A batch script can export WORLD_SIZE for its tasks, but not a RANK for each.
    return (
        launcher is _TORCHRUN
        and step is not None
        and read_variable(launcher.rank) is None
        and read_number(launcher.size) == step.size
    )


def _find_placement(rank: int | None, size: int | None) -> tuple[Placement, _Launcher | None]:
    rank = None if rank is None else as_int(rank, "rank")
    size = None if size is None else as_int(size, "size")
    rank_name, size_name = "rank", "size"
    launcher = None
    if rank is None or size is None:
        launcher = _find_launcher()
        if launcher is None:
            raise ValueError(_explain_no_launcher(rank, size))
        if rank is None:
            rank, rank_name = need_number(launcher.rank, because_of=launcher.size), launcher.rank
        if size is None:
            size, size_name = need_number(launcher.size, because_of=launcher.rank), launcher.size
    if not 1 <= size <= MAX_RANKS:
        raise ValueError(f"{size_name} is {size}, but must be from 1 to {MAX_RANKS}")
    if not 0 <= rank < size:
        raise ValueError(
            f"{rank_name} is {rank}, but must be from 0 to {size - 1}, since {size_name} is {size}"
        )
    return Placement(rank, size), launcher


def _explain_no_launcher(rank: int | None, size: int | None) -> str:
    unknown = " and ".join(name for name, n in [("rank", rank), ("size", size)] if n is None)
    if read_variable("SLURM_JOB_ID") or read_variable(slurm.RANK):
        start = "this is a Slurm job, but no step of it: start the program with srun"
    else:
        start = (
            "no launcher started it: use `trio-collective run -n 4 python program.py`, "
            "torchrun, mpiexec or srun"
        )
    return (
        f"cannot tell this process's {unknown}, because {start}; or set {RANK_VARIABLE}, "
        f"{SIZE_VARIABLE} and {RENDEZVOUS_VARIABLE}; or pass rank= and size= to join_mesh"
    )
