"""Whatever text a peer sends stays text: no terminal obeys it, and it forges no line of a log."""

import traceback

import pytest
import trio

from trio_collective import Reduce, Settings

from . import golden, spec
from .script import cause_of, nothing, play, saying

NASTY = "\x1b[2J\x07\x00\x7f\x9b\r\u2028\u202e\nFORGED"
# Only JSON can carry a lone surrogate, which would make a UTF-8 log handler raise.
NASTIER = "\ud800" + NASTY
TAG = spec.tag(NASTIER, NASTIER, op=NASTIER, dtype=NASTIER, label=NASTIER, lane=NASTIER)


def assert_harmless(text):
    assert "FORGED" in text
    for line in text.split("\n"):
        assert line.isprintable()
        assert not line.lstrip().startswith("FORGED")


def assert_error_harmless(error):
    assert_harmless(str(error))
    assert repr(error).isprintable()
    assert_harmless("".join(traceback.format_exception(error)))


def poisoned(value):
    """A record with `NASTIER` for every string but the names of types."""
    if isinstance(value, dict):
        return {key: item if key == "type" else poisoned(item) for key, item in value.items()}
    if isinstance(value, list):
        return [poisoned(item) for item in value]
    return NASTIER if isinstance(value, str) else value


@pytest.mark.parametrize("name", golden.CAUSES)
async def test_in_every_field_of_every_notice(autojump_clock, name):
    notice = spec.control("Failure", causes=[poisoned(golden.parsed_cause(name))])
    cause = await cause_of(saying(notice, host=NASTIER))
    assert type(cause) is type(golden.CAUSES[name][0])
    assert_error_harmless(cause)


async def test_in_a_host_name_that_is_refused(autojump_clock):
    hello = spec.handshake(spec.hello(1, 3, host=NASTIER))
    assert_error_harmless(await cause_of(lambda peer: peer.send(spec.greeting(), hello)))


@pytest.mark.parametrize(
    "data",
    [
        b"\x1b\nFORGED",
        spec.control(NASTIER),
        spec.first(b"X" + NASTY.encode(), b"", 0, b""),
        spec.mail(b"m", b"c\x1b[2J\rFORGED\nname\n."),
    ],
    ids=["no frame", "a type", "a route", "a pickle"],
)
async def test_in_bytes_that_are_refused(autojump_clock, data):
    cause = await cause_of(saying(data), body=lambda mesh: mesh.mailbox("m").receive())
    assert_error_harmless(cause)


async def answer_nastily(peer):
    inquiry = await peer.expect("Inquiry")
    fields = {"route": inquiry["route"], "serial": inquiry["serial"], "entered": 0}
    await peer.send(spec.control("Status", **fields, waiting_in=[TAG], recent=[TAG]))


async def test_in_a_signature_and_recent_calls(autojump_clock):
    signature = spec.signature(NASTIER, NASTIER, (0, 1), 0, NASTIER, NASTIER, [], NASTIER)

    async def script(peer):
        await saying(spec.first(b"", signature, 1, b""), host=NASTIER)(peer)
        await answer_nastily(peer)

    cause = await cause_of(script, body=lambda mesh: mesh.world.all_reduce(1, Reduce.SUM))
    assert cause.recent[1]
    assert_error_harmless(cause)


async def test_in_the_lane_of_a_leftover_frame(autojump_clock):
    frame = spec.first(b"L" + NASTY.encode(), spec.signature("barrier"), 1, b"")
    script = saying(frame, spec.control("Finished"))
    assert_error_harmless(await cause_of(script, body=nothing))


async def test_in_a_stall_report_and_the_note_on_a_timeout(autojump_clock, caplog):
    async def script(peer):
        await peer.join(host=NASTIER)
        await answer_nastily(peer)
        await answer_nastily(peer)

    async def body(mesh):
        with trio.fail_after(0.5):
            await mesh.world.barrier()

    with pytest.raises(ExceptionGroup) as caught:
        await play(script, body=body, settings=Settings(stall_warning=0.1))
    [timeout] = caught.value.exceptions
    [report] = caplog.messages
    for text in (report, *timeout.__notes__):
        assert "it is in" in text
        assert_harmless(text)


async def test_in_the_name_of_a_mailbox_left_unread(autojump_clock, caplog):
    async def script(peer):
        await saying(spec.mail(NASTY.encode(), b""))(peer)
        await peer.finish()

    async def opens_it(mesh):
        mesh.mailbox(NASTY)

    await play(script, body=opens_it)
    [warning] = caplog.messages
    assert_harmless(warning)
    assert_error_harmless(await cause_of(script, body=nothing))
