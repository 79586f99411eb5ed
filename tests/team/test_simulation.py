"""The promises hold in each simulator, and the oracle notices when a safeguard is taken away."""

from collections import Counter

import pytest

from . import model, stack, walk
from .safeguards import SAFEGUARDS, first_seed_that_fails_without
from .story import FLAWS, STAGES


def test_the_safety_rules_hold_under_any_leader():
    seen = sum(map(walk.run_seed, range(400)), Counter())
    assert seen["generations"] > 1000 and seen["recoveries"] > 50


@pytest.mark.parametrize(
    "seeds", [range(250), pytest.param(range(250, 1500), marks=pytest.mark.long)], ids=str
)
def test_the_agreement_keeps_every_promise(seeds):
    seen = sum(map(model.run_seed, seeds), Counter())
    faults = ["one-way cuts", "long outages", "restarts at once", "recoveries", "fail", "wipe"]
    faults += [f"aimed at one that {stage}" for stage in STAGES]
    faults += [f"a newcomer that {flaw}" for flaw in FLAWS]
    assert [fault for fault in faults if not seen[fault]] == []


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))]
)
def test_real_members_keep_every_promise(seed):
    assert stack.run_seed(seed)["request_stop"] == 1


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_the_oracle_fails_without(safeguard):
    assert first_seed_that_fails_without(safeguard, 10_000) is not None
