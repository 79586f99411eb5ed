"""The fuzz targets pass on their seeds, and on all that has ever broken them."""

import random

import pytest

from trio_collective._core.engine.inquiry import Inquirer

from .. import spec
from .mutation import mutate_lines
from .seeds import FOUND, SEEDS
from .targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_findings(name):
    found = [path.read_bytes() for path in sorted(FOUND.glob(f"{name}-*"))]
    for data in [b"", *SEEDS[name], *found]:
        TARGETS[name](data)


@pytest.mark.parametrize("name", ["hello", "rendezvous", "control"])
def test_mutated_seeds(name):
    rng = random.Random(0)
    mutated = list(filter(None, (mutate_lines(seed, rng) for seed in SEEDS[name] * 2)))
    assert len(set(mutated) - set(SEEDS[name])) > len(SEEDS[name])
    for data in mutated:
        TARGETS[name](data)


def test_the_control_target_reaches_the_handlers_and_sees_their_bugs(monkeypatch):
    monkeypatch.setattr(Inquirer, "on_inquiry", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        TARGETS["control"](
            b"\1" + spec.to_json(spec.record("Inquiry", route="", group=0, serial=1))
        )
