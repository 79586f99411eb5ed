"""Warnings reach stderr with no logging set-up, and a healthy run has none."""

from ...cli.support import complete, python

PROGRAM = """
    import trio, trio.testing
    from trio_collective import Reduce
    from trio_collective.testing import run_ranks

    async def body(mesh):
        box = mesh.mailbox("box")
        await box.send(1, to=1 - mesh.rank)
        await box.receive()
        await trio.sleep(float(sys.argv[1]) * mesh.rank)
        await mesh.world.all_reduce(1, Reduce.SUM)
        await trio.sleep(3600)

    trio.run(run_ranks, 2, body, clock=trio.testing.MockClock(autojump_threshold=0))
"""


def test_a_stall_is_on_stderr_in_a_program_that_has_not_configured_logging():
    result = complete((*python(PROGRAM), "100"))
    assert result.stderr.startswith("rank 0 has waited 60 s in call 1, all_reduce(SUM, int64)")


def test_a_healthy_run_says_nothing():
    result = complete((*python(PROGRAM), "5"))
    assert (result.returncode, result.stderr) == (0, "")
