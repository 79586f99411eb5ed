"""The process that libFuzzer takes over. Its arguments are a target, and then libFuzzer's."""

import random
import sys

import atheris

with atheris.instrument_imports(include=["trio_collective"]):
    from .mutation import mutate_lines
    from .targets import TARGETS


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    mutated = mutate_lines(data, rng) if rng.random() < 0.5 else None
    return atheris.Mutate(data, max_size) if mutated is None else mutated[:max_size]


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]], custom_mutator=mutate)
    atheris.Fuzz()
