"""What is measured, and the ratios that are aimed at."""

from typing import NamedTuple

KIB, MIB = 2**10, 2**20


#: Seconds that rank 0 and the others compute before each round, and the calls in a round.
PACED = {"after_work": (0.001, 0.001, 1), "after_wait": (0.005, 0, 2)}
_NAMES = {
    "all_reduce": "`all_reduce([1])`",
    "after_work": "`all_reduce([1])`, after 1 ms of work",
    "after_wait": "Two such calls, to a peer that has waited 5 ms",
    "all_gather_object": "`all_gather_object`, 0.7 kB",
    "mail": "A mailbox's round trip",
}
BUSY, TCP = "every core busy", "TCP only"


class Work(NamedTuple):
    call: str
    size: int
    ranks: int
    setting: str = ""

    def __str__(self):
        name = _NAMES.get(self.call, f"`{self.call}`, {spell_size(self.size)}")
        if self.call == "all_reduce_array":
            name = f"`all_reduce`, {spell_size(self.size)} of float32"
        return f"{name}, {self.setting}" if self.setting else name

    def calls(self, slowness=1):
        """Enough for about a quarter of a second."""
        if self.call in PACED:
            return int(0.25 / PACED[self.call][0])
        seconds = (self.ranks - 1) * self.ranks * (12e-6 * slowness + self.size / 3e9)
        return max(12, int(0.25 / seconds) // (2 if self.setting == BUSY else 1))


def spell_size(size):
    if size >= MIB:
        return f"{size // MIB} MiB"
    return f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def request(rank):
    """An object of about 0.7 kB pickled, such as a scheduler sends."""
    return {
        "rank": rank,
        "requests": [
            {"id": f"request-{n:04}", "tokens": list(range(300, 330)), "temperature": 0.7}
            for n in range(5)
        ],
    }


#: The rows beside the Rust crate, whose calls take a list of ints. Each has the most that our
#: time over theirs should be.
BESIDE_THE_CRATE = {
    Work("all_reduce", 8, 2): {"reference": 0.75},
    Work("all_reduce", 8, 4): {"reference": 0.75},
    Work("all_reduce", 8, 8): {"reference": 0.63},
    Work("all_reduce", 8, 32): {"reference": 0.29},
    Work("all_reduce", 8, 2, TCP): {"reference": 1.2},
    Work("all_reduce", 8, 2, BUSY): {"reference": 1.5},
    Work("all_reduce", 8, 4, BUSY): {"reference": 1.5},
    Work("all_gather", MIB, 2): {"reference": 0.7},
    Work("all_gather", MIB, 4): {"reference": 0.7},
    Work("all_gather", MIB, 8): {"reference": 0.7},
    Work("all_gather", 16 * MIB, 2): {"reference": 0.6},
    Work("all_gather", 16 * MIB, 4): {"reference": 0.9},
}
#: Further rows, beside the crate, gloo and MPI.
BESIDE_ALL = {
    Work("all_reduce", 8, 2): {"gloo": 0.2},
    Work("all_reduce", 8, 8, TCP): {"reference": 1.0},
    Work("all_gather", 700, 8, TCP): {},
    Work("all_gather", 16 * MIB, 2, TCP): {"reference": 0.9},
    Work("after_work", 8, 2): {"reference": 1.5},
    Work("after_wait", 8, 2): {"reference": 3.0},
    Work("all_gather_object", 700, 2): {"gloo": 0.05, "mpi-tcp": 1.2},
    Work("all_reduce_array", 16 * MIB, 2): {"gloo": 0.7},
    Work("all_reduce_array", 16 * MIB, 4): {"gloo": 1.2},
    Work("mail", 8, 2): {},
}
TARGETS = {
    work: BESIDE_THE_CRATE.get(work, {}) | BESIDE_ALL.get(work, {})
    for work in BESIDE_THE_CRATE | BESIDE_ALL
}
BY_SIZE = [Work("all_gather", size, 2) for size in (8, KIB, 16 * KIB, 128 * KIB, MIB, 16 * MIB)]
BY_RANKS = [Work("all_reduce", 8, ranks) for ranks in (2, 4, 8, 16, 32)]
