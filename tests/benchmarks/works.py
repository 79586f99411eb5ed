"""What is measured, and the ratios that are aimed at."""

from typing import NamedTuple

KIB, MIB = 2**10, 2**20


class Work(NamedTuple):
    call: str
    size: int
    ranks: int

    def __str__(self):
        if self.call == "all_reduce":
            return "`all_reduce`, one int"
        if self.call == "all_gather_object":
            return "`all_gather_object`, 0.7 kB"
        if self.call == "all_reduce_array":
            return f"`all_reduce`, {spell_size(self.size)} of float32"
        return f"`{self.call}`, {spell_size(self.size)}"

    def calls(self, slowness=1):
        """Enough for about half a second."""
        seconds = (self.ranks - 1) * self.ranks * (12e-6 * slowness + self.size / 3e9)
        return max(12, int(0.5 / seconds))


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


#: Our time over each peer's must be at most this.
TARGETS = {
    Work("all_reduce", 8, 2): {"reference": 0.75, "gloo": 0.2},
    Work("all_reduce", 8, 4): {"reference": 1.0},
    Work("all_reduce", 8, 8): {"reference": 1.0},
    Work("all_reduce", 8, 32): {"reference": 0.5},
    Work("all_gather_object", 700, 2): {"gloo": 0.05, "mpi4py": 2.0},
    Work("all_gather", 16 * MIB, 2): {"reference": 1.0},
    Work("all_gather", 16 * MIB, 4): {"reference": 1.0},
    Work("all_reduce_array", 16 * MIB, 2): {"gloo": 1.0},
    Work("all_reduce_array", 16 * MIB, 4): {"gloo": 1.0},
}
BY_SIZE = [Work("all_gather", size, 2) for size in (8, KIB, 16 * KIB, 128 * KIB, MIB, 16 * MIB)]
BY_RANKS = [Work("all_reduce", 8, ranks) for ranks in (2, 4, 8, 16, 32)]
