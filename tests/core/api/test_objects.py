"""The `_object` calls, and the codecs under them."""

import dataclasses
import datetime
import enum
import pickle
import traceback

import attrs
import msgspec
import numpy as np
import pytest
import trio

from trio_collective import DecodeError, Mailbox, Message, Pickle, Settings

from ..transports import TS, Fake, Loopback, MiB, cause, messages_sent, pattern


class Priority(enum.Enum):
    HIGH = 1


@dataclasses.dataclass
class Request:
    priority: Priority
    tokens: object


def plain(seed):
    return {"seed": seed, "when": datetime.date(2020, 1, 1 + seed), "rest": ({1.5}, None, b"\0")}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.front_ends
def test_every_object_call_carries_plain_data(transport, size):
    values, root = [plain(rank) for rank in range(size)], size - 1

    async def body(mesh):
        world, own, is_root = mesh.world, values[mesh.rank], mesh.rank == root
        assert await world.broadcast_object(own, root=root) == values[root]
        assert await world.all_gather_object(own) == values
        assert await world.gather_object(own, root=root) == (values if is_root else None)
        assert await world.scatter_object(values if is_root else None, root=root) == own
        pairs = await world.all_to_all_object([(mesh.rank, to) for to in range(size)])
        assert pairs == [(source, mesh.rank) for source in range(size)]

    transport.run(size, body)


@pytest.mark.front_ends
def test_none_and_large_objects_are_values(transport, either_wire):
    large = {"blob": pattern(2 * MiB)}

    async def body(mesh):
        assert await mesh.world.broadcast_object(None) is None
        assert await mesh.world.all_gather_object(large if mesh.rank else None) == [None, large]

    transport.run(2, body, either_wire)


def test_an_object_call_takes_one_link_delay_and_one_message_a_peer():
    async def body(mesh):
        await trio.sleep_until(100)
        await mesh.world.all_gather_object(plain(mesh.rank))
        return trio.current_time() - 100, messages_sent(mesh)

    assert Fake(latency=0.25).run(3, body) == [(0.25, 2)] * 3


@pytest.mark.front_ends
def test_allowed_classes_arrive_with_their_enums_and_arrays(transport):
    async def body(mesh):
        return await mesh.world.broadcast_object(Request(Priority.HIGH, np.arange(3)))

    for request in transport.run(2, body, Settings(codec=Pickle(allow=[Request, Priority]))):
        assert (request.priority, request.tokens.tolist()) == (Priority.HIGH, [0, 1, 2])


@pytest.mark.parametrize(
    "call",
    [
        lambda mesh, bad: mesh.world.broadcast_object(bad, root=mesh.rank),
        lambda mesh, bad: mesh.world.all_gather_object(bad),
        lambda mesh, bad: mesh.world.gather_object(bad),
        lambda mesh, bad: mesh.world.scatter_object([1, bad], root=mesh.rank),
        lambda mesh, bad: mesh.world.all_to_all_object([1, bad]),
        lambda mesh, bad: mesh.mailbox("box").send(bad, to=1 - mesh.rank),
    ],
)
@pytest.mark.front_ends
def test_a_class_that_is_not_admitted_is_refused_at_the_sender(memory, call):
    async def body(mesh):
        with pytest.raises(TypeError, match=r"(?s)Request.*allow"):
            await call(mesh, [Request(1, 2)])
        assert messages_sent(mesh) == 0
        return await mesh.world.all_gather_object(mesh.rank)

    assert memory.run(2, body) == [[0, 1]] * 2


@pytest.mark.front_ends
def test_each_group_and_mailbox_may_have_its_own_codec(transport):
    async def body(mesh):
        packed = mesh.group("packed", [0, 1], codec=msgspec.msgpack)
        box = mesh.mailbox("packed", codec=msgspec.msgpack)
        await box.send((1, 2), to=1 - mesh.rank)
        # msgpack has no tuples, which shows the codec that was used.
        return (
            await packed.broadcast_object((1, 2)),
            await packed.on_lane("other").broadcast_object((1, 2)),
            (await box.receive()).value,
            await mesh.world.broadcast_object((1, 2)),
        )

    assert transport.run(2, body) == [([1, 2], [1, 2], [1, 2], (1, 2))] * 2


@pytest.mark.front_ends
def test_msgpack_serves_as_the_meshs_codec(transport, either_wire):
    async def body(mesh):
        return await mesh.world.all_gather_object((mesh.rank,))

    settings = Settings(wire=either_wire.wire, codec=msgspec.msgpack)
    assert transport.run(2, body, settings) == [[[0], [1]]] * 2


@pytest.mark.front_ends
def test_an_object_that_cannot_be_decoded_names_its_sender_on_every_rank(transport):
    async def body(mesh):
        codec = msgspec.msgpack if mesh.rank == 2 else None
        await mesh.group("g", [2, 1, 0], codec=codec).broadcast_object({"a": 1})

    assert [cause(o, DecodeError).rank for o in transport.outcomes(3, body)] == [2, 2, 2]


@pytest.mark.front_ends
def test_mail_that_cannot_be_decoded_names_its_sender(transport):
    async def body(mesh):
        if mesh.rank == 1:
            await mesh.mailbox("box", codec=msgspec.msgpack).send({"a": 1}, to=0)
        else:
            await mesh.mailbox("box").receive()

    assert [cause(o, DecodeError).rank for o in transport.outcomes(2, body)] == [1, 1]


def _quoting(text):
    raise LookupError(text)


def _chaining(text):
    raise LookupError("no such thing") from ValueError(text)


def _noting(text):
    error = LookupError("no such thing")
    error.add_note(text)
    raise error


def _grouping(text):
    raise ExceptionGroup("several", [LookupError(text)])


def decode_failure(transport, fail, text):
    class Failing:
        encode = staticmethod(str.encode)
        decode = staticmethod(lambda data: fail(data.decode()))

    async def body(mesh):
        await mesh.world.broadcast_object(text)

    return transport.outcomes(1, body, Settings(codec=Failing()))[0]


@pytest.mark.parametrize("fail", [_quoting, _chaining, _noting, _grouping])
@pytest.mark.parametrize("text", ["\x1b[2J", "\nforged"])
@pytest.mark.front_ends
def test_a_codecs_error_cannot_bring_a_peers_control_codes_to_the_terminal(memory, fail, text):
    shown = "".join(traceback.format_exception(decode_failure(memory, fail, text)))
    assert "\x1b" not in shown
    assert "| forged" not in shown
    assert f"in {fail.__name__}" in shown


@pytest.mark.front_ends
def test_a_codecs_harmless_error_is_the_cause_itself(memory):
    outcome = decode_failure(memory, _quoting, "plain")
    assert type(cause(outcome, DecodeError).__cause__) is LookupError


@pytest.mark.front_ends
def test_a_mailbox_is_read_by_source_until_that_source_has_finished(transport):
    async def body(mesh):
        box: Mailbox[int] = mesh.mailbox("numbers")
        if mesh.rank == 0:
            first = [message async for message in box.messages(source=1)]
            await box.send(0, to=2)
            return first, [message async for message in box.messages()]
        await box.send(mesh.rank, to=0)
        if mesh.rank == 2:
            await box.receive(source=0)  # so it is still running when rank 0's first loop ends
        await box.send(-mesh.rank, to=0)

    assert transport.run(3, body)[0] == ([Message[int](1, 1), (1, -1)], [(2, 2), (2, -2)])


CALLED = []


def record_call():
    CALLED.append(True)


@pytest.mark.front_ends
def test_a_pickle_that_names_a_function_calls_nothing(transport):
    class Caller:
        def __reduce__(self):
            return record_call, ()

    class Unchecked:
        encode = staticmethod(pickle.dumps)
        decode = staticmethod(bytes)

    async def body(mesh):
        codec = Unchecked() if mesh.rank == 1 else None
        await mesh.group("g", [0, 1], codec=codec).broadcast_object(Caller(), root=1)

    assert [cause(o, DecodeError).rank for o in transport.outcomes(2, body)] == [1, 1]
    assert not CALLED


@pytest.mark.parametrize("tcp", [Loopback, Fake])
def test_the_crates_wire_which_has_no_secret_refuses_a_trusting_pickle_over_tcp(tcp):
    async def body(mesh):
        with pytest.raises(ValueError, match="trust=True"):
            mesh.group(1, [0, 1], codec=Pickle(trust=True))
        await mesh.world.barrier()

    tcp().run(2, body, TS)
    for outcome in tcp().outcomes(2, body, attrs.evolve(TS, codec=Pickle(trust=True))):
        assert type(outcome) is ValueError
        assert "trust=True" in str(outcome)


async def _share_a_request(mesh):
    return await mesh.world.broadcast_object(Request(Priority.HIGH, 2))


@pytest.mark.front_ends
def test_a_trusting_pickle_works_with_default_settings(transport):
    settings = Settings(codec=Pickle(trust=True))
    assert transport.run(2, _share_a_request, settings) == [Request(Priority.HIGH, 2)] * 2
