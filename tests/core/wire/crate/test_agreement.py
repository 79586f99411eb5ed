"""Python and Rust ranks get the same results. Higher ranks dial, so each layout sets who does."""

import pickle
import random

import attrs
import pytest

from .mixed import TS, Call, run_mixed

LAYOUTS = ["PR", "RP", "PRP", "RPR", "PRRP", "RPPR"]


async def assert_agreement(binary, layout, calls, settings=TS):
    async def in_python(mesh):
        return [await call.in_python(mesh) for call in calls if mesh.rank in call.ranks]

    async def in_rust(peer):
        return [await call.in_rust(peer) for call in calls if peer.rank in call.ranks]

    outcomes = await run_mixed(binary, layout, in_python, in_rust, settings)
    for rank, results in enumerate(outcomes):
        if isinstance(results, Exception):
            raise results
        own = [call for call in calls if rank in call.ranks]
        wrong = [call for call, got in zip(own, results, strict=True) if got != call.expected()]
        assert not wrong, f"rank {rank} of {layout}"


def draw_calls(rng, group, ranks):
    """Every call, root and operator."""

    def payloads():
        return {rank: rng.randbytes(rng.choice([0, 1, 21, 300, 70_000])) for rank in ranks}

    def rows():
        length = rng.choice([0, 1, 5])
        return {rank: [rng.randint(-(2**58), 2**58) for _ in range(length)] for rank in ranks}

    return [
        *(Call("broadcast", group, ranks, payloads(), root) for root in range(len(ranks))),
        Call("all_gather", group, ranks, payloads()),
        Call("all_gather_i64", group, ranks, rows()),
        *(Call("all_reduce", group, ranks, rows(), op) for op in ("max", "min", "sum")),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_all_four_calls_agree_over_overlapping_groups(binary, layout):
    rng, world = random.Random(layout), tuple(range(len(layout)))
    groups = {0: world, 1: world[::-1], 2: world[:2], 3: world[1:], 4: world[::2]}
    groups[2**32 - 1] = (world[-1], 0)
    calls = [call for item in [*groups.items()] * 2 for call in draw_calls(rng, *item)]
    rng.shuffle(calls)
    await assert_agreement(binary, layout, calls)


@pytest.mark.parametrize("layout", ["PR", "RP"])
async def test_empty_payloads_and_extreme_ints_agree(binary, layout):
    both, extremes = (0, 1), {0: [2**63 - 1, -(2**63), -1], 1: [-(2**63), 2**63 - 1, 0]}
    calls = [Call("broadcast", 0, both, {0: b"", 1: b""}, root) for root in both]
    calls.append(Call("all_gather", 0, both, {0: b"", 1: b""}))
    for rows in ({0: [], 1: []}, extremes):
        calls.append(Call("all_gather_i64", 0, both, rows))
        calls += [Call("all_reduce", 0, both, rows, op) for op in ("max", "min", "sum")]
    await assert_agreement(binary, layout, calls)


@pytest.mark.parametrize(("layout", "window"), [("PR", TS.window), ("RP", 1)])
async def test_payloads_of_megabytes_agree(binary, layout, window):
    rng, both = random.Random(0), (0, 1)
    payloads = {0: rng.randbytes(2 * 2**20 + 1), 1: rng.randbytes(3 * 2**20 - 1)}
    rows = {0: [*range(2**17 + 1)], 1: [*range(0, -2 * (2**17 + 1), -2)]}
    # The layouts give the root to each language in turn.
    calls = [Call("broadcast", 0, both, {0: payloads[0], 1: b""}, 0)]
    calls += [Call("all_gather", 0, both, payloads), Call("all_reduce", 0, both, rows, "sum")]
    await assert_agreement(binary, layout, calls, attrs.evolve(TS, window=window))


async def test_a_group_too_large_for_one_native_hop_still_speaks_as_rust_does(binary):
    world = tuple(range(18))
    rows = {rank: [rank, -rank] for rank in world}
    calls = [Call("all_reduce", 0, world, rows, "sum"), Call("all_gather_i64", 0, world, rows)]
    await assert_agreement(binary, "R" + "P" * 16 + "R", calls)


async def test_barriers_and_objects_ride_on_the_four_calls(binary):
    plan = {"steps": 3}

    async def in_python(mesh):
        await mesh.world.barrier(label="dropped")
        return (
            await mesh.world.all_gather_object("python"),
            await mesh.world.broadcast_object(root=1),
        )

    async def in_rust(peer):
        barrier = await peer.ask("all_gather 0 0,1 -")
        names = await peer.ask(f"all_gather 0 0,1 {pickle.dumps('rust', 5).hex()}")
        await peer.ask(f"broadcast 0 0,1 1 {pickle.dumps(plan, 5).hex()}")
        return barrier, [pickle.loads(bytes.fromhex(name)) for name in names]

    assert await run_mixed(binary, "PR", in_python, in_rust) == [
        (["python", "rust"], plan),
        (["", ""], ["python", "rust"]),
    ]
