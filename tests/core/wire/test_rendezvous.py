"""Whatever is said at the rendezvous, joining ends in a typed error whose text is safe."""

import pytest

from trio_collective import ConnectTimeout, HandshakeError, causes

from . import spec
from .joining import join_with_script, register, table
from .test_text import NASTIER, assert_error_harmless

ROLL_CALL = spec.record("RollCall")


async def causes_after(*messages, as_rendezvous):
    bodies = [spec.to_json(message) for message in messages]
    groups = await join_with_script(bodies, as_rendezvous=as_rendezvous)
    assert len(groups) == (1 if as_rendezvous else 2)
    return [cause for group in groups for cause in causes(group)]


HOSTS = ["", "é" * 70, "\ud800", "a\0b", "a..b", "::1%\0", "\u202e", "h" * 256]


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: ascii(host[:5]))
async def test_a_host_that_cannot_be_dialled_raises_nothing_untyped(autojump_clock, host):
    assert await causes_after(register(address=[host, 9]), ROLL_CALL, as_rendezvous=False)
    assert await causes_after(table([host, 9]), as_rendezvous=True)


@pytest.mark.parametrize(
    "answer",
    [table(), table(*[["a", 1]] * 3), table(["a", 0]), table(["a", 2**16]), spec.hello(0, 3)],
    ids=["too few", "too many", "port 0", "port 65536", "no table"],
)
async def test_a_bad_table_is_reported_when_time_is_up(autojump_clock, answer):
    [cause] = await causes_after(answer, as_rendezvous=True)
    assert (type(cause), cause.missing) == (ConnectTimeout, (0,))


async def test_a_callers_text_stays_text(autojump_clock):
    for field, kind in [("wire", HandshakeError), ("name", ConnectTimeout)]:
        first, *_ = await causes_after(register(**{field: NASTIER}), as_rendezvous=False)
        assert type(first) is kind
        assert_error_harmless(first)


async def test_the_rendezvous_text_stays_text(autojump_clock):
    failure = spec.record("Failure", causes=[spec.record("HandshakeError", reason=NASTIER)])
    [cause] = await causes_after(failure, as_rendezvous=True)
    assert_error_harmless(cause)
