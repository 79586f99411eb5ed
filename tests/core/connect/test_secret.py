"""What a secret keeps out, and where it never appears."""

import logging
import pickle
import traceback

import attrs
import pytest
import trio
import trio.testing

from trio_collective import (
    CollectiveErrorGroup,
    ConnectTimeout,
    HandshakeError,
    Pickle,
    Settings,
    Wire,
    causes,
    wrap_streams,
)
from trio_collective._core.connect.conversation import Conversation
from trio_collective._core.wire import hello, ts
from trio_collective.testing._socket import FakeSocket

from .support import (
    PORT,
    assert_formed,
    both_openers,
    by_rendezvous,
    call,
    ip,
    member,
    members,
    read_to_end,
    run_hosts,
    seeds,
    use_variables,
)

SECRET = "correct horse battery staple"
GUARDED = Settings(secret=SECRET)
GREETING = hello.Greeting(hello.VERSION, True, bytes(hello.NONCE_SIZE))

without_the_secret = pytest.mark.parametrize(
    "outsider", [Settings(), Settings(secret="a guess")], ids=["default", "wrong"]
)


@both_openers
@without_the_secret
@seeds(3)
async def test_a_caller_without_the_secret_is_turned_away_and_the_mesh_forms(opener, outsider):
    ranks = [member(opener, rank, 3, after=rank, settings=GUARDED) for rank in range(3)]
    # A size that would end the mesh, if it were believed.
    *results, refused = await run_hosts(*ranks, member(opener, 1, 9, settings=outsider))
    assert_formed(results)
    assert "secret" in str(refused.cause(HandshakeError))
    assert refused.at < 1


@both_openers
@without_the_secret
@seeds(20)
async def test_a_caller_without_the_secret_is_in_everyones_timeout(opener, outsider):
    ranks = members(opener, 4, timeout=5, settings=GUARDED)[:3]
    *results, refused = await run_hosts(*ranks, member(opener, 3, 4, after=1, settings=outsider))
    refused.cause(HandshakeError)
    for result in results:
        timeout = result.cause(ConnectTimeout)
        assert timeout.missing == (3,)
        assert f"a caller from {ip(3)} was turned away: it has a different secret" in str(timeout)


@both_openers
@seeds(1)
async def test_both_sides_say_where_each_secret_came_from(opener):
    host, guest = await run_hosts(
        member(opener, 0, 2, timeout=5, variables={"TRIO_COLLECTIVE_SECRET": "another"}),
        member(opener, 1, 2, settings=GUARDED),
    )
    told = "from TRIO_COLLECTIVE_SECRET there, and from Settings.secret here; set TRIO_COLLECTIVE_"
    assert told in str(guest.cause(HandshakeError))
    told = "from Settings.secret there, and from TRIO_COLLECTIVE_SECRET here"
    assert told in str(host.cause(ConnectTimeout))


@seeds(3)
async def test_the_connections_after_the_rendezvous_need_the_secret_too():
    async def outsider():
        async with await call(1, 5000) as stream:
            with pytest.raises(HandshakeError, match="different secret"):
                await Conversation(stream, "rank 1").greet("a guess")

    ranks = members(by_rendezvous, 3, settings=GUARDED, bind="0.0.0.0:5000")
    assert_formed((await run_hosts(*ranks, outsider))[:3])


@both_openers
@pytest.mark.parametrize("answer", ["a guess", "an echo"])
@seeds(1)
async def test_the_acceptor_must_prove_the_secret_before_it_hears_anything(opener, answer):
    async def impostor():
        [listener] = await trio.open_tcp_listeners(PORT, host=ip(0))
        async with listener, await listener.accept() as stream:
            conversation = Conversation(stream, "rank 1")
            await conversation.write(await conversation.read(hello.GREETING_SIZE))
            proof = await conversation.read(hello.PROOF_SIZE)
            await conversation.write(proof if answer == "an echo" else b"x" * len(proof))
            return await read_to_end(stream)

    heard, result = await run_hosts(impostor, member(opener, 1, 2, settings=GUARDED))
    assert "different secret" in str(result.cause(HandshakeError))
    assert heard == b""


@both_openers
@seeds(1)
async def test_a_proof_is_good_for_one_connection_only(opener):
    async def prove_twice():
        proof, answers = None, []
        for _ in range(2):
            async with await call() as stream:
                conversation = Conversation(stream, "rank 0")
                await conversation.write(GREETING.encode())
                theirs = hello.Greeting.decode(await conversation.read(hello.GREETING_SIZE))
                proof = proof or hello.proof(SECRET, b"dial", GREETING, theirs)
                await conversation.write(proof)
                answers.append(await conversation.read(hello.PROOF_SIZE))
        return [answer == hello.REFUSAL for answer in answers]

    _, refused = await run_hosts(member(opener, 0, 2, timeout=5, settings=GUARDED), prove_twice)
    assert refused == [False, True]


@both_openers
@pytest.mark.parametrize(
    "data",
    [
        GREETING.encode() + bytes(hello.PROOF_SIZE) + hello.encode(hello.RollCall()),
        hello.Greeting(hello.VERSION, False, GREETING.nonce).encode()
        + hello.encode(hello.RollCall()),
        hello.Greeting(hello.VERSION + 1, True, GREETING.nonce).encode(),
        ts.MAGIC + ts.CLAIM.pack(1, 2),
    ],
    ids=["wrong proof", "no proof", "another version", "the other wire"],
)
@seeds(1)
async def test_nothing_from_an_unproven_caller_is_decoded_or_ends_the_mesh(
    opener, data, monkeypatch
):
    async def caller():
        async with await call() as stream:
            await stream.send_all(data)
            await read_to_end(stream)

    decoded = []
    monkeypatch.setattr(hello, "decode", decoded.append)
    result, _ = await run_hosts(member(opener, 0, 2, timeout=5, settings=GUARDED), caller)
    assert "was turned away" in str(result.cause(ConnectTimeout))
    assert decoded == []


@both_openers
@seeds(1)
async def test_the_secret_is_in_no_packet_log_error_or_repr(opener, monkeypatch, caplog):
    sent, send = {}, FakeSocket.send_nowait

    def tap(sock, data):
        count = send(sock, data)
        sent[sock] = sent.get(sock, b"") + bytes(data[:count])
        return count

    async def show_and_fail():
        with pytest.raises(ValueError) as caught:
            async with opener(0, 2, settings=GUARDED) as mesh:
                raise ValueError(mesh, mesh.world, mesh.statistics(), GUARDED)
        return caught.value

    monkeypatch.setattr(FakeSocket, "send_nowait", tap)
    caplog.set_level(logging.DEBUG, "trio_collective")
    own, *results = await run_hosts(
        show_and_fail,
        member(opener, 1, 2, after=1, settings=GUARDED),
        member(opener, 1, 2, settings=Settings(secret=SECRET + "!")),
    )
    texts = [caplog.text]
    for error in (own, *(result.error for result in results)):
        texts += [repr(error), *traceback.format_exception(error)]
    blobs = [*sent.values(), *(pickle.dumps(result.error) for result in results)]
    assert hello.MAGIC in b"".join(blobs)
    assert "Settings(" in "".join(texts)
    for blob in (*blobs, *(text.encode() for text in texts)):
        assert SECRET.encode() not in blob
        assert SECRET.encode().hex().encode() not in blob


@both_openers
@seeds(1)
async def test_the_secret_may_be_text_bytes_or_a_variable_and_the_setting_comes_first(opener):
    results = await run_hosts(
        member(opener, 0, 3, variables={"TRIO_COLLECTIVE_SECRET": SECRET}),
        member(opener, 1, 3, settings=Settings(secret=SECRET.encode())),
        member(opener, 2, 3, settings=GUARDED, variables={"TRIO_COLLECTIVE_SECRET": "no"}),
    )
    assert_formed(results)


@pytest.mark.parametrize("secret", [b"s\xc3\xa9same", b"not \xff utf-8"])
@pytest.mark.parametrize(("before", "after"), [(b"", b"\n"), (b"\xef\xbb\xbf", b" \r\n")])
@seeds(1)
async def test_a_secrets_file_means_the_same_however_it_is_read(secret, before, after):
    saved = before + secret + after
    text = saved.decode(errors="surrogateescape")
    results = await run_hosts(
        member(by_rendezvous, 0, 4, variables={"TRIO_COLLECTIVE_SECRET": text}),
        member(by_rendezvous, 1, 4, settings=Settings(secret=text)),
        member(by_rendezvous, 2, 4, settings=Settings(secret=saved)),
        member(by_rendezvous, 3, 4, settings=Settings(secret=secret)),
    )
    assert_formed(results)


@pytest.mark.parametrize("secret", ["", "\n", b" \r\n", "\N{BYTE ORDER MARK}"], ids=ascii)
def test_a_secret_of_white_space_is_refused(secret):
    with pytest.raises(ValueError, match="must not be empty"):
        Settings(secret=secret)


@both_openers
@seeds(1)
async def test_a_trusting_codec_is_refused_only_on_the_wire_without_a_secret(opener):
    trusting = Settings(codec=Pickle(trust=True))
    assert_formed(await run_hosts(*members(opener, 2, settings=trusting)))
    with pytest.raises(ValueError, match="trust=True"):
        await run_hosts(
            member(opener, 0, 2, settings=attrs.evolve(trusting, wire=Wire.TS_COLLECTIVE))
        )


@pytest.mark.parametrize(
    ("outsider", "complaint"),
    [(Settings(), "has no secret"), (Settings(secret="a guess"), "has a different secret")],
    ids=["none", "wrong"],
)
@pytest.mark.parametrize("by", ["setting", "variable"])
@seeds(3)
async def test_wrapped_streams_prove_the_secret_too(outsider, complaint, by):
    async def rank(number, stream, settings):
        use_variables({"TRIO_COLLECTIVE_SECRET": SECRET} if settings is None else {})
        with pytest.raises(CollectiveErrorGroup) as caught:
            async with wrap_streams(number, {1 - number: stream}, settings=settings):
                pytest.fail("it got in")
        [cause] = causes(caught.value)
        assert isinstance(cause, HandshakeError)
        assert (complaint if number == 0 else "secret") in str(cause)

    left, right = trio.testing.memory_stream_pair()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rank, 0, left, GUARDED if by == "setting" else None)
        nursery.start_soon(rank, 1, right, outsider)
